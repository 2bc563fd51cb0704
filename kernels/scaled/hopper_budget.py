"""How a Hopper config of the scaled and grouped matmul divides its tile, and the shared memory that it takes."""

from typing import Any

from warptune.kernels.matmul.hopper_budget import WARPGROUP, Shape
from warptune.kernels.parts.sizes import ceil_div
from warptune.kernels.scaled.problem import Product

TILE_BYTES = 128  # of each row of a K tile: the widest swizzle, and one block of FP8
_WIDEST_PIECE = 128  # one block of B's scales; a piece's product also needs registers beside the totals
_BOOKKEEPING_BYTES = 640
_STAGE_BYTES = 64  # barriers and notes


def pieces_of(problem: Product, config: dict[str, Any]) -> int:
    """How many products, side by side, make up a consumer's accumulator."""
    return 1 if problem.spec.scale is None else ceil_div(Shape.of(config).columns, _WIDEST_PIECE)


def accumulators(problem: Product, config: dict[str, Any]) -> int:
    """For each thread: the totals, and for FP8 the products that are under way."""
    shape, pieces = Shape.of(config), pieces_of(problem, config)
    under_way = 0 if problem.spec.scale is None else min(1 + config["overlap"], pieces * config["k_tiles"])
    return int((pieces + under_way) * shape.rows * shape.columns // pieces // WARPGROUP)


def shared_bytes(problem: Product, config: dict[str, Any]) -> int:
    shape = Shape.of(config)
    scales = 4 * (config["block_m"] + 4) if problem.spec.block_k else 0
    stage = ((config["block_m"] + config["block_n"]) * TILE_BYTES + scales) * config["k_tiles"] + _STAGE_BYTES
    chunk = shape.rows * shape.columns // config["store_chunks"] * problem.output_dtype.itemsize
    return int(config["num_stages"] * stage + shape.slabs * shape.store_buffers * chunk + _BOOKKEEPING_BYTES)
