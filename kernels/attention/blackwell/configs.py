"""Which configs exist, which are legal, which are worth a trial, and which come first."""

from itertools import product
from typing import Any

from warptune.kernels.attention.common.configs import BANDS, ORDERS, lacking, too_many_tiles, wastes_schedule
from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.common.sizes import ceil_div, next_power_of_two
from warptune.kernels.core.kernel import Choices
from warptune.kernels.core.targets import TENSOR_MEMORY_COLUMNS, shared_memory_shortage, target_of
from warptune.records import Config, Device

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


_WIDEST_PRODUCT = 256


def space(device: Device) -> Choices | None:
    if "tcgen05" not in target_of(device).features:
        return None
    return {
        "implementation": ["blackwell"],
        "block_m": [128, 256],
        "block_n": [64, 128],
        "num_stages": [2, 3, 4],
        "q_stages": [1, 2],
        "score_stages": [1, 2],
        "chunk_columns": [16, 32, 64, 128],
        "lazy_rescale": [False, True],
        "order": ORDERS,
        "band": BANDS,
    }


def rejects(problem: AttentionProblem, config: dict[str, Any], device: Device) -> str | None:
    if reason := lacking(problem, "page_size", "fp8", "packed", "left_padding", "softcap", "sinks"):
        return reason
    if total_columns(problem) > _WIDEST_PRODUCT:
        return f"a product has at most {_WIDEST_PRODUCT} columns, and V has {problem.v_head_dim}"
    if config["chunk_columns"] > config["block_n"]:
        return "a chunk is wider than a block of scores"
    if (needed := tensor_memory_columns(problem, config)) > TENSOR_MEMORY_COLUMNS:
        return f"it needs {needed:,} columns of tensor memory, and {device.target} has {TENSOR_MEMORY_COLUMNS}"
    return shared_memory_shortage(shared_bytes(problem, config), device) or too_many_tiles(tile_count(problem, config))


def skips(problem: AttentionProblem, config: dict[str, Any], device: Device) -> bool:
    return bool(
        wastes_schedule(problem, config)
        or config["block_m"] >= problem.q_len + SLAB_ROWS
        or config["block_n"] > max(64, next_power_of_two(problem.kv_len))
        # The matrix unit and the softmax would only take turns.
        or (config["block_m"] == SLAB_ROWS and config["score_stages"] == 1)
        or (config["q_stages"] > 1 and tile_count(problem, config) <= device.sm_count)
    )


def starts(problem: AttentionProblem, device: Device) -> list[Config]:
    """For each tile, the deepest rings that fit. Two slabs come first if that leaves a tile for every SM."""
    heights = (256, 128) if tile_count(problem, {"block_m": 256}) >= device.sm_count else (128, 256)
    filled = (_filled(problem, device, block_m, block_n) for block_n in (128, 64) for block_m in heights)
    return [config for config in filled if config]


def _filled(problem: AttentionProblem, device: Device, block_m: int, block_n: int) -> Config | None:
    tile = {"implementation": "blackwell", "block_m": block_m, "block_n": block_n}
    paired = problem.causal and not problem.window and tile_count(problem, tile) > device.sm_count
    order = {"order": "paired", "band": 1} if paired else {"order": "longest_first", "band": 8}
    for score_stages, q_stages, stages in product((2, 1), (2, 1), (4, 3, 2)):
        rings = {"num_stages": stages, "q_stages": q_stages, "score_stages": score_stages}
        config: dict[str, Any] = {**tile, **rings, "chunk_columns": 32, "lazy_rescale": True, **order}
        if not rejects(problem, config, device) and not skips(problem, config, device):
            return config
    return None
