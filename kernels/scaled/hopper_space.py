"""The Hopper configs of the scaled and grouped matmul: which exist, which are legal, and which are worth a trial."""

from typing import Any

from warptune.kernels.kernel import Choices
from warptune.kernels.matmul.hopper_budget import Shape, exceeded_limit
from warptune.kernels.matmul.hopper_space import BLOCKS
from warptune.kernels.matmul.schedule import GROUPS, SPLITS, is_wasteful
from warptune.kernels.parts.sizes import ceil_div, covering_block
from warptune.kernels.scaled.hopper_budget import TILE_BYTES, accumulators, pieces_of, shared_bytes
from warptune.kernels.scaled.problem import Product
from warptune.kernels.scaled.tensors import most_tiles
from warptune.kernels.targets import target_of
from warptune.records import Device


def space(device: Device) -> Choices | None:
    if "wgmma" not in target_of(device).features:
        return None
    return {
        "implementation": ["hopper"],
        "block_m": BLOCKS,
        "block_n": BLOCKS,
        "k_tiles": [1, 2, 4],
        "num_stages": [2, 3, 4, 5, 6, 8, 12],
        "swap": [False, True],
        "consumers": [1, 2, 3],
        "overlap": [False, True],
        "consumer_registers": [104, 160, 232],
        "group_m": GROUPS,
        "persistent": [False, True],
        "split_k": SPLITS,
        "store": ["direct", "tma"],
        "store_chunks": [1, 2, 4, 8],
    }


def steps_of(problem: Product, config: dict[str, Any]) -> int:
    return ceil_div(problem.spec.row_bytes(problem.k), TILE_BYTES * config["k_tiles"])


def obstacle(problem: Product) -> str | None:
    """Why no config can run the problem."""
    if problem.spec.is_microscaled:
        return f"Hopper's matrix units have no {problem.format}; the portable and widened implementations convert it"
    if not problem.b_transposed and problem.spec.scale is not None:
        return "wgmma takes FP8 only with k contiguous"
    return problem.tma_obstacle()


def rejects(problem: Product, config: dict[str, Any], device: Device) -> str | None:
    if reason := obstacle(problem):
        return reason
    shape = Shape.of(config)
    if shape.rows not in (64, 128) or config["block_m" if config["swap"] else "block_n"] == 192:
        return "each consumer takes 64 or 128 rows of wgmma's left operand, and a power of two of its right"
    if reason := exceeded_limit(config, shape, accumulators(problem, config), shared_bytes(problem, config), device):
        return reason
    whole_steps = problem.spec.row_bytes(problem.k) % (TILE_BYTES * config["k_tiles"] * config["split_k"]) == 0
    if not problem.b_transposed and not whole_steps:
        return "with layout nn, a step past the end of k would read the next expert's weights"
    return problem.tma_store_obstacle() if config["store"] == "tma" else None


def skips(problem: Product, config: dict[str, Any], device: Device) -> bool:
    shape, pieces = Shape.of(config), pieces_of(problem, config)
    rows = min(problem.m, ceil_div(4 * problem.m, problem.groups))
    least_m, least_n = (16, 64) if config["swap"] else (64, 16)
    one_job = problem.spec.scale is not None and pieces * config["k_tiles"] == 1
    return bool(
        config["block_m"] > max(least_m, covering_block(rows))
        or config["block_n"] > max(least_n, covering_block(problem.n))
        or is_wasteful(config, device, most_tiles(problem, config), steps_of(problem, config), rows)
        or (config["overlap"] and one_job)
        or (config["store_chunks"] > 1 and (config["store"] == "direct" or shape.rows * shape.columns < 64 * 128))
    )
