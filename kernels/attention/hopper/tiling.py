"""What follows from a config of the Hopper attention: its tiles, its registers and its shared memory."""

from functools import cache
from typing import Any

from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.common.sizes import ceil_div

CONSUMER_ROWS = 64
HEADER_BYTES = 1024  # of shared memory: the barriers, and the tiles' coordinates
_TRITONS_BYTES = 128
_FULL_ENOUGH = 0.9


def tile_rows(config: dict[str, Any]) -> int:
    return CONSUMER_ROWS * int(config["consumers"])


@cache
def _largest_pack(group: int, rows: int) -> int:
    packs = range(1, min(group, rows) + 1)
    return max(pack for pack in packs if group % pack == 0 and rows // pack * pack >= _FULL_ENOUGH * rows)


def pack_of(problem: AttentionProblem, config: dict[str, Any]) -> int:
    """The heads in a tile: as many of a group as leave few rows unused."""
    return _largest_pack(problem.group, tile_rows(config)) if config["pack_heads"] else 1


def tile_queries(problem: AttentionProblem, config: dict[str, Any]) -> int:
    return tile_rows(config) // pack_of(problem, config)


def tile_count(problem: AttentionProblem, config: dict[str, Any]) -> int:
    """Each split counts."""
    rows = ceil_div(problem.q_len, tile_queries(problem, config))
    return problem.batch * problem.heads // pack_of(problem, config) * rows * int(config["splits"])


def strips_of(dim: int, config: dict[str, Any]) -> int:
    return ceil_div(2 * dim, config["swizzle"])


def rings(problem: AttentionProblem, config: dict[str, Any]) -> list[tuple[int, int, int, int]]:
    """Of Q, K and V: the stages, the strips that are loaded, a stage's bytes and its rows."""
    of_keys, of_values = strips_of(problem.head_dim, config), strips_of(problem.v_head_dim, config)
    stages, keys, rows, swizzle = config["num_stages"], config["block_n"], tile_rows(config), config["swizzle"]
    return [
        (config["q_stages"], of_keys, of_keys * rows * swizzle, rows),
        (stages, of_keys, of_keys * keys * swizzle, keys),
        (stages, of_values, (of_values + config["sum_by_mma"]) * keys * swizzle, keys),
    ]


def shared_bytes(problem: AttentionProblem, config: dict[str, Any]) -> int:
    return HEADER_BYTES + sum(stages * size for stages, _, size, _ in rings(problem, config)) + _TRITONS_BYTES


def matrix_registers(problem: AttentionProblem, config: dict[str, Any]) -> int:
    """The output, the scores, their weights in 16 bits, and a held Q."""
    held = ceil_div(problem.v_head_dim, 16) * 8 + 4 * config["sum_by_mma"] + config["block_n"] * 3 // 4
    return int(held + ceil_div(problem.head_dim, 16) * 4 * config["hold_q"])


def consumer_registers(config: dict[str, Any]) -> int:
    return 160 if config["consumers"] == 3 else 240
