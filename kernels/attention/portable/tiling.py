"""How a config cuts a problem into tiles, splits and strips, and the registers and memory that this takes."""

from typing import Any

from warptune.kernels.attention.cost import keys_seen
from warptune.kernels.attention.problem import AttentionProblem, rounded_length
from warptune.kernels.common.num_stages import stages_held
from warptune.kernels.common.sizes import SMALLEST_BLOCK, ceil_div, next_power_of_two
from warptune.kernels.core.targets import Target
from warptune.records import Device

MERGED_BY_A_THREAD = 64  # partial sums that it has in flight
_FEWEST_BLOCKS = 2  # of a split
_FEWEST_BLOCKS_OF_TALL = 8  # a tall tile takes fewer in less time than its merge
_BARRIER_BYTES = 1024


def tile_count(problem: AttentionProblem, config: dict[str, Any]) -> int:
    return problem.batch * problem.kv_heads * ceil_div(problem.q_len * problem.group, config["block_m"])


def block_count(problem: AttentionProblem, config: dict[str, Any]) -> int:
    keys = keys_seen(problem, problem.q_len, rounded_length("kv_len", problem.kv_len))
    return ceil_div(keys, config["block_n"])


def most_splits(config: dict[str, Any], device: Device, tiles: int) -> int:
    """A config names programs for each SM and not splits, so that it also suits other batches and lengths."""
    return max(1, int(config["programs_per_sm"]) * device.sm_count // tiles)


def split_count(problem: AttentionProblem, config: dict[str, Any], device: Device, tiles: int = 0) -> int:
    most = most_splits(config, device, tiles or tile_count(problem, config))
    blocks = block_count(problem, config)
    if config["block_m"] >= 64 and blocks < _FEWEST_BLOCKS_OF_TALL:
        return 1
    return max(1, min(most, blocks // _FEWEST_BLOCKS))


def lane_count(problem: AttentionProblem, config: dict[str, Any], device: Device) -> int:
    """Of stream-K."""
    return most_splits(config, device, tile_count(problem, config) // problem.batch)


def strips_of(problem: AttentionProblem, dim: int, config: dict[str, Any]) -> tuple[int, int]:
    """Their width and their number. Each plane of an FP8 strip must be wide enough for a product."""
    width = max(min(config["block_d"], next_power_of_two(dim)), 2 * SMALLEST_BLOCK if problem.fp8 else 0)
    return width, ceil_div(dim, width)


def reuses_keys(problem: AttentionProblem, config: dict[str, Any]) -> bool:
    """Whether latent values come from the strips of K, which must then all be there at once."""
    return problem.latent and (config["hold_q"] or strips_of(problem, problem.head_dim, config)[1] == 1)


def value_strips(problem: AttentionProblem, config: dict[str, Any]) -> tuple[int, int]:
    width, _ = strips_of(problem, problem.head_dim if reuses_keys(problem, config) else problem.v_head_dim, config)
    return width, ceil_div(problem.v_head_dim, width)


def accumulators(problem: AttentionProblem, config: dict[str, Any], target: Target) -> int:
    """For each thread."""
    width, count = value_strips(problem, config)
    return int(config["block_m"] * (config["block_n"] + width * count) // (config["num_warps"] * target.warp_size))


def shared_bytes(problem: AttentionProblem, config: dict[str, Any], target: Target) -> int:
    """An upper bound on what Triton allocates, so that a config is never served to a device that cannot launch it."""
    block_m, block_n, stages = config["block_m"], config["block_n"], stages_in_shared(config, target)
    k_width, k_strips = strips_of(problem, problem.head_dim, config)
    v_width, v_strips = value_strips(problem, config)
    q, k, v = 2 * block_m * k_width, 2 * block_n * k_width, 2 * block_n * v_width
    if problem.fp8:
        # Operands are widened in registers, but those that the matrix units read from shared memory go back there.
        in_registers = not _reads_shared(config, target) or (config["swap"] and "wgmma" in target.features)
        if in_registers and target.backend != "hip":
            k, v, stages = k // 2, v // 2, max(1, config["num_stages"] - 1)
        else:
            k, v, stages = k // 2, v // 2, stages + 2
    held_v = 0 if reuses_keys(problem, config) and target.backend != "hip" else v
    one_warpgroup = "wgmma" in target.features and config["num_warps"] == 4
    tall = block_m >= (64 if one_warpgroup else max(16 * config["num_warps"], block_n, v_width))
    own_rows = tall and target.backend != "hip" and not config["swap"]
    # Warps that share rows exchange the probabilities, and each row's largest score.
    weights = 0 if own_rows else block_m * (2 * block_n + 4 * config["num_warps"])
    if config["num_stages"] == 1 and target.backend == "hip":  # each strip passes through on its way to registers
        loop = max(q + k, v + weights)
    elif config["hold_q"]:
        loop = k_strips * (q + stages * k) + stages * v_strips * held_v + weights
    elif k_strips == 1:
        loop = stages * (q + k + held_v) + weights
    else:
        loop = max(stages * (q + k), v_strips * v + weights)
    if problem.fp8:  # Q's planes on their way to the matrix units
        loop += 2 * q * (k_strips if config["hold_q"] else 1)
    epilogue = block_m * v_width * (4 if config["programs_per_sm"] else 2)
    barriers = _BARRIER_BYTES * (2 if tensor_memory_columns(problem, config, target) else 1)  # each product has its own
    return int(max(loop, epilogue) + barriers)


def tensor_memory_columns(problem: AttentionProblem, config: dict[str, Any], target: Target) -> int:
    """On Blackwell. Triton gives each strip's and each plane's product with K a result of its own there."""
    if "tcgen05" not in target.features or not _reads_shared(config, target):
        return 0
    block_m, block_n, planes = config["block_m"], config["block_n"], 2 if problem.fp8 else 1
    products = planes * (strips_of(problem, problem.head_dim, config)[1] if config["hold_q"] else 1)
    v_width, v_strips = value_strips(problem, config)
    # Each one's rows and columns.
    scores, output, weights = (block_m, block_n), (block_m, v_width // planes), [(block_m, block_n // 2)]
    if config["swap"]:
        scores, output, weights = scores[::-1], output[::-1], []
    tiles = [tile for tile in [scores] * products + [output] * (v_strips * planes) + weights if tile[0] >= 64]
    # Two tiles of 64 rows share their columns, but one may be left over.
    alone = max((columns // 2 for rows, columns in tiles if rows == 64), default=0)
    return int(sum(rows * columns for rows, columns in tiles) // 128 + alone)


def stages_in_shared(config: dict[str, Any], target: Target) -> float:
    stages: int = config["num_stages"]
    if target.backend == "hip":
        return stages_held(target, stages)
    # Matrix units that read shared memory themselves keep a stage busy. Otherwise that one is in registers.
    return stages if _reads_shared(config, target) else max(1, stages - 1)


def _reads_shared(config: dict[str, Any], target: Target) -> bool:
    has_units = target.features & {"wgmma", "tcgen05"} and config["num_warps"] >= 4
    return bool(has_units and (config["swap"] or config["block_m"] >= 64))
