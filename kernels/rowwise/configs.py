"""Which configs exist, which are legal, which are worth a trial, and which come first."""

from collections.abc import Iterator
from itertools import product
from typing import Any

from warptune.kernels.common.sizes import ceil_div, next_power_of_two
from warptune.kernels.core.kernel import Choices
from warptune.kernels.core.targets import target_of
from warptune.kernels.rowwise.problem import RowProblem
from warptune.kernels.scaled.formats.elements import E2M1
from warptune.records import Config, Device

_MOST_THREADS = 1024
_MOST_CHUNKS = 8
_MOST_ROWS = 64
_NARROWEST, _WIDEST = 128, 16384  # 128 is a block of fp8_block, and a tile of MX scales
_MOST_VALUES = 128  # for each thread; more spill
_SM_VALUES = 32768  # what fits in an SM's registers, with the weights and the temporaries
_VECTOR = 8  # values in a thread's load
_FOUR_WARPS_VALUES = 6144  # the longest row that they take at about 32 for each thread
_FEW_VALUES = 8192  # for each SM


def space(device: Device) -> Choices:
    return {
        "implementation": ["portable"],
        "block_m": [1, 2, 4, 8, 16, 32, _MOST_ROWS],
        "block_k": [_NARROWEST, 256, 512, 1024, 2048, 4096, 8192, _WIDEST],
        "chunks": list(range(1, _MOST_CHUNKS + 1)),
        "num_warps": [1, 2, 4, 8, 16, 32],
    }


def rejects(problem: RowProblem, config: dict[str, Any], device: Device) -> str | None:
    threads = config["num_warps"] * target_of(device).warp_size
    if threads > _MOST_THREADS:
        return f"{threads} threads are more than a program can have"
    if config["block_m"] * config["block_k"] * config["chunks"] > min(_SM_VALUES, _MOST_VALUES * threads):
        return f"the span does not fit in the registers of {config['num_warps']} warps"
    return None


def skips(problem: RowProblem, config: dict[str, Any], device: Device) -> bool:
    span, threads = config["chunks"] * config["block_k"], config["num_warps"] * target_of(device).warp_size
    return (
        config["block_m"] * config["block_k"] < _VECTOR // 2 * threads  # narrow loads
        or config["block_m"] > next_power_of_two(problem.m)
        or span - config["block_k"] >= problem.k  # a chunk lies past the row's end
        or config["block_k"] > max(_NARROWEST, next_power_of_two(problem.k))
        or (problem.needs_whole_rows and span < problem.k <= _SM_VALUES // 2)  # a second read that is needless
        or (not problem.needs_whole_rows and config["chunks"] > 2)
    )


def starts(problem: RowProblem, device: Device) -> Iterator[Config]:
    """A few rows are spread over many threads, as their time is one program's. So a length has two defaults."""
    is_small = problem.m * problem.k <= _FEW_VALUES * device.sm_count
    shares = (8, 16, 32) if is_small else (_usual_share(problem), 32, 16, 64)
    shape = _whole_rows if problem.needs_whole_rows else _part_of_rows
    seen: list[Config] = []
    for warps, share in product((4, 8, 2), shares):
        config = shape(problem, target_of(device).warp_size, share, warps)
        if config not in seen and not rejects(problem, config, device):
            seen.append(config)
            yield config


def _usual_share(problem: RowProblem) -> int:
    """Values for each thread. SwiGLU loads two for each.

    With 4 bits, or a norm and no residual, there are the fewest bytes to pay for addresses and reductions.
    """
    if problem.needs_whole_rows:
        if problem.fused == "none" and problem.dtype != "float32" and problem.k > _SM_VALUES // 2:
            return 80  # They stay in 16 bits, so two programs then fit in an SM.
        if problem.k <= _NARROWEST:
            return 16
        is_lone_norm = problem.fused == "rms_norm" and not problem.residual
        return 64 if is_lone_norm and problem.k > _FOUR_WARPS_VALUES else 32
    is_4_bit = problem.operand is not None and problem.operand.element is E2M1
    if problem.fused == "swiglu":
        return 32 if is_4_bit else 16
    is_vectorised = problem.dtype != "float32" and problem.k % _VECTOR == 0  # Otherwise 64 take too many registers.
    return 64 if is_4_bit and is_vectorised else 32


def _part_of_rows(problem: RowProblem, warp_size: int, share: int, warps: int) -> Config:
    """The widest tile that wastes little of a row."""
    width = next((each for each in (512, 256) if -problem.k % each * 16 <= problem.k), _NARROWEST)
    return _config(min(_MOST_ROWS, max(1, share * warps * warp_size // width)), width, 1, warps)


def _whole_rows(problem: RowProblem, warp_size: int, share: int, warps: int) -> Config:
    """`warps` are for short rows. A longer one gets a program of its own, with about `share` values for each thread."""
    length, most_warps = max(_NARROWEST, next_power_of_two(problem.k)), _MOST_THREADS // warp_size
    if length > _SM_VALUES:
        return _config(1, 8192, 2, most_warps)

    def warps_for(values: int) -> int:
        return next_power_of_two(ceil_div(problem.k * 2, 3 * values * warp_size))

    if length >= share * warps * warp_size:
        # More than eight only make the reduction longer, unless the registers are needed.
        warps = min(most_warps, max(warps_for(max(share, 32)), min(8, warps_for(share))))
    rows = min(_MOST_ROWS, max(1, share * warps * warp_size // length))
    # A block's scale is worked out by each thread that has a part of it, so those parts are long unless that pads.
    runs = (2 * _VECTOR, _VECTOR) if problem.operand and problem.operand.block_k else (_VECTOR,)
    widths = (min(length, max(_NARROWEST, length // _MOST_CHUNKS, run * warps * warp_size // rows)) for run in runs)
    width = min(widths, key=lambda each: -problem.k % each)
    return _config(rows, width, ceil_div(problem.k, width), warps)


def _config(block_m: int, block_k: int, chunks: int, warps: int) -> Config:
    return {"implementation": "portable", "block_m": block_m, "block_k": block_k, "chunks": chunks, "num_warps": warps}
