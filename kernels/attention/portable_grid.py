"""How the portable attention divides a problem among its programs."""

from typing import Any

from warptune.kernels.attention.cost import keys_seen
from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.parts.sizes import ceil_div, next_power_of_two
from warptune.records import Device

_FEWEST_BLOCKS = 2  # of a split


def tile_count(problem: AttentionProblem, config: dict[str, Any]) -> int:
    return problem.batch * problem.kv_heads * ceil_div(problem.q_len * problem.group, config["block_m"])


def block_count(problem: AttentionProblem, config: dict[str, Any]) -> int:
    return ceil_div(keys_seen(problem, problem.q_len, problem.kv_len), config["block_n"])


def split_count(problem: AttentionProblem, config: dict[str, Any], device: Device) -> int:
    """A config names programs for each SM and not splits, so that it also suits other batches and lengths."""
    wanted: int = config["programs_per_sm"] * device.sm_count // tile_count(problem, config)
    return max(1, min(wanted, block_count(problem, config) // _FEWEST_BLOCKS))


def strips_of(dim: int, config: dict[str, Any]) -> tuple[int, int]:
    """Their width and their number."""
    width = min(config["block_d"], next_power_of_two(dim))
    return width, ceil_div(dim, width)
