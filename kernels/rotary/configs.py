"""Which configs exist, which are legal, which are worth a trial, and which comes first."""

from typing import Any

from warptune.kernels.common.sizes import next_power_of_two
from warptune.kernels.core.kernel import Choices
from warptune.kernels.core.targets import target_of
from warptune.kernels.rotary.problem import RotaryProblem
from warptune.records import Config, Device

_VECTOR = 8  # values in a thread's load
_MOST_VALUES = 32  # of each half, for a thread


def space(device: Device) -> Choices:
    return {"implementation": ["portable"], "block_heads": [1, 2, 4, 8, 16, 32, 64], "num_warps": [1, 2, 4, 8]}


def _share(problem: RotaryProblem, config: dict[str, Any], device: Device) -> float:
    values = config["block_heads"] * next_power_of_two(problem.head_dim // 2)
    return float(values / (config["num_warps"] * target_of(device).warp_size))


def rejects(problem: RotaryProblem, config: dict[str, Any], device: Device) -> str | None:
    return "the heads do not fit in the registers" if _share(problem, config, device) > _MOST_VALUES else None


def skips(problem: RotaryProblem, config: dict[str, Any], device: Device) -> bool:
    is_idle = config["num_warps"] > 1 and _share(problem, config, device) < 2
    return bool(is_idle or config["block_heads"] > next_power_of_two(problem.m * problem.heads))


def starts(problem: RotaryProblem, device: Device) -> list[Config]:
    """One vector of each half for a thread."""
    block = 4 * target_of(device).warp_size * _VECTOR // next_power_of_two(problem.head_dim // 2)
    return [{"implementation": "portable", "block_heads": min(64, block), "num_warps": 4}]
