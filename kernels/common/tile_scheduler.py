"""The tile scheduler: which output tile, and which split of K, a work item is. Dense, or grouped by expert.

`routing` is None for a dense problem. `lanes` counts the experts that are looked at together: Gluon and plain Triton
make such a range differently.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from warptune.kernels.common.constants import Constants
from warptune.kernels.common.sizes import ceil_div


@dataclass(frozen=True)
class Tiling(Constants):
    """Where `tile_count` and `work_at` are given `axes` at run time, the blocks here are 0."""

    block_m: int
    block_n: int
    step_k: int
    splits: int
    multicast: str = "none"  # or the operand, "a" or "b", that each even work item shares with the next


@triton.jit
def grouped_tile(tile, tile_rows, tile_columns, group):
    """Walks down bands of `group` tile rows, so that the tiles in flight share operands in L2."""
    band_tiles = tl.minimum(group, tile_rows) * tile_columns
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


class Axis(NamedTuple):
    """So many tiles, `step` apart. Those from `first_larger` on have a `grain` more.

    So the last tile is as large as any, and its loads stay inside the matrix: TMA takes over twice as long for a row
    that lies outside. Of experts' rows, which the host does not know, only the `step` counts, as the most for a tile.
    """

    tiles: Any
    step: Any
    first_larger: Any
    grain: Any


def shared_axis(size: int, block: int, grain: int) -> Axis:
    """Evenly, or in whole blocks if `grain` is 0. On the host, which saves divisions before a kernel's first load."""
    count = ceil_div(size, block)
    least, larger = divmod(ceil_div(size, grain), count) if grain else (block, 0)
    return Axis(count, least * (grain or 1), count - larger, grain)


@triton.jit
def _span(index, axis, size):
    """Where a tile starts and ends."""
    start = index * axis.step + tl.maximum(index - axis.first_larger, 0) * axis.grain
    return start, tl.minimum(start + axis.step + tl.where(index >= axis.first_larger, axis.grain, 0), size)


@triton.jit
def _axes(m, n, TILING: tl.constexpr, axes):
    if axes is None:
        return Axis(tl.cdiv(m, TILING.block_m), TILING.block_m, 0, 0), Axis(
            tl.cdiv(n, TILING.block_n), TILING.block_n, 0, 0
        )
    else:
        return axes


@triton.jit
def tile_count(routing, lanes, m, n, TILING: tl.constexpr, axes=None):
    down, across = _axes(m, n, TILING, axes)
    if routing is None:
        tile_rows = down.tiles
    else:
        tile_rows = blocks_before(routing.experts, routing, lanes, m, down.step)
        # Only offsets that fall and rise again give more, and split-K's workspace has no room for those.
        busy = tl.minimum(routing.experts, m)
        tile_rows = tl.minimum(tile_rows, busy + (m - busy) // down.step)
    return tile_rows * across.tiles


@triton.jit
def _add(left, right):
    return left + right


@triton.jit
def work_at(work, tiles, routing, lanes, m, n, k, group, TILING: tl.constexpr, axes=None):
    """`work` is below `tiles` times the splits."""
    down, across = _axes(m, n, TILING, axes)
    tile, split = (work, 0) if TILING.splits == 1 else (work % tiles, work // tiles)
    if routing is None:
        expert, start, end, own_tile = 0, 0, m, tile
    else:
        expert, earlier, left_over = 0, 0, tile // across.tiles
        for first in range(0, routing.experts, lanes.shape[0]):
            heights = tl.cdiv(_rows_of_experts(routing, first + lanes, m)[1], down.step)
            passed = (tl.associative_scan(heights, 0, _add) <= left_over).to(tl.int32)
            expert, earlier = expert + tl.sum(passed, 0), earlier + tl.sum(heights * passed, 0)
            left_over -= tl.sum(heights, 0)
        start, count = _rows_of_experts(routing, expert, m)
        end, own_tile = start + count, tile - earlier * across.tiles
        rows = tl.cdiv(count, down.step)
        down = Axis(rows, down.step, 0, 0) if axes is None else Axis(rows, count // rows, rows - count % rows, 1)
    if TILING.multicast == "a":
        row, pair = grouped_tile(own_tile // 2, down.tiles, across.tiles // 2, group)
        column = 2 * pair + own_tile % 2
    else:  # with an even number of rows in each band, neighbours share B
        row, column = grouped_tile(own_tile, down.tiles, across.tiles, group)
    top, bottom = _span(row, down, end - start)
    left, right = _span(column, across, n)
    depth = split * steps_of_work(k, TILING) * TILING.step_k
    return Work(expert, start, end, start + top, left, depth, tile, split, start + bottom, right)


@triton.jit
def blocks_before(expert, routing, lanes, m, block):
    """How many blocks the earlier experts' rows take, if each expert starts a new one."""
    blocks = 0
    for first in range(0, expert, lanes.shape[0]):
        heights = tl.cdiv(_rows_of_experts(routing, first + lanes, m)[1], block)
        blocks += tl.sum(heights * (first + lanes < expert).to(tl.int32), 0)
    return blocks
