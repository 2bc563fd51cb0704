"""Which configs exist, which are legal, which are worth a trial, and which come first."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from warptune.kernels.attention.cost import key_bytes, keys_seen
from warptune.kernels.attention.portable.estimate import estimate
from warptune.kernels.attention.portable.tiling import (
    accumulators,
    block_count,
    lane_count,
    most_splits,
    shared_bytes,
    split_count,
    tensor_memory_columns,
    tile_count,
)
from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.common.sizes import LARGEST_SIZE, SMALLEST_BLOCK, ceil_div, covering_block
from warptune.kernels.core.kernel import Choices
from warptune.kernels.core.targets import TENSOR_MEMORY_COLUMNS, Target, target_of
from warptune.records import Config, Device

PROGRAMS_PER_SM = [0, 1, 2, 3, 4, 6, 8, 12, 16, 32]
_MOST_ACCUMULATORS = 384  # for each thread; so many spill already
_USEFUL_ACCUMULATORS = 200
_MOST_STRIPS = 9
_MOST_LOADED = 256  # values of a block of keys for each thread; more take long to build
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
        "merge": ["kernel", "last", "stream_k"],
    }


def rejects(problem: AttentionProblem, config: dict[str, Any], device: Device) -> str | None:
    target = target_of(device)
    # Packed tiles follow the tokens, which only the launcher knows.
    if max(problem.q_len * problem.group, 0 if problem.packed else tile_count(problem, config)) > LARGEST_SIZE:
        return "it counts a sequence's rows, and its programs, in 32 bits"
    if config["loads"] == "tma" and (reason := _against_tma(problem, config)):
        return reason
    if config["merge"] == "stream_k" and (reason := _against_stream_k(problem, config)):
        return reason
    if accumulators(problem, config, target) > _MOST_ACCUMULATORS:
        return f"the scores and the output do not fit in the registers of {config['num_warps']} warps"
    if (needed := shared_bytes(problem, config, target)) > target.shared_bytes:
        return f"it needs up to {needed:,} bytes of shared memory, and {target.name} has {target.shared_bytes:,}"
    if (needed := tensor_memory_columns(problem, config, target)) > TENSOR_MEMORY_COLUMNS:
        return f"it needs up to {needed:,} columns of tensor memory, and {target.name} has {TENSOR_MEMORY_COLUMNS}"
    return None


def _against_tma(problem: AttentionProblem, config: dict[str, Any]) -> str | None:
    if problem.page_size % config["block_n"]:
        return f"TMA reads a block from one page, and block_n does not divide {problem.page_size}"
    if problem.left_padding or (problem.packed and not problem.page_size):
        return "TMA reads whole blocks, and what lies before a sequence's first key may be NaN"
    return None


def _against_stream_k(problem: AttentionProblem, config: dict[str, Any]) -> str | None:
    if problem.packed:
        return "stream-K needs the same tiles in every sequence, which packed ones lack"
    if not config["programs_per_sm"]:
        return "stream-K needs at least one program for each SM"
    if problem.batch * (ceil_div(problem.kv_len, config["block_n"]) + 8) > LARGEST_SIZE // 2:
        return "stream-K counts all sequences' blocks in 32 bits"
    return None


def skips(problem: AttentionProblem, config: dict[str, Any], device: Device) -> bool:
    target, splits = target_of(device), split_count(problem, config, device)
    blocks_and_sizes = ("block_m", _tallest(problem, target)), ("block_n", max(problem.kv_len, 128))
    if any(config[name] > covering_block(size) for name, size in (*blocks_and_sizes, ("block_d", problem.head_dim))):
        return True
    if _repeats_another(problem, config, device, splits) or problem.head_dim > _MOST_STRIPS * config["block_d"]:
        return True
    steps = block_count(problem, config)
    if target.backend == "cpu":
        return tile_count(problem, config) * steps > _MOST_INTERPRETED_STEPS
    loaded = config["block_n"] * problem.head_dim // (config["num_warps"] * target.warp_size)
    return bool(
        accumulators(problem, config, target) > _USEFUL_ACCUMULATORS
        or loaded > _MOST_LOADED
        # Narrow strips pay only where they fit a head better, or fit into shared memory at all.
        or (target.backend == "cuda" and config["block_d"] < 64 and problem.head_dim % (2 * config["block_d"]) == 0)
        or (target.backend == "cuda" and config["num_stages"] == 1 and problem.head_dim <= 256 and steps > 1)
    )


def _repeats_another(problem: AttentionProblem, config: dict[str, Any], device: Device, splits: int) -> bool:
    """Whether a config that comes earlier in the space launches the very same, or as good as."""
    if config["merge"] == "stream_k":
        return problem.batch == 1 or lane_count(problem, config, device) == 1
    if config["programs_per_sm"] > 1:
        fewer = PROGRAMS_PER_SM[PROGRAMS_PER_SM.index(config["programs_per_sm"]) - 1]
        if split_count(problem, config | {"programs_per_sm": fewer}, device) == splits:
            return True
    return bool(config["programs_per_sm"] == 0 and config["merge"] != "kernel")


class _Start(NamedTuple):
    block_m: int
    block_n: int
    num_warps: int
    num_stages: int
    swap: bool = False
    hold_q: bool = True
    loads: str = "pointer"
    programs_per_sm: int = 1
    merge: str = "kernel"


_MOST_DECODE_ROWS = 32
_STAGE_BYTES = 32 * 1024
_PADDED_KEYS = 128  # of a block. With so much in flight, one program fills an SM
_MOST_IDLE = 0.3  # of the SMs, while the others still read at the full rate
_MOST_MERGED_BY_LAST = 2048  # elements of a tile's output
_FEWEST_STREAMED = 8  # sequences
_LEAST_STREAMED_BYTES = 160e6
_ESTIMATED_PROGRAMS = [1, 2, 3, 4, 6, 8]
# Each keeps 64 to 200 KiB in flight on an SM, in another way: from one long program to many short ones.
_DECODE = [
    _Start(32, 64, 4, 3, hold_q=False, programs_per_sm=2),
    _Start(32, 128, 4, 3, hold_q=False, loads="tma"),
    _Start(32, 64, 4, 3, loads="tma", merge="last"),
    _Start(32, 64, 4, 3, hold_q=False, loads="tma", programs_per_sm=2, merge="last", swap=True),
    _Start(32, 32, 2, 3, hold_q=False, programs_per_sm=4),
    _Start(32, 64, 4, 4, hold_q=False, loads="tma", merge="last"),
    _Start(32, 64, 4, 2, hold_q=False, loads="tma", programs_per_sm=2),
    _Start(32, 128, 8, 3, hold_q=False, merge="last"),
    _Start(32, 64, 4, 2, hold_q=False, programs_per_sm=16),
    _Start(32, 32, 4, 4, loads="tma", programs_per_sm=2),
    _Start(32, 16, 1, 3, loads="tma", programs_per_sm=4),
    _Start(32, 128, 4, 2, hold_q=False, programs_per_sm=2, swap=True),
]
_WIDE_DECODE = _Start(32, 64, 8, 3)  # one program on each SM, so the fewest large tiles are merged
_PREFILL = [
    _Start(128, 64, 8, 3, loads="tma"),
    _Start(128, 128, 8, 3, loads="tma"),
    _Start(64, 64, 4, 3, loads="tma", programs_per_sm=2),
    _Start(128, 32, 4, 3, programs_per_sm=2),
]
_AMD_DECODE = [
    _Start(32, 64, 4, 1, hold_q=False, programs_per_sm=4, swap=True),
    _Start(32, 64, 4, 2, programs_per_sm=2),
    _Start(32, 32, 2, 1, programs_per_sm=8, merge="last"),
]
_CDNA_PREFILL = [_Start(128, 64, 4, 1), _Start(128, 32, 4, 2), _Start(64, 64, 4, 1, swap=True)]
# RDNA 3 holds each operand twice in a wave, so there is seldom room for Q.
_RDNA_PREFILL = [
    _Start(128, 32, 8, 1, hold_q=False),
    _Start(64, 32, 4, 1, hold_q=False, swap=True),
    _Start(64, 64, 4, 2, hold_q=False),
]


def starts(problem: AttentionProblem, device: Device) -> Iterator[Config]:
    found: list[Config] = []
    for start in _usual(problem, device):
        smaller = _ever_smaller(_suited(problem, start, device))
        if config := next((each for each in smaller if rejects(problem, each, device) is None), None):
            config = _plainest(problem, config if found else _best_split(problem, config, device), device)
            if config not in found:
                found.append(config)
                yield config
    if not found:  # Even where nothing is legal there is a default, so that the reason can be given.
        yield _suited(problem, _PREFILL[0], device)


def _usual(problem: AttentionProblem, device: Device) -> list[_Start]:
    target = target_of(device)
    if target.backend == "hip":
        return _AMD_DECODE if _is_decode(problem) else _CDNA_PREFILL if "mfma" in target.features else _RDNA_PREFILL
    # Two programs then share an SM, and one's products run during the other's softmax.
    paired = _Start(64, 128 if problem.head_dim <= 64 else 64, 4, 3, loads="tma")
    if _is_decode(problem):
        first = paired if _fills_warpgroup(problem, target) else _decode_default(problem, device)
        return [first, _WIDE_DECODE, *_DECODE] if _is_wide(problem) and _is_large(problem) else [first, *_DECODE]
    return [paired, *_PREFILL] if "wgmma" in target.features else _PREFILL


def _is_decode(problem: AttentionProblem) -> bool:
    return problem.q_len * problem.group <= _MOST_DECODE_ROWS


def _is_wide(problem: AttentionProblem) -> bool:
    return problem.v_head_dim > 256 and not problem.fp8


def _fills_warpgroup(problem: AttentionProblem, target: Target) -> bool:
    """With a wide head, `wgmma` on 64 rows beats the warps' own products on 32."""
    return "wgmma" in target.features and problem.q_len * problem.group > 16 and 128 < problem.v_head_dim <= 256


def _tallest(problem: AttentionProblem, target: Target) -> int:
    return max(covering_block(problem.q_len * problem.group), 64 * _fills_warpgroup(problem, target))


def _decode_default(problem: AttentionProblem, device: Device) -> _Start:
    """Its stages are small enough for two or three programs to share an SM."""
    block_n = min((32, 64, 128), key=lambda keys: abs(math.log(keys * key_bytes(problem) / _STAGE_BYTES)))
    tma = "tma" in target_of(device).features and not _against_tma(problem, {"block_n": min(block_n, 64)})
    if _pads_head(problem, device):
        block_n = _PADDED_KEYS
    if tma and problem.page_size % block_n:
        block_n = 64
    start = _Start(32, block_n, 4, 3, hold_q=tma, loads="tma" if tma else "pointer", programs_per_sm=2)
    if not _streams(problem, device):
        if _is_wide(problem) and _is_large(problem):  # measured faster than TMA there
            start = start._replace(loads="pointer")
        # One program merges a small tile sooner than a second kernel starts, but not a large one.
        is_small = problem.q_len * problem.group * problem.v_head_dim <= _MOST_MERGED_BY_LAST
        block_n = min(block_n, 64) if problem.fp8 else block_n
        return start._replace(block_n=block_n, merge="last" if is_small else "kernel")
    if _is_wide(problem):
        start = _WIDE_DECODE
    elif problem.fp8 and not tma and block_n > 32:  # the addresses of more keys would spill
        start = start._replace(block_n=block_n // 2, num_warps=2, programs_per_sm=4)
    return start._replace(merge="stream_k")


def _pads_head(problem: AttentionProblem, device: Device) -> bool:
    """One padded copy of a head arrives sooner than its strips. It can be a third slower where programs share an SM."""
    if problem.fp8 or problem.latent or problem.ragged or _against_tma(problem, {"block_n": _PADDED_KEYS}):
        return False
    idle = device.sm_count % (problem.batch * problem.kv_heads)  # all of them, where there are more tiles
    is_alone = problem.q_len * problem.group <= SMALLEST_BLOCK and idle <= _MOST_IDLE * device.sm_count
    return is_alone and 64 < problem.head_dim < 128 and "wgmma" in target_of(device).features


def _streams(problem: AttentionProblem, device: Device) -> bool:
    """Stream-K takes some microseconds more, and repays them where long sequences would leave SMs idle."""
    programs = (units := problem.batch * problem.kv_heads) * max(1, device.sm_count // units)
    leaves_idle = problem.ragged or (problem.latent and -programs % device.sm_count > programs // 10)
    return _is_large(problem) and leaves_idle and not problem.packed


def _is_large(problem: AttentionProblem) -> bool:
    cached = problem.batch * problem.kv_heads * keys_seen(problem, problem.q_len, problem.kv_len) * key_bytes(problem)
    return problem.batch >= _FEWEST_STREAMED and cached >= _LEAST_STREAMED_BYTES


def _best_split(problem: AttentionProblem, config: dict[str, Any], device: Device) -> dict[str, Any]:
    """By the estimate, if there is one. They all share a build."""
    if config["merge"] == "stream_k" or "wgmma" not in target_of(device).features:
        return config
    counts = [1] if _pads_head(problem, device) else _ESTIMATED_PROGRAMS
    candidates = (config | {"programs_per_sm": count} for count in reversed(counts))
    by_splits = {split_count(problem, each, device): each for each in candidates}
    return min(by_splits.values(), key=lambda each: sum((estimate(problem, each, device) or {}).values()))


def _suited(problem: AttentionProblem, start: _Start, device: Device) -> dict[str, Any]:
    """To the problem's sizes, and to what the target has. Not to `kv_len`, so that a growing cache keeps its build."""
    target, dim = target_of(device), problem.head_dim
    widths = [width for width in (256, 128, 64, 32) if dim / _MOST_STRIPS <= width <= covering_block(dim)]
    least_padded = min(widths, key=lambda width: -dim % width)
    config: dict[str, Any] = {"implementation": "portable", "block_d": least_padded, **start._asdict()}
    config["block_m"] = min(config["block_m"], _tallest(problem, target))
    rows_of_wide = 16 if "mfma" in target.features else 32
    outputs_of_a_thread = 64 if target.backend == "hip" else 128  # more spill
    # Too wide for a warp's own rows, so the warps share a few. `_WIDE_DECODE` is made for that.
    if problem.v_head_dim > 256 and start._replace(merge="kernel") != _WIDE_DECODE:
        config |= {
            "block_m": min(config["block_m"], rows_of_wide),
            "block_n": min(config["block_n"], 32),
            "num_warps": 4 if config["block_m"] == 16 and target.backend != "hip" else 8,
        }
    while config["block_m"] * problem.v_head_dim > outputs_of_a_thread * config["num_warps"] * target.warp_size:
        config["block_m"] //= 2
    if target.backend == "hip":
        if dim > 128 or not config["hold_q"]:
            config |= {"hold_q": False, "block_d": min(config["block_d"], 128 if config["block_m"] == 16 else 64)}
    # Otherwise only the loop over the strips would be pipelined, or each step would narrow Q again.
    elif ceil_div(dim, config["block_d"]) > 1 or problem.fp8:
        config["hold_q"] = True
    pads = dim > 512 or (problem.fp8 and 64 < dim < 128) or _pads_head(problem, device)
    if "tma" not in target.features or _against_tma(problem, config):
        config["loads"] = "pointer"
    elif config["loads"] == "tma" and config["block_m"] == 16 and pads:
        config["block_d"] = 128  # fewer copies, and their padding is not read
    return config


def _ever_smaller(config: dict[str, Any]) -> Iterator[dict[str, Any]]:
    yield config
    for name, least in ("block_n", 32), ("num_stages", 2), ("block_m", 32), ("block_n", SMALLEST_BLOCK):
        while config[name] > least:
            yield (config := config | {name: config[name] - 1 if name == "num_stages" else config[name] // 2})
    yield config | {"hold_q": False, "block_d": min(config["block_d"], 64)}


def _plainest(problem: AttentionProblem, config: dict[str, Any], device: Device) -> dict[str, Any]:
    """The first config of the space that splits long keys in the same way. Decode's build can always split."""
    if config["merge"] == "stream_k":
        return config
    splits = most_splits(config, device, tiles := tile_count(problem, config))
    can_split = _is_decode(problem) or tiles < _ESTIMATED_PROGRAMS[-1] * device.sm_count // 2
    alike = (config | {"programs_per_sm": count} for count in PROGRAMS_PER_SM[can_split:])
    first = next(other for other in alike if most_splits(other, device, tiles) == splits)
    return first if first["programs_per_sm"] else first | {"merge": "kernel"}
