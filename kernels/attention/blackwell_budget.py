"""How a Blackwell config divides a problem, and what it takes of each SM."""

from typing import Any

from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.parts.sizes import ceil_div, next_power_of_two

SLAB_ROWS = 128  # the lanes of tensor memory
_SWIZZLED_COLUMNS = 64
_ELEMENT_BYTES = 2
_BOOKKEEPING_BYTES = 2048  # barriers, the lazy vote, and the arguments on their way to each role


def slabs(config: dict[str, Any]) -> int:
    return int(config["block_m"]) // SLAB_ROWS


def tile_count(problem: AttentionProblem, config: dict[str, Any]) -> int:
    return problem.batch * problem.heads * ceil_div(problem.q_len, config["block_m"])


def strip_columns(problem: AttentionProblem) -> int:
    """Q and K lie in strips, so that 192 is not rounded up to 256. TMA fills the rest of the last with zeros."""
    return min(_SWIZZLED_COLUMNS, next_power_of_two(problem.head_dim))


def total_columns(problem: AttentionProblem) -> int:
    return next_power_of_two(problem.v_head_dim)


def out_columns(problem: AttentionProblem, config: dict[str, Any]) -> int:
    """Of one chunk of the total."""
    return min(int(config["chunk_columns"]), total_columns(problem))


def shared_bytes(problem: AttentionProblem, config: dict[str, Any]) -> int:
    depth = ceil_div(problem.head_dim, strip_columns(problem)) * strip_columns(problem)
    for_queries = config["block_m"] * (config["q_stages"] * depth + out_columns(problem, config))
    for_keys = config["num_stages"] * config["block_n"] * (depth + total_columns(problem))
    return int((for_queries + for_keys) * _ELEMENT_BYTES + _BOOKKEEPING_BYTES)


def tensor_memory_columns(problem: AttentionProblem, config: dict[str, Any]) -> int:
    return int(slabs(config) * (config["score_stages"] * config["block_n"] + total_columns(problem)))
