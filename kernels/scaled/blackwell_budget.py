"""What a Blackwell config takes of each SM."""

from typing import Any

from warptune.kernels.scaled.layouts import TILE_COLUMNS, TILE_ROWS
from warptune.kernels.scaled.problem import Product

CTA_ROWS = 128  # the lanes of tensor memory. A taller tile takes a cluster of CTAs
_HELD_COLUMNS = 4  # of tensor memory, for a tile of scales
_BOOKKEEPING_BYTES = 2048  # barriers, the scheduler's sums, and the arguments on their way to each role


def ctas(config: dict[str, Any]) -> int:
    return int(config["block_m"]) // CTA_ROWS


def epilogue_warps(config: dict[str, Any]) -> int:
    """No thread holds more than 128 sums."""
    return 8 if config["block_n"] > 128 else 4


def scale_tiles_across(problem: Product, config: dict[str, Any]) -> int:
    """Along one K tile."""
    spec = problem.spec
    return int(config["block_k"]) // (TILE_COLUMNS * spec.block_k) if spec.is_microscaled else 0


def _scale_tiles(problem: Product, config: dict[str, Any]) -> int:
    return (CTA_ROWS + int(config["block_n"])) // TILE_ROWS * scale_tiles_across(problem, config)


def stage_bytes(problem: Product, config: dict[str, Any]) -> int:
    """Each CTA of a pair holds half of B's tile, but all of its scales."""
    rows = CTA_ROWS + config["block_n"] // min(2, ctas(config))
    scales = _scale_tiles(problem, config) * TILE_ROWS * TILE_COLUMNS
    return int(config["k_tiles"] * (rows * problem.spec.row_bytes(config["block_k"]) + scales))


def shared_bytes(problem: Product, config: dict[str, Any]) -> int:
    strip = CTA_ROWS * config["store_columns"] * problem.output_dtype.itemsize if config["store"] == "tma" else 0
    return int(config["num_stages"] * stage_bytes(problem, config) + strip + _BOOKKEEPING_BYTES)


def tensor_memory_columns(problem: Product, config: dict[str, Any]) -> int:
    return int(config["accumulator_stages"] * config["block_n"]) + _scale_tiles(problem, config) * _HELD_COLUMNS
