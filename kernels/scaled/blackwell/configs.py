"""The Blackwell kernel's search space, memory budgets, pruning rules and starting configs."""

from typing import Any

from warptune.kernels.common import compat
from warptune.kernels.common.heuristics import GROUPS
from warptune.kernels.common.sizes import ceil_div, covering_block
from warptune.kernels.core.kernel import Choices
from warptune.kernels.core.targets import TENSOR_MEMORY_COLUMNS, shared_memory_shortage, target_of
from warptune.kernels.scaled.formats.microscaled import TILE_COLUMNS, TILE_ROWS
from warptune.kernels.scaled.problem import BaseProblem
from warptune.records import Config, Device

CTA_ROWS = 128  # the lanes of tensor memory. A taller tile takes a cluster of CTAs
_SCALE_TILE_COLUMNS = 4  # of tensor memory, for a tile of scales
_OVERHEAD_BYTES = 2048  # barriers, the scheduler's sums, and the arguments on their way to each role
_STAGES = 2, 3, 4, 5, 6, 8
_WIDEST_SWIZZLE = 128


def space(device: Device) -> Choices | None:
    if "tcgen05" not in target_of(device).features:
        return None
    return {
        "implementation": ["blackwell"],
        "block_m": [128, 256, 512],  # one CTA, a pair, and a cluster of two pairs
        "block_n": [64, 128, 256],
        "block_k": [64, 128, 256],
        "k_tiles": [1, 2, 4],
        "num_stages": list(_STAGES),
        "swizzle": [32, 64, 128],
        "accumulator_stages": [1, 2, 3, 4],
        "group_m": GROUPS,
        "store": ["direct", "tma"],
        "store_columns": [32, 64],
    }


def promotes(problem: BaseProblem) -> bool:
    """Whether the scales change along K and the MMA cannot take them, so that the epilogue warps apply them."""
    weights = problem.weights
    return weights.block_k > 0 and not weights.is_microscaled


def ctas(config: dict[str, Any]) -> int:
    return int(config["block_m"]) // CTA_ROWS


def epilogue_warps(config: dict[str, Any]) -> int:
    """No thread holds more than 128 accumulators."""
    return 8 if config["block_n"] > 128 else 4


def scale_tiles_across(problem: BaseProblem, config: dict[str, Any]) -> int:
    """Along one K tile."""
    weights = problem.weights
    return int(config["block_k"]) // (TILE_COLUMNS * weights.block_k) if weights.is_microscaled else 0


def _scale_tiles(problem: BaseProblem, config: dict[str, Any]) -> int:
    return (CTA_ROWS + int(config["block_n"])) // TILE_ROWS * scale_tiles_across(problem, config)


def stage_bytes(problem: BaseProblem, config: dict[str, Any]) -> int:
    """Each CTA of a pair holds half of B's tile, but all of its scales."""
    rows = CTA_ROWS + config["block_n"] // min(2, ctas(config))
    scales = _scale_tiles(problem, config) * TILE_ROWS * TILE_COLUMNS
    return int(config["k_tiles"] * (rows * problem.weights.row_bytes(config["block_k"]) + scales))


def shared_bytes(problem: BaseProblem, config: dict[str, Any]) -> int:
    subtile = CTA_ROWS * config["store_columns"] * problem.output_dtype.itemsize if config["store"] == "tma" else 0
    return int(config["num_stages"] * stage_bytes(problem, config) + subtile + _OVERHEAD_BYTES)


def tensor_memory_columns(problem: BaseProblem, config: dict[str, Any]) -> int:
    return int(config["accumulator_stages"] * config["block_n"]) + _scale_tiles(problem, config) * _SCALE_TILE_COLUMNS


def rejects(problem: BaseProblem, config: dict[str, Any], device: Device) -> str | None:
    if ctas(config) > 1 and not compat.HAS_CTA_PAIRS:
        return f"a tile of more than {CTA_ROWS} rows takes pairs of CTAs, which need Triton 3.9"
    if reason := problem.mixed_obstacle() or problem.tma_obstacle() or _scales_obstacle(problem, config):
        return reason
    if problem.groups > 1 and not problem.b_transposed and problem.k % (config["block_k"] * config["k_tiles"]):
        return "with B stored as k×n, a stage that ends past k would multiply by the next expert's weights"
    if (needed := tensor_memory_columns(problem, config)) > TENSOR_MEMORY_COLUMNS:
        return f"it needs {needed:,} columns of tensor memory, and {device.target} has {TENSOR_MEMORY_COLUMNS}"
    if reason := shared_memory_shortage(shared_bytes(problem, config), device):
        return reason
    return problem.tma_store_obstacle() if config["store"] == "tma" else None


def _scales_obstacle(problem: BaseProblem, config: dict[str, Any]) -> str | None:
    weights = problem.weights
    if promotes(problem) and config["block_k"] != weights.block_k:
        return f"each K tile is promoted as a whole, so block_k must be {problem.format}'s {weights.block_k}"
    if not weights.is_microscaled:
        return None
    if not problem.swizzled:
        return "tensor memory is filled from swizzled scales only"
    if config["block_n"] % TILE_ROWS or config["block_k"] % (TILE_COLUMNS * weights.block_k):
        return f"the scales come in tiles for {TILE_ROWS} rows and {TILE_COLUMNS * weights.block_k} values of k"
    if ceil_div(problem.k, weights.block_k) % TILE_COLUMNS:
        return "k ends before its last tile of scales does, and a NaN in that padding would reach the result"
    return None


def skips(problem: BaseProblem, config: dict[str, Any], device: Device) -> bool:
    rows = ceil_div(problem.m, problem.groups)
    least_n = TILE_ROWS if problem.weights.is_microscaled else 64
    return bool(
        config["block_m"] > max(CTA_ROWS, covering_block(rows))
        or config["block_n"] > max(least_n, covering_block(problem.n))
        or (config["k_tiles"] > 1 and config["block_k"] * config["k_tiles"] >= 2 * problem.k)
        # A narrower swizzle than the tile allows only adds bank conflicts.
        or config["swizzle"] < min(_WIDEST_SWIZZLE, problem.weights.row_bytes(config["block_k"]))
        # The MMA would wait for the epilogue after every K tile.
        or (promotes(problem) and config["accumulator_stages"] == 1)
        or (config["group_m"] > 1 and config["group_m"] >= 4 * ceil_div(rows, config["block_m"]))
    )


def starts(problem: BaseProblem, device: Device) -> list[Config]:
    """For each tile, the deepest pipelines that fit. Large tiles come first if there are enough for every SM."""
    tiles = [(256, 256), (128, 256), (256, 128), (128, 128), (128, 64)]
    tiles.sort(key=lambda tile: -min(device.sm_count, _busy_ctas(problem, tile[1])))
    return [config for tile in tiles if (config := _config_for_tile(problem, device, *tile))]


def _busy_ctas(problem: BaseProblem, block_n: int) -> int:
    return max(ceil_div(problem.m, CTA_ROWS), min(problem.groups, problem.m)) * ceil_div(problem.n, block_n)


def _config_for_tile(problem: BaseProblem, device: Device, block_m: int, block_n: int) -> Config | None:
    tile_rows, element = ceil_div(problem.m, problem.groups * block_m), problem.weights.element
    config: dict[str, Any] = {
        "implementation": "blackwell",
        "block_m": block_m,
        "block_n": block_n,
        "block_k": _WIDEST_SWIZZLE * element.packing // element.dtype.itemsize,
        "k_tiles": 1,
        "num_stages": 0,
        "swizzle": _WIDEST_SWIZZLE,
        "accumulator_stages": 0,
        "group_m": 8 if tile_rows > 4 else 4 if tile_rows > 1 else 1,
        "store": "direct" if problem.tma_store_obstacle() else "tma",
        "store_columns": 32,
    }
    for accumulators in (4, 2) if promotes(problem) else (2, 1):
        for stages in reversed(_STAGES):
            filled = config | {"num_stages": stages, "accumulator_stages": accumulators}
            if not rejects(problem, filled, device) and not skips(problem, filled, device):
                return filled
    return None
