"""What a config of the portable attention costs on Hopper. `benchmarks/attention_estimate.py` fits the rates.

The SMs and device memory work at the same time, as do the programs that share an SM, so the slowest sets the pace. Each
such maximum is a p-norm, as two limits that are nearly reached hinder each other.
"""

from typing import Any, NamedTuple

from warptune.kernels.attention.cost import key_bytes, keys_seen
from warptune.kernels.attention.portable import tiling
from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.common.cost_model import memory_bandwidth
from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.core.targets import Target, target_of
from warptune.records import Device

_REGISTERS, _MOST_REGISTERS = 65536, 255
_RAGGED_SHARE = 0.5  # of the longest sequence that the mean one is taken to have


class Rates(NamedTuple):
    """In nanoseconds. A step is one block of keys, and sizes count in thousands."""

    launch: float = 5120
    program: float = 1510  # until its first block arrives, and after its last
    program_element: float = 41.3  # of its Q and its output
    turnover: float = 469  # more, where a tall tile follows another beside a program that is still running
    wgmma: float = 0.247  # for each multiply-add
    mma: float = 1.16
    score: float = 38.7
    loaded_byte: float = 1.19
    pointer_byte: float = 9.16  # more, without TMA
    widened_byte: float = 4.28  # more, in FP8
    step: float = 162  # its barriers and reductions, which only other programs hide
    alone: float = 1.04  # times a step's work, where the program has four warps
    latency: float = 231  # of a load, which the stages in flight hide
    memory: float = 0.958  # times the bytes over the bandwidth
    tail: float = 0.131  # of a last wave's idle share slows the reading too
    merge_kernel: float = 2720
    merge_last: float = 1600
    merge_round: float = 404  # of the last program's loads
    partial_byte: float = 0.929
    stream_k: float = 2660


RATES = Rates()


def estimate(problem: AttentionProblem, config: dict[str, Any], device: Device) -> dict[str, float] | None:
    if "wgmma" not in target_of(device).features:
        return None
    return parts(problem, config, device, tiling.split_count(problem, config, device))


def parts(
    problem: AttentionProblem, config: dict[str, Any], device: Device, splits: float, rates: Rates = RATES
) -> dict[str, float]:
    """In seconds."""
    target, tiles, sms = target_of(device), tiling.tile_count(problem, config), device.sm_count
    share = _RAGGED_SHARE if problem.ragged and problem.batch > 1 else 1.0
    longest, mean = _steps(problem, config)
    segments, mean = 1.0, mean * share
    if stream_k := config["merge"] == "stream_k":
        lanes = tiling.lane_count(problem, config, device)
        programs, splits = lanes * tiles // problem.batch, 1 + lanes / problem.batch
        segments, longest = 1 + problem.batch / lanes, max(2.0, mean * problem.batch / lanes)
        mean = longest
    else:
        programs, longest, mean = int(tiles * splits), -(-longest // splits), max(1.0, mean / splits)
    work, latency = _step(problem, config, target, rates)
    ends = rates.program_element * config["block_m"] * (problem.head_dim + problem.v_head_dim) / 1000

    def wave(together: int, steps: float) -> float:
        alone = segments * (rates.program + ends) + steps * latency
        return _slower(alone, together * (segments * ends + steps * work))

    resident = _resident(problem, config, target)
    waves, rest = divmod(programs, resident * sms)
    on_sms = waves * wave(resident, mean) + (wave(ceil_div(rest, sms), mean) if rest else 0)
    if resident > 1 and config["block_m"] >= 64:
        on_sms += rates.turnover * max(0, programs / sms - resident)
    if longest > 1.2 * mean:  # uneven programs do not end together
        on_sms = _slower(on_sms, wave(1, longest)) if programs > sms else wave(1, longest)
    rows = problem.batch * problem.heads * problem.q_len
    cached = problem.batch * problem.kv_heads * keys_seen(problem, problem.q_len, problem.kv_len) * key_bytes(problem)
    moved = share * cached + 2 * rows * (problem.head_dim + problem.v_head_dim)
    reading = rates.memory * 1e9 * moved / memory_bandwidth(device)
    if waves and rest:
        reading *= 1 + rates.tail * (1 - rest / (resident * sms)) / waves
    merging = rates.stream_k if stream_k else 0.0
    if splits > 1:
        merging += rates.partial_byte * 4 * rows * problem.v_head_dim * splits / 1000
        merging += rates.merge_kernel if config["merge"] == "kernel" else _last_merge(problem, config, splits, rates)
    return {"launch": rates.launch / 1e9, "keys": _slower(on_sms, reading) / 1e9, "merge": merging / 1e9}


def _steps(problem: AttentionProblem, config: dict[str, Any]) -> tuple[float, float]:
    """Of the longest tile, and of the mean one."""
    queries = min(problem.q_len, ceil_div(config["block_m"], problem.group))
    keys = keys_seen(problem, queries, problem.kv_len)
    unseen = max(0, min(problem.q_len - queries, keys - (problem.kv_len - problem.q_len))) if problem.causal else 0
    longest = ceil_div(keys, config["block_n"])
    return longest, max(1.0, longest - unseen * unseen / max(1, problem.q_len - queries) / 2 / config["block_n"])


def _step(problem: AttentionProblem, config: dict[str, Any], target: Target, rates: Rates) -> tuple[float, float]:
    """The time for which a step keeps the SM busy, and the time that it takes with the SM to itself."""
    width, strips = tiling.strips_of(problem, problem.head_dim, config)
    v_width, v_strips = tiling.value_strips(problem, config)
    scores, loaded = config["block_m"] * config["block_n"] / 1000, config["block_n"] * key_bytes(problem) / 1000
    product = rates.wgmma if config["block_m"] >= 64 and config["num_warps"] >= 4 else rates.mma
    byte = rates.loaded_byte + rates.pointer_byte * (config["loads"] != "tma") + rates.widened_byte * problem.fp8
    work = scores * (product * (width * strips + v_width * v_strips) + rates.score) + loaded * byte
    own = rates.step + work * max(1.0, rates.alone * (4 / config["num_warps"]) ** 0.5)
    return work, _slower(own, rates.latency / max(1, config["num_stages"] - 1))


def _resident(problem: AttentionProblem, config: dict[str, Any], target: Target) -> int:
    """Programs on an SM."""
    registers = min(_MOST_REGISTERS, max(128, 64 + tiling.accumulators(problem, config, target)))
    if config["merge"] == "stream_k":
        registers = _MOST_REGISTERS
    by_registers = _REGISTERS // (registers * config["num_warps"] * target.warp_size)
    return max(1, int(min(by_registers, (target.shared_bytes + 4096) // tiling.shared_bytes(problem, config, target))))


def _last_merge(problem: AttentionProblem, config: dict[str, Any], splits: float, rates: Rates) -> float:
    loads = min(config["block_m"], problem.q_len * problem.group) * problem.v_head_dim * max(2, splits)
    return float(rates.merge_last + rates.merge_round * loads / (tiling.MERGED_BY_A_THREAD * 32 * config["num_warps"]))


def _slower(one: float, other: float) -> float:
    return float((one**3 + other**3) ** (1 / 3))
