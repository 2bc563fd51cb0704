"""The Hopper matmul's configs: which exist, which are legal, and which are worth a trial."""

from typing import Any

from warptune.kernels.kernel import Choices
from warptune.kernels.matmul.hopper_budget import (
    WARPGROUP,
    Shape,
    exceeded_limit,
    shared_bytes,
)
from warptune.kernels.matmul.problem import MatmulProblem
from warptune.kernels.matmul.schedule import GROUPS, SPLITS, wastes_schedule
from warptune.kernels.matmul.tensors import tile_count
from warptune.kernels.parts.repacking import LINE_BYTES
from warptune.kernels.parts.sizes import covering_block
from warptune.kernels.targets import target_of
from warptune.records import Device, Scalar

BLOCKS: list[Scalar] = [16, 32, 64, 128, 192, 256]


def space(device: Device) -> Choices | None:
    if "wgmma" not in target_of(device).features:
        return None
    return {
        "implementation": ["hopper"],
        "block_m": BLOCKS,
        "block_n": BLOCKS,
        "block_k": [32, 64, 128],
        "k_tiles": [1, 2, 4],
        "num_stages": [2, 3, 4, 5, 6, 7, 8, 9, 12],
        "swizzle": [32, 64, 128],
        "repack": [False, True],
        "swap": [False, True],
        "producers": [1, 2],
        "consumers": [1, 2, 3],
        "take_turns": [False, True],
        "overlap": [False, True],
        "consumer_registers": [104, 160, 232],
        "group_m": GROUPS,
        "persistent": [False, True],
        "split_k": SPLITS,
        "store": ["direct", "tma"],
        "store_chunks": [1, 2, 4, 8],
    }


def rejects(problem: MatmulProblem, config: dict[str, Any], device: Device) -> str | None:
    shape = Shape.of(config)
    if problem.element_bytes != 2:
        return "this implementation multiplies bfloat16 and float16"
    if shape.rows not in (64, 128, 256) or shape.columns == 192:
        return "each consumer takes 64, 128 or 256 rows of wgmma's left operand, and a power of two of its right"
    if config["take_turns"] and (config["consumers"] == 1 or not config["persistent"]):
        return "taking turns needs several consumers, and a persistent program with several tiles"
    accumulators = problem.parts * shape.rows * shape.columns // WARPGROUP
    if reason := exceeded_limit(config, shape, accumulators, shared_bytes(problem, config), device):
        return reason
    if not config["repack"] and (obstacle := problem.tma_obstacle()):
        return obstacle
    return problem.tma_store_obstacle() if config["store"] == "tma" else None


def skips(problem: MatmulProblem, config: dict[str, Any], device: Device) -> bool:
    shape, works = Shape.of(config), tile_count(problem, config) * config["split_k"]
    least_m, least_n = (16, 64) if config["swap"] else (64, 16)
    return (
        config["block_m"] > max(least_m, covering_block(problem.m))
        or config["block_n"] > max(least_n, covering_block(problem.width))
        or wastes_schedule(problem, config, device, config["block_k"] * config["k_tiles"])
        # A narrower swizzle than the tile allows only adds bank conflicts.
        or config["swizzle"] < min(128, config["block_k"] * problem.element_bytes)
        or (config["repack"] and on_cache_lines(problem))
        # Without overlap the ring is a stage deeper, but the matrix units pause. Only a small tile has time for that.
        or (not config["overlap"] and config["block_m"] * config["block_n"] * problem.parts > 64 * 128)
        or (config["take_turns"] and works <= device.sm_count)
        or (config["store_chunks"] > 1 and (config["store"] == "direct" or shape.rows * shape.columns < 64 * 128))
    )


def on_cache_lines(problem: MatmulProblem) -> bool:
    return problem.aligned and not any(length * problem.element_bytes % LINE_BYTES for length in problem.row_lengths)
