"""The tile scheduler: which output tile, and which split of K, a work item is. Dense, or grouped by expert.

`routing` is None for a dense problem. `lanes` counts from 0 to at least the number of experts: Gluon and plain Triton
make such a range differently.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from warptune.kernels.common.constants import Constants


@dataclass(frozen=True)
class Tiling(Constants):
    """Where `tile_count` and `work_at` are given `blocks` at run time, the two here are 0.

    An axis with a grain is shared evenly among its tiles, in multiples of the grain. The last tile is then as large as
    any, so its loads stay inside the matrix: TMA takes over twice as long for a row that lies outside.
    """

    block_m: int
    block_n: int
    step_k: int
    splits: int
    grain_m: int = 0
    grain_n: int = 0


@triton.jit
def grouped_tile(tile, tile_rows, tile_columns, group):
    """Walks down bands of `group` tile rows, so that the tiles in flight share operands in L2."""
    band_tiles = group * tile_columns
    top = tile // band_tiles * group
    height = tl.minimum(tile_rows - top, group)
    inside = tile % band_tiles
    return top + inside % height, inside // height


@triton.jit
def work_count(m, n, TILING: tl.constexpr):
    return tl.cdiv(m, TILING.block_m) * tl.cdiv(n, TILING.block_n) * TILING.splits


@triton.jit
def steps_of_work(k, TILING: tl.constexpr):
    """The same for every split. Steps past the end of K read zeros."""
    return tl.cdiv(k, TILING.step_k * TILING.splits)


@triton.jit
def tile_and_split(work, m, n, TILING: tl.constexpr):
    """Neighbouring programs get the same split: SMs side by side that ask for the same lines load them faster."""
    if TILING.splits == 1:
        return work, 0
    else:
        tiles = tl.cdiv(m, TILING.block_m) * tl.cdiv(n, TILING.block_n)
        return work % tiles, work // tiles


@triton.jit
def corner_of_work(work, m, n, k, group, TILING: tl.constexpr):
    """Its first row, column and depth."""
    tile, split = tile_and_split(work, m, n, TILING)
    row, column = grouped_tile(tile, tl.cdiv(m, TILING.block_m), tl.cdiv(n, TILING.block_n), group)
    return row * TILING.block_m, column * TILING.block_n, split * steps_of_work(k, TILING) * TILING.step_k


@triton.jit
def on_tile_edge(column):
    """The same column. Where the compiler has lost sight of what divides it, it would access one element at a time."""
    return column // 8 * 8


class Routing(NamedTuple):
    """`ends` holds where each expert's rows end."""

    ends: Any
    experts: Any


class Work(NamedTuple):
    """One split of one tile. Its expert's rows go from `start` to `end`, and `tile` counts through all experts."""

    expert: Any
    start: Any
    end: Any
    top: Any
    left: Any
    depth: Any
    tile: Any
    split: Any
    bottom: Any
    right: Any


@triton.jit
def _rows_of_experts(routing, lanes, m):
    ends = tl.minimum(tl.load(routing.ends + lanes, lanes < routing.experts, 0), m)
    starts = tl.maximum(tl.load(routing.ends + lanes - 1, (lanes > 0) & (lanes < routing.experts), 0), 0)
    return starts, tl.maximum(ends, starts) - starts


@triton.jit
def tile_count(routing, lanes, m, n, TILING: tl.constexpr, blocks=None):
    block_m = TILING.block_m if blocks is None else blocks[0]
    block_n = TILING.block_n if blocks is None else blocks[1]
    if routing is None:
        tile_rows = tl.cdiv(m, block_m)
    else:
        tile_rows = tl.sum(tl.cdiv(_rows_of_experts(routing, lanes, m)[1], block_m), 0)
        # Only offsets that fall and rise again give more, and split-K's workspace has no room for those.
        busy = tl.minimum(routing.experts, m)
        tile_rows = tl.minimum(tile_rows, busy + (m - busy) // block_m)
    return tile_rows * tl.cdiv(n, block_n)


@triton.jit
def _add(left, right):
    return left + right


@triton.jit
def _span(index, count, size, block, GRAIN: tl.constexpr):
    """Where one of `count` tiles starts and ends on an axis."""
    if GRAIN == 0:
        return index * block, tl.minimum((index + 1) * block, size)
    else:
        grains = tl.cdiv(size, GRAIN)
        least, smaller = grains // count, count - grains % count
        start = index * least + tl.maximum(index - smaller, 0)
        return start * GRAIN, tl.minimum((start + least + (index >= smaller).to(tl.int32)) * GRAIN, size)


@triton.jit
def work_at(work, tiles, routing, lanes, m, n, k, group, TILING: tl.constexpr, blocks=None):
    """`work` is below `tiles` times the splits."""
    block_m = TILING.block_m if blocks is None else blocks[0]
    block_n = TILING.block_n if blocks is None else blocks[1]
    tile, split = (work, 0) if TILING.splits == 1 else (work % tiles, work // tiles)
    columns = tl.cdiv(n, block_n)
    if routing is None:
        expert, start, end, own_tile = 0, 0, m, tile
    else:
        heights = tl.cdiv(_rows_of_experts(routing, lanes, m)[1], block_m)
        passed = tl.associative_scan(heights, 0, _add) <= tile // columns
        expert = tl.sum(passed.to(tl.int32), 0)
        start, count = _rows_of_experts(routing, expert, m)
        end, own_tile = start + count, tile - tl.sum(heights * passed.to(tl.int32), 0) * columns
    rows = tl.cdiv(end - start, block_m)
    row, column = grouped_tile(own_tile, rows, columns, group)
    top, bottom = _span(row, rows, end - start, block_m, TILING.grain_m)
    left, right = _span(column, columns, n, block_n, TILING.grain_n)
    depth = split * steps_of_work(k, TILING) * TILING.step_k
    return Work(expert, start, end, start + top, left, depth, tile, split, start + bottom, right)


@triton.jit
def blocks_before(expert, routing, lanes, m, BLOCK: tl.constexpr):
    """How many blocks the earlier experts' rows take, if each expert starts a new one."""
    return tl.sum(tl.cdiv(_rows_of_experts(routing, lanes, m)[1], BLOCK) * (lanes < expert).to(tl.int32), 0)
