"""The portable kernel's search space, resource limits, pruning rules and starting configs."""

from typing import Any

from warptune.kernels.common.heuristics import GROUPS, SPLITS
from warptune.kernels.common.num_stages import stages_held
from warptune.kernels.common.sizes import ceil_div, covering_block
from warptune.kernels.core.kernel import Choices
from warptune.kernels.core.targets import Target, target_of
from warptune.kernels.scaled.formats.packed import K_TILE
from warptune.kernels.scaled.problem import BaseProblem
from warptune.kernels.scaled.tensors import most_tiles
from warptune.records import Config, Device

_MOST_ACCUMULATORS = 128  # for each thread; twice as many spill
_MOST_UPCAST = 256  # values of one step for each thread; more spill, and take long to build
_BARRIER_BYTES = 1024
_MOST_INTERPRETED_STEPS = 1024
_MIN_BLOCK_K = 32


def space(device: Device) -> Choices:
    return {
        "implementation": ["portable"],
        "block_m": [16, 32, 64, 128],
        "block_n": [16, 32, 64, 128, 256],
        "block_k": [_MIN_BLOCK_K, 64, 128, 256],
        "num_warps": [4, 8],
        "num_stages": [1, 2, 3] if target_of(device).backend == "hip" else [2, 3, 4, 5, 6],
        "group_m": GROUPS,
        "split_k": SPLITS,
    }


def uses_scaled_dot(problem: BaseProblem, config: dict[str, Any], target: Target) -> bool:
    """Only for tiles that get the instruction. Triton's own emulation for the others reads the scale byte 0 as zero."""
    weights = problem.weights
    if not weights.is_microscaled or ("nvfp4" if weights.has_tensor_scale else "mx") not in target.features:
        return False
    least_m, least_n = (128, 128) if "tcgen05" in target.features else (16, 16)
    return bool(config["block_m"] >= least_m and config["block_n"] >= least_n and config["block_k"] >= 128)


def _upcasts(problem: BaseProblem, config: dict[str, Any], target: Target) -> bool:
    if problem.weights.is_microscaled:
        return not uses_scaled_dot(problem, config, target)
    return problem.is_weight_only or (problem.weights.scale is not None and "fp8" not in target.features)


def _least_block_k(problem: BaseProblem) -> int:
    return K_TILE if problem.is_weight_only else _MIN_BLOCK_K


def rejects(problem: BaseProblem, config: dict[str, Any], device: Device) -> str | None:
    if config["block_k"] < _least_block_k(problem):
        return f"packed weights come in K tiles of {K_TILE}"
    target = target_of(device)
    block_m, block_n = config["block_m"], config["block_n"]
    if block_m * block_n > _MOST_ACCUMULATORS * config["num_warps"] * target.warp_size:
        return f"a {block_m}×{block_n} accumulator does not fit in the registers of {config['num_warps']} warps"
    if (needed := shared_bytes(problem, config, target)) > target.shared_bytes:
        return f"it needs up to {needed:,} bytes of shared memory, and {target.name} has {target.shared_bytes:,}"
    return None


def shared_bytes(problem: BaseProblem, config: dict[str, Any], target: Target) -> int:
    """An upper bound on what Triton allocates, so that a config is never served to a device that cannot launch it."""
    weights, block_k, rows = problem.weights, config["block_k"], config["block_m"] + config["block_n"]
    block = problem.packed.group_size if problem.is_weight_only else weights.block_k
    scales = ceil_div(block_k, block) * weights.scale_bytes if block else 0
    values = config["block_m"] * problem.activations.row_bytes(block_k) + config["block_n"] * weights.row_bytes(block_k)
    loop = stages_held(target, config["num_stages"]) * (values + rows * scales)
    if _upcasts(problem, config, target):
        loop += rows * block_k * 2
    elif weights.scale is not None and not problem.b_transposed:  # FP8 MMA takes K-major operands, so B is transposed
        loop += config["block_n"] * block_k
    epilogue = config["block_m"] * config["block_n"] * (4 if config["split_k"] > 1 else problem.output_dtype.itemsize)
    return int(max(loop, epilogue)) + _BARRIER_BYTES


def skips(problem: BaseProblem, config: dict[str, Any], device: Device) -> bool:
    target, block_k, splits = target_of(device), config["block_k"], config["split_k"]
    block_m, block_n, tiles = config["block_m"], config["block_n"], most_tiles(problem, config)
    steps, usual_rows = ceil_div(problem.k, block_k), _usual_rows(problem)
    blocks_and_sizes = (block_m, usual_rows), (block_n, problem.n), (block_k, max(problem.k, _least_block_k(problem)))
    oversized = any(block > covering_block(size) for block, size in blocks_and_sizes)
    if (oversized and not uses_scaled_dot(problem, config, target)) or splits > steps:
        return True
    if target.backend == "cpu":
        return tiles * steps > _MOST_INTERPRETED_STEPS
    return bool(
        _spills(problem, config, target)
        or (splits > 1 and (tiles * splits > 8 * device.sm_count or steps < 2 * splits))
        or (config["group_m"] > 1 and config["group_m"] >= 4 * ceil_div(usual_rows, block_m))
    )


def _usual_rows(problem: BaseProblem) -> int:
    """Of a popular expert."""
    return min(problem.m, 2 * ceil_div(problem.m, problem.groups))


def _spills(problem: BaseProblem, config: dict[str, Any], target: Target) -> bool:
    block_m, block_n, threads = config["block_m"], config["block_n"], config["num_warps"] * target.warp_size
    # Float scales go with a second accumulator, for the products that are yet to be scaled or promoted.
    accumulators = 1 if problem.activations.scale is None or problem.weights.is_microscaled else 2
    upcast = (
        (block_m * (not problem.is_weight_only) + block_n) * config["block_k"]
        if _upcasts(problem, config, target)
        else 0
    )
    return bool(accumulators * block_m * block_n > _MOST_ACCUMULATORS * threads or upcast > _MOST_UPCAST * threads)


def starts(problem: BaseProblem, device: Device) -> list[Config]:
    """The largest tile that fits and still occupies most SMs. The interpreter is quickest with the fewest programs."""
    target = target_of(device)
    roomy = target.shared_bytes > 200_000 and problem.weights.scale is None
    for height, width in [(128, 256)] * roomy + [(128, 128), (64, 128), (64, 64), (64, 32), (32, 32)]:
        block_m, block_n = min(height, covering_block(_usual_rows(problem))), min(width, covering_block(problem.n))
        config = _config_for_tile(problem, device, block_m, block_n)
        busy = most_tiles(problem, config) >= 0.7 * device.sm_count or width == 32
        if (target.backend == "cpu" or (busy and block_n <= 4 * block_m)) and rejects(problem, config, device) is None:
            break
    return [*_split_starts(problem, device), config]


def _split_starts(problem: BaseProblem, device: Device) -> list[Config]:
    """Upcasting waits on its own loads, so with few rows it takes several programs on each SM to keep memory busy."""
    target, config = target_of(device), _config_for_tile(problem, device, covering_block(_usual_rows(problem)), 64)
    if target.backend == "cpu" or config["block_m"] > 64 or not _upcasts(problem, config, target):
        return []
    room = 4 * device.sm_count // most_tiles(problem, config)
    split = [config | {"block_k": 128, "split_k": splits} for splits in (8, 4, 2) if splits <= room]
    return [each for each in split if not rejects(problem, each, device) and not skips(problem, each, device)][:1]


def _config_for_tile(problem: BaseProblem, device: Device, block_m: int, block_n: int) -> dict[str, Any]:
    """With as many stages as fit."""
    choices, tile_rows = space(device), ceil_div(_usual_rows(problem), block_m)
    block_k = (64 if problem.weights.scale is None else 128) * (2 if block_m + block_n <= 80 else 1)
    config: dict[str, Any] = {name: values[0] for name, values in choices.items()} | {
        "block_m": block_m,
        "block_n": block_n,
        "block_k": min(block_k, max(_least_block_k(problem), covering_block(problem.k))),
        "num_warps": 8 if block_m * block_n >= 128 * 128 else 4,
        "group_m": 16 if tile_rows > 7 else 4 if tile_rows > 1 else 1,
    }
    for stages in choices["num_stages"][:3]:
        if rejects(problem, config | {"num_stages": stages}, device) is None:
            config["num_stages"] = stages
    return config
