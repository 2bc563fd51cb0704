"""Which configs exist, which are legal, which are worth a trial, and which come first."""

from typing import Any

from warptune.kernels.common.activations import BUILT_IN
from warptune.kernels.common.heuristics import GROUPS, SPLITS, usual_group
from warptune.kernels.common.num_stages import stages_held
from warptune.kernels.common.sizes import ceil_div, covering_block
from warptune.kernels.core.kernel import Choices
from warptune.kernels.core.targets import Target, target_of
from warptune.kernels.matmul.problem import MatmulProblem
from warptune.kernels.matmul.tensors import tile_count, wastes_schedule
from warptune.records import Config, Device, Scalar

_MOST_ACCUMULATORS = 128  # for each thread; twice as many spill
_BARRIER_BYTES = 1024
_MOST_INTERPRETED_STEPS = 1024


def space(device: Device) -> Choices:
    target = target_of(device)
    choices: dict[str, list[Scalar]] = {
        "implementation": ["portable"],
        "block_m": [16, 32, 64, 128, 256],
        "block_n": [16, 32, 64, 128, 256],
        "block_k": [16, 32, 64, 128, 256],
        "num_warps": [2, 4, 8],
        "num_stages": [1, 2, 3] if target.backend == "hip" else [2, 3, 4, 5, 6, 8],
        "group_m": GROUPS,
        "persistent": [False, True],
        "loads": ["pointer", "tma"] if "tma" in target.features else ["pointer"],
        "split_k": SPLITS,
        "store_chunks": [1, 2, 4],
    }
    if target.backend == "hip":
        choices["waves_per_eu"] = [0, 1, 2, 4]
    if "mfma" in target.features:
        choices["matrix_instr_nonkdim"] = [16, 32]
        choices["kpack"] = [1] if target.name == "gfx950" else [1, 2]
    return choices


def rejects(problem: MatmulProblem, config: dict[str, Any], device: Device) -> str | None:
    target = target_of(device)
    block_m, block_n = config["block_m"], config["block_n"]
    if config["loads"] == "tma" and (obstacle := problem.tma_obstacle()):
        return obstacle
    if problem.parts * block_m * block_n > _MOST_ACCUMULATORS * config["num_warps"] * target.warp_size:
        return f"a {block_m}×{block_n} accumulator does not fit in the registers of {config['num_warps']} warps"
    if block_n < 16 * config["store_chunks"]:
        return "a store chunk needs 16 columns"
    if config.get("matrix_instr_nonkdim", 0) > min(block_m, block_n):
        return "the MFMA instruction is larger than the tile"
    if (needed := shared_bytes(problem, config, target)) > target.shared_bytes:
        return f"it needs up to {needed:,} bytes of shared memory, and {target.name} has {target.shared_bytes:,}"
    return None


def shared_bytes(problem: MatmulProblem, config: dict[str, Any], target: Target) -> int:
    """An upper bound on what Triton allocates, so that a config is never served to a device that cannot launch it."""
    block_m, block_n, size = config["block_m"], config["block_n"], problem.element_bytes
    stage = (block_m + block_n * problem.parts) * config["block_k"] * size
    stages = stages_held(target, config["num_stages"])
    chunk = block_m * block_n // config["store_chunks"]
    epilogue = block_m * block_n * 4 if config["split_k"] > 1 else chunk * problem.output_dtype.itemsize
    if problem.residual or problem.stores_itself or problem.epilogue not in BUILT_IN:  # more tiles change layout
        epilogue += chunk * 4
    whole_rows = target.features & {"wgmma", "tcgen05"} and block_m >= max(64, 16 * config["num_warps"])
    if config["store_chunks"] > 1 and not whole_rows:  # splitting the columns then moves data between warps
        epilogue += block_m * block_n * 2
    barriers = _BARRIER_BYTES if target.backend == "cuda" else 0
    # A persistent program writes one tile while it loads the next. Triton also stages a float32 tile for TMA before it
    # frees the stages. Otherwise the two share memory.
    apart = config["persistent"] or (config["loads"] == "tma" and problem.output_dtype.itemsize == 4)
    return barriers + int(stages * stage + epilogue if apart else max(stages * stage, epilogue))


def skips(problem: MatmulProblem, config: dict[str, Any], device: Device) -> bool:
    block_m, block_n, block_k, splits = config["block_m"], config["block_n"], config["block_k"], config["split_k"]
    steps = ceil_div(problem.k, block_k)
    blocks_and_sizes = (block_m, problem.m), (block_n, problem.width), (block_k, problem.k)
    if any(block > covering_block(size) for block, size in blocks_and_sizes) or splits > steps:
        return True
    if target_of(device).backend == "cpu":
        return tile_count(problem, config) * steps > _MOST_INTERPRETED_STEPS
    # Unrolled scalar FMAs: large tiles take minutes to build, and spill.
    unrolled = problem.dtype == "float32" and block_m * block_n * block_k > 2**16 * config["num_warps"]
    return (
        unrolled
        or wastes_schedule(problem, config, device, block_k)
        or (config["store_chunks"] > 1 and not (config["persistent"] and block_m * block_n >= 128 * 128))
    )


def starts(problem: MatmulProblem, device: Device) -> list[Config]:
    """The largest tile that fits and still occupies most SMs."""
    roomy = target_of(device).shared_bytes > 200_000 and problem.element_bytes == 2
    for height, width in [(128, 256)] * roomy + [(128, 128), (64, 128), (64, 64), (64, 32)]:
        block_m = min(height, covering_block(problem.m))
        block_n = min(width // problem.parts, covering_block(problem.width))
        config = _filled(problem, device, block_m, block_n)
        busy = tile_count(problem, config) >= 0.7 * device.sm_count
        if busy and block_n <= 4 * block_m and rejects(problem, config, device) is None:
            break
    return [config]


def _filled(problem: MatmulProblem, device: Device, block_m: int, block_n: int) -> dict[str, Any]:
    """With as many stages as fit."""
    tma = "tma" in target_of(device).features and problem.tma_obstacle() is None
    tiles = ceil_div(problem.m, block_m) * ceil_div(problem.width, block_n)
    persistent = tma and tiles > device.sm_count and block_m * block_n >= 128 * 128
    depth_bytes = 512 if block_m + block_n <= 80 else 256 if block_m + block_n <= 128 else 128
    choices = space(device)
    config: dict[str, Any] = {name: values[0] for name, values in choices.items()} | {
        "block_m": block_m,
        "block_n": block_n,
        "block_k": min(
            32 if problem.dtype == "float32" else depth_bytes // problem.element_bytes, covering_block(problem.k)
        ),
        "num_warps": 8 if problem.parts * block_m * block_n > 128 * 128 else 4,
        "group_m": usual_group(problem.m, block_m),
        "persistent": persistent,
        "loads": "tma" if tma and block_m >= 64 else "pointer",
        "store_chunks": 2 if persistent else 1,
    }
    for stages in choices["num_stages"][:4]:
        if rejects(problem, config | {"num_stages": stages}, device) is None:
            config["num_stages"] = stages
    return config
