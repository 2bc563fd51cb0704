"""Stream-K: the tiles that would not fill a last wave are cut along K, and their steps shared evenly among programs.

A program takes its share of those first, and its whole tiles after, so that loads go on while parts are summed. Where
the programs are a multiple of the tiles, this is split-K. The last part to arrive adds them all in a fixed order, so
the result is the same in every run, and no program ever waits for another.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from warptune.kernels.common.split_k import zeroed_counters


class Schedule(NamedTuple):
    """One program's. Its share goes from `begin` to `end` among the steps of the `streamed` tiles."""

    steps: Any  # of a tile
    streamed: Any
    sharers: Any
    begin: Any
    end: Any
    first_tile: Any
    shared_segments: Any
    segments: Any


class Segment(NamedTuple):
    """Some steps of a tile, which so many programs share from `first_sharer` on."""

    tile: Any
    first_step: Any
    steps: Any
    first_sharer: Any
    sharers: Any


def workspace(
    programs: int, splits: int, elements: int, writers: int, device: torch.device
) -> tuple[torch.Tensor, ...]:
    """Partial sums and arrival counters. A part's slot is its program plus its tile, which no other part has."""
    sums = torch.empty(2 * programs * elements if splits > 1 else 1, dtype=torch.float32, device=device)
    return sums, zeroed_counters(programs * writers if splits > 1 else 1, device)


def fits_in_32_bits(programs: int, steps: int) -> bool:
    return programs * programs * steps < 2**31


@triton.jit
def schedule_of(tiles, steps, splits):
    """`splits` is the most programs for each streamed tile. With 1 all tiles are whole."""
    program, programs = tl.program_id(0), tl.num_programs(0)
    streamed = tl.where(splits > 1, tiles % programs, 0)
    sharers = tl.maximum(tl.minimum(programs, streamed * tl.minimum(splits, steps)), 1)
    begin = tl.minimum(program, sharers) * (streamed * steps) // sharers
    end = tl.minimum(program + 1, sharers) * (streamed * steps) // sharers
    shared = tl.cdiv(end, steps) - begin // steps
    whole = tl.cdiv(tiles - streamed - program, programs)
    return Schedule(steps, streamed, sharers, begin, end, begin // steps, shared, shared + whole)


@triton.jit
def _sharer_of(schedule, step):
    return ((step + 1) * schedule.sharers - 1) // tl.maximum(schedule.streamed * schedule.steps, 1)


@triton.jit
def segment_at(schedule, index):
    is_shared, tile = index < schedule.shared_segments, schedule.first_tile + index
    start = tile * schedule.steps
    begin, end = tl.maximum(schedule.begin, start), tl.minimum(schedule.end, start + schedule.steps)
    first, last = _sharer_of(schedule, start), _sharer_of(schedule, start + schedule.steps - 1)
    whole = schedule.streamed + (index - schedule.shared_segments) * tl.num_programs(0) + tl.program_id(0)
    return Segment(
        tl.where(is_shared, tile, whole),
        tl.where(is_shared, begin - start, 0),
        tl.where(is_shared, end - begin, schedule.steps),
        first,
        tl.where(is_shared, last - first + 1, 1),
    )


@triton.jit
def reduced(
    acc, width, tile, first_sharer, sharers, partials, arrivals,
    WRITER: tl.constexpr, WRITERS: tl.constexpr, AT_ONCE: tl.constexpr, AXES: tl.constexpr,
):  # fmt: skip
    """Whether this program is to write the tile, and if so the sum of its parts. Only `width` columns count.

    The loads of `AT_ONCE` parts are in flight together.
    """
    is_last = sharers == 1
    if sharers > 1:
        STRIDE: tl.constexpr = WRITERS * acc.numel
        rows, columns = AXES(acc)
        # In strips of eight columns, as the matrix units hold them, so that a warp's accesses are contiguous.
        offsets = columns // 8 * (8 * acc.shape[0]) + rows * 8 + columns % 8
        sums, used = partials + (tile * STRIDE + WRITER * acc.numel), columns // 2 * 2 < width
        tl.store(sums + tl.program_id(0) * STRIDE + offsets, acc, used)
        tl.debug_barrier()  # one thread signals for all
        is_last = tl.atomic_add(arrivals + tile * WRITERS + WRITER, 1, sem="acq_rel") == sharers - 1
        if is_last:
            acc = tl.where(sharers > 1, 0.0, acc)
            for first in range(0, sharers, AT_ONCE):
                for part in tl.static_range(AT_ONCE):
                    of_part = sums + (first_sharer + first + part) * STRIDE + offsets
                    acc += tl.load(of_part, used & (first + part < sharers), 0.0, cache_modifier=".cg")
            tl.store(arrivals + tile * WRITERS + WRITER, 0)
    return is_last, acc
