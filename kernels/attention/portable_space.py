"""The portable attention's configs: which exist, which are legal, and which are worth a trial."""

from typing import Any

from warptune.kernels.attention.portable_grid import block_count, split_count, strips_of, tile_count
from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.kernel import Choices
from warptune.kernels.parts.pipelining import stages_held
from warptune.kernels.parts.sizes import LARGEST_SIZE, covering_block
from warptune.kernels.targets import Target, target_of
from warptune.records import Device

PROGRAMS_PER_SM = [0, 1, 2, 3, 4, 6, 8, 12, 16, 32]
_MOST_ACCUMULATORS = 384  # for each thread; so many spill already
_USEFUL_ACCUMULATORS = 200
_MOST_STRIPS = 8
_MOST_LOADED = 256  # values of a block of keys for each thread; more take long to build
_BARRIER_BYTES = 1024
_MOST_INTERPRETED_STEPS = 256


def space(device: Device) -> Choices:
    target = target_of(device)
    return {
        "implementation": ["portable"],
        "block_m": [16, 32, 64, 128],
        "block_n": [16, 32, 64, 128, 256],
        "block_d": [16, 32, 64, 128, 256],
        "num_warps": [1, 2, 4, 8],
        "num_stages": [1, 2, 3] if target.backend == "hip" else [1, 2, 3, 4, 5, 6],
        "swap": [False, True],
        "hold_q": [True, False],
        "loads": ["pointer", "tma"] if "tma" in target.features else ["pointer"],
        "programs_per_sm": PROGRAMS_PER_SM,
        "merge": ["kernel", "last"],
    }


def rejects(problem: AttentionProblem, config: dict[str, Any], device: Device) -> str | None:
    target = target_of(device)
    if max(problem.q_len * problem.group, tile_count(problem, config)) > LARGEST_SIZE:
        return "it counts a sequence's rows, and its programs, in 32 bits"
    if config["loads"] == "tma" and problem.page_size % config["block_n"]:
        return f"TMA reads a block from one page, and block_n does not divide {problem.page_size}"
    if _accumulators(problem, config, target) > _MOST_ACCUMULATORS:
        return f"the scores and the output do not fit in the registers of {config['num_warps']} warps"
    if (needed := shared_bytes(problem, config, target)) > target.shared_bytes:
        return f"it needs up to {needed:,} bytes of shared memory, and {target.name} has {target.shared_bytes:,}"
    return None


def _accumulators(problem: AttentionProblem, config: dict[str, Any], target: Target) -> int:
    width, count = strips_of(problem.v_head_dim, config)
    return int(config["block_m"] * (config["block_n"] + width * count) // (config["num_warps"] * target.warp_size))


def shared_bytes(problem: AttentionProblem, config: dict[str, Any], target: Target) -> int:
    """An upper bound on what Triton allocates, so that a config is never served to a device that cannot launch it."""
    block_m, block_n, stages = config["block_m"], config["block_n"], _stages_in_shared(config, target)
    (k_width, k_strips), (v_width, v_strips) = (
        strips_of(dim, config) for dim in (problem.head_dim, problem.v_head_dim)
    )
    q, k, v = 2 * block_m * k_width, 2 * block_n * k_width, 2 * block_n * v_width
    tall = block_m >= max(16 * config["num_warps"], block_n, v_width)
    own_rows = tall and target.backend != "hip" and not config["swap"]
    # Warps that share rows exchange the weights, and each row's largest score.
    weights = 0 if own_rows else block_m * (2 * block_n + 4 * config["num_warps"])
    if config["num_stages"] == 1 and target.backend == "hip":  # each strip passes through on its way to registers
        loop = max(q + k, v + weights)
    elif config["hold_q"]:
        loop = k_strips * (q + stages * k) + stages * v_strips * v + weights
    elif k_strips == 1:
        loop = stages * (q + k + v) + weights
    else:
        loop = max(stages * (q + k), v_strips * v + weights)
    writing = block_m * v_width * (4 if config["programs_per_sm"] else 2)
    return int(max(loop, writing) + _BARRIER_BYTES)


def _stages_in_shared(config: dict[str, Any], target: Target) -> float:
    stages: int = config["num_stages"]
    if target.backend == "hip":
        return stages_held(target, stages)
    # Matrix units that read shared memory themselves keep a stage busy. Otherwise that one is in registers.
    reading = target.features & {"wgmma", "tcgen05"} and config["num_warps"] >= 4
    return stages if reading and (config["swap"] or config["block_m"] >= 64) else max(1, stages - 1)


def skips(problem: AttentionProblem, config: dict[str, Any], device: Device) -> bool:
    target, splits = target_of(device), split_count(problem, config, device)
    blocks_and_sizes = ("block_m", problem.q_len * problem.group), ("block_n", problem.kv_len)
    if any(config[name] > covering_block(size) for name, size in (*blocks_and_sizes, ("block_d", problem.head_dim))):
        return True
    if _repeats_another(problem, config, device, splits) or problem.head_dim > _MOST_STRIPS * config["block_d"]:
        return True
    steps = block_count(problem, config)
    if target.backend == "cpu":
        return tile_count(problem, config) * steps > _MOST_INTERPRETED_STEPS
    loaded = config["block_n"] * problem.head_dim // (config["num_warps"] * target.warp_size)
    return bool(
        _accumulators(problem, config, target) > _USEFUL_ACCUMULATORS
        or loaded > _MOST_LOADED
        # Narrow strips pay only where they fit a head better, or fit into shared memory at all.
        or (target.backend == "cuda" and config["block_d"] < 64 and problem.head_dim % (2 * config["block_d"]) == 0)
        or (target.backend == "cuda" and config["num_stages"] == 1 and problem.head_dim <= 256 and steps > 1)
    )


def _repeats_another(problem: AttentionProblem, config: dict[str, Any], device: Device, splits: int) -> bool:
    """Whether a config that comes earlier in the space launches the very same."""
    if config["programs_per_sm"] > 0:
        fewer = PROGRAMS_PER_SM[PROGRAMS_PER_SM.index(config["programs_per_sm"]) - 1]
        if split_count(problem, config | {"programs_per_sm": fewer}, device) == splits:
            return True
    return splits == 1 and config["merge"] != "kernel"
