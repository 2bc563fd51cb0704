"""Which tile, and which of its keys, a program of the portable attention takes.

Either each tile's keys are cut into the same number of splits, or by stream-K: all sequences' blocks of keys lie end to
end, and each lane of programs takes an equal stretch of them. A lane has one program for each head and tile.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from warptune.kernels.attention.common.sequences import clamped, packed_span, packed_tile
from warptune.kernels.attention.common.tile_scheduler import length_of
from warptune.kernels.attention.portable.caches import Sequence
from warptune.kernels.attention.portable.rows import Unit

# What starting and finishing a sequence costs, in blocks. It also gives an empty sequence a lane.
_OVERHEAD = tl.constexpr(3)
_SCANNED = tl.constexpr(256)  # sequences at once


class Sizes(NamedTuple):
    """Where sequences are packed, `q_len` and `kv_len` count all tokens. `tiles` are those of a unit."""

    batch: Any
    q_len: Any
    kv_len: Any
    tiles: Any
    table_stride: Any
    last_page: Any


class Tile(NamedTuple):
    """Its sequence `index` has so many `queries`, whose rows begin at the unit's `origin`. `top` counts from there."""

    index: Any
    unit: Unit
    origin: Any
    top: Any
    queries: Any


@triton.jit
def tile_at(tables, sizes, unit, tile, PLAN: tl.constexpr):
    GROUP: tl.constexpr = PLAN.heads.group
    tile = sizes.tiles - 1 - tile  # the longest causal rows go first
    if tables.q_offsets is None:
        index = unit // PLAN.heads.kv_heads
        queries = length_of(tables.q_lengths, index, sizes.q_len)
        return Tile(index, Unit(unit, sizes.q_len, sizes.q_len * GROUP), 0, tile * PLAN.block_m, queries)
    else:
        found, tile = packed_tile(tables.q_offsets, tile, sizes.batch, sizes.q_len, GROUP, PLAN.block_m)
        token, tokens = packed_span(tables.q_offsets, found, sizes.batch, sizes.q_len)
        index, own = (
            tl.minimum(tl.maximum(found, 0), sizes.batch - 1),
            Unit(unit, sizes.q_len, (token + tokens) * GROUP),
        )
        return Tile(index, own, token * GROUP, tile * PLAN.block_m, tl.where(index == found, tokens, 0))


@triton.jit
def _start_of(tables, sizes, index):
    return 0 if tables.kv_starts is None else clamped(tables.kv_starts, index, sizes.kv_len)


@triton.jit
def sequence_of(tables, sizes, index, head):
    if tables.kv_offsets is None:
        first, keys = _start_of(tables, sizes, index), length_of(tables.kv_lengths, index, sizes.kv_len)
        table = 0 if tables.pages is None else tables.pages + index.to(tl.int64) * sizes.table_stride
        return Sequence(index, head, 0, first, keys, table, sizes.last_page)
    else:
        origin, keys = packed_span(tables.kv_offsets, index, sizes.batch, sizes.kv_len)
        return Sequence(0, head, origin, 0, keys, 0, sizes.last_page)


@triton.jit
def blocks_between(first, end, BLOCK: tl.constexpr):
    """The first block that holds any of these keys, and the number of them."""
    return first // BLOCK, tl.where(end > first, tl.cdiv(end, BLOCK) - first // BLOCK, 0)


@triton.jit
def even_share(first, blocks, split, splits):
    """A split's first block, and the end of them."""
    each, spare = blocks // splits, blocks % splits
    start = first + split * each + tl.minimum(split, spare)
    return start, start + each + (split < spare).to(tl.int32)


@triton.jit
def stretch_of(tables, sizes, index, PLAN: tl.constexpr):
    """For stream-K, of one sequence or many: the block that its stretch would begin with, and the stretch's length."""
    inside = tl.minimum(index, sizes.batch - 1)
    queries = length_of(tables.q_lengths, inside, sizes.q_len)
    first, keys = inside * 0 + _start_of(tables, sizes, inside), length_of(tables.kv_lengths, inside, sizes.kv_len)
    if PLAN.window > 0:
        first = tl.maximum(first, tl.maximum(keys - queries, PLAN.window - 1) - (PLAN.window - 1))
    block, blocks = blocks_between(first, tl.where(queries > 0, keys, 0), PLAN.k.block_n)
    return block - _OVERHEAD, tl.where(index < sizes.batch, blocks + _OVERHEAD, 0)


@triton.jit
def lane_start(tables, sizes, lane, lanes, PLAN: tl.constexpr):
    """The length of a lane, and the end of this one. Then its first sequence, and where that one's stretch begins."""
    total = lane * 0
    for first in range(0, sizes.batch, _SCANNED):
        total += tl.sum(stretch_of(tables, sizes, first + tl.arange(0, _SCANNED), PLAN)[1])
    each = tl.maximum(tl.cdiv(total, lanes), 2 * _OVERHEAD)
    index, begins, passed = lane * 0, lane * 0, lane * 0
    for first in range(0, sizes.batch, _SCANNED):
        lengths = stretch_of(tables, sizes, first + tl.arange(0, _SCANNED), PLAN)[1]
        before = passed + tl.cumsum(lengths, 0) <= lane * each
        index, begins = index + tl.sum(before.to(tl.int32)), begins + tl.sum(tl.where(before, lengths, 0))
        passed += tl.sum(lengths)
    return each, tl.minimum((lane + 1) * each, total), index, begins
