"""The search space of both kernels, under vLLM's names: legality, pruning and starting configs."""

from typing import Any

import torch

from warptune.kernels import Target
from warptune.kernels.engines.vllm.operands import FP8, GemmProblem
from warptune.records import Config

_MOST_ACCUMULATORS = 128  # for each thread; more spill
_FEWEST_ACCUMULATORS = 2
_WARP_GROUP_ROWS = 64

DESCRIPTIONS = {
    "BLOCK_SIZE_M": "Tokens in a tile of the output",
    "BLOCK_SIZE_N": "Columns of a tile of the output",
    "BLOCK_SIZE_K": "Values along k in each step. At most the block of a scale",
    "GROUP_SIZE_M": "The tile order: tile rows that are walked together, so that programs share operands in L2",
    "num_warps": "Warps in each program",
    "num_stages": "Steps of K that are in shared memory or on their way",
}


def parameters(problem: GemmProblem) -> dict[str, list[int]]:
    return {
        "BLOCK_SIZE_M": [16, 32, 64, 128, 256],
        "BLOCK_SIZE_N": [32, 64, 128, 256],
        # The kernels apply one scale for each step along k.
        "BLOCK_SIZE_K": [size for size in (32, 64, 128, 256) if size <= (problem.scale_block or size)],
        "GROUP_SIZE_M": [1, 8, 16, 32, 64],
        "num_warps": [2, 4, 8],
        "num_stages": [2, 3, 4, 5, 6],
    }


def within_space(config: dict[str, Any], problem: GemmProblem) -> Config:
    """The config of the space that is most like one of vLLM's, which may have other keys and values."""
    return {
        name: min(values, key=lambda value: abs(value - config.get(name, 0)))
        for name, values in parameters(problem).items()
    }


def rejects(config: dict[str, Any], dtype: torch.dtype, target: Target) -> str | None:
    if dtype == FP8 and "fp8" not in target.features and target.backend != "cpu":
        return f"{target.name} has no matrix units for float8_e4m3fn"
    if dtype == torch.bfloat16 and target.backend == "cpu":
        return "Triton's interpreter multiplies bfloat16 wrongly; use format=float16"
    # Triton keeps a buffer for each stage, or one fewer.
    if (least := (config["num_stages"] - 1) * _stage_bytes(config, dtype)) > target.shared_bytes:
        return f"it needs at least {least:,} bytes of shared memory, and {target.name} has {target.shared_bytes:,}"
    return None


def skips(config: dict[str, Any], problem: GemmProblem, target: Target) -> bool:
    dtype, rows, block_m = problem.dtype, problem.rows_per_matrix, config["BLOCK_SIZE_M"]
    accumulators = block_m * config["BLOCK_SIZE_N"] // (config["num_warps"] * target.warp_size)
    buffers_all = "wgmma" in target.features and block_m >= _WARP_GROUP_ROWS
    return bool(
        # With scales, each step's product is held beside the sum.
        not _FEWEST_ACCUMULATORS <= accumulators <= _MOST_ACCUMULATORS // (2 if dtype == FP8 else 1)
        or not min(rows / 2, _WARP_GROUP_ROWS) <= block_m <= max(4 * rows, _WARP_GROUP_ROWS if dtype == FP8 else 16)
        or (buffers_all and config["num_stages"] * _stage_bytes(config, dtype) > target.shared_bytes)
    )


def starts(problem: GemmProblem) -> list[Config]:
    """Few rows are bound by reading the weights, and want long steps along k. Many want large tiles."""
    rows = problem.rows_per_matrix
    # Routing is uneven, and an expert whose rows overflow a block reads its weights again.
    block_m = next((size for size in (16, 32, 64) if size >= 1.5 * rows), 128)
    if block_m < _WARP_GROUP_ROWS:
        tiles = [(128, 128, 4, 4), (64, 128, 4, 4), (64, 256, 4, 3), (128, 128, 8, 3), (32, 256, 4, 4), (64, 64, 4, 5)]
    elif problem.dtype == FP8:
        block_m, tiles = _WARP_GROUP_ROWS, [(128, 128, 4, 4), (128, 128, 4, 3), (256, 128, 8, 4), (64, 128, 4, 4)]
    else:
        tiles = [(256, 64, 8, 4), (128, 64, 4, 4), (128, 128, 8, 3), (256, 64, 8, 3), (128, 64, 8, 5)]
    group = 16 if rows > block_m else 1
    listed = [(block_m, block_n, block_k, group, warps, stages) for block_n, block_k, warps, stages in tiles]
    return [within_space(dict(zip(parameters(problem), values, strict=True)), problem) for values in listed]


def _stage_bytes(config: dict[str, Any], dtype: torch.dtype) -> int:
    return int((config["BLOCK_SIZE_M"] + config["BLOCK_SIZE_N"]) * config["BLOCK_SIZE_K"] * dtype.itemsize)
