"""How a Hopper config of the scaled and grouped matmul divides its tile, and the shared memory that it takes."""

from typing import Any

from warptune.kernels.matmul.hopper_budget import Shape
from warptune.kernels.scaled.problem import Product

TILE_BYTES = 128  # of each row of a K tile: the widest swizzle, and one block of FP8
_WIDEST_PIECE = 128  # one block of B's scales; a piece's product also needs registers beside the totals
_BOOKKEEPING_BYTES = 640
_STAGE_BYTES = 64  # barriers and notes


def shape_of(problem: Product, config: dict[str, Any]) -> tuple[Shape, int]:
    """One piece of a consumer's accumulator, and how many pieces lie side by side."""
    whole = Shape.of(config)
    columns = whole.columns if problem.spec.scale is None else min(whole.columns, _WIDEST_PIECE)
    return whole._replace(columns=columns), whole.columns // columns


def accumulators(problem: Product, config: dict[str, Any]) -> int:
    """For each thread: the totals, and for FP8 the products that are under way."""
    shape, pieces = shape_of(problem, config)
    under_way = 0 if problem.spec.scale is None else min(1 + config["overlap"], pieces * config["k_tiles"])
    return int((pieces + under_way) * shape.rows * shape.columns // 128)


def shared_bytes(problem: Product, config: dict[str, Any]) -> int:
    shape, _ = shape_of(problem, config)
    scales = 4 * (config["block_m"] + 4) if problem.spec.block_k else 0
    stage = ((config["block_m"] + config["block_n"]) * TILE_BYTES + scales) * config["k_tiles"] + _STAGE_BYTES
    chunk = shape.rows * shape.columns // config["store_chunks"] * problem.output_dtype.itemsize
    return int(config["num_stages"] * stage + shape.slabs * shape.store_buffers * chunk + _BOOKKEEPING_BYTES)
