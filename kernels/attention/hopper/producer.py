"""The producer warp of the Hopper attention: it picks the program's tiles, and loads their Q, K and V by TMA."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warptune.kernels.attention.common.sequences import clamped, packed_span, packed_tile
from warptune.kernels.attention.common.tile_scheduler import length_of, visible_keys
from warptune.kernels.attention.hopper import ptx
from warptune.kernels.attention.hopper.plan import (
    Tile,
    address_of,
    advanced,
    full_barrier,
    wait_empty,
    write_tile,
)


class Work(NamedTuple):
    """`heads` and `group` count packs of heads, and `rows` the tiles of each. Packed, the lengths count tokens."""

    batch: Any
    heads: Any
    group: Any
    rows: Any
    splits: Any
    band: Any
    tile_queries: Any
    pack: Any
    q_len: Any
    kv_len: Any
    window: Any


@gluon.jit
def _head_and_row(index, heads, work, PLAN: gl.constexpr):
    """Bands of heads follow each other, so that their keys stay in the L2. In each, the longest tiles go first."""
    odd = heads % work.band  # go first, as the last band's length evens out the end
    later = index - odd * work.rows
    first = gl.where(later < 0, 0, odd + later // (work.band * work.rows) * work.band)
    inside, width = index - first * work.rows, gl.where(later < 0, odd, work.band)
    if PLAN.schedule.paired:
        # Each long tile is followed by the short one that evens it out. An odd row in the middle comes last.
        pair, middle = inside // 2 // width, inside >= work.rows // 2 * 2 * width
        row = gl.where(inside % 2 == 0, work.rows - 1 - pair, pair)
        return first + gl.where(middle, inside, inside // 2) % width, gl.where(middle, work.rows // 2, row)
    else:
        return first + inside % width, work.rows - 1 - inside // width


@gluon.jit
def _following(index, taken, tiles, counter, PLAN: gl.constexpr):
    """The index of the program's next tile, after so many others. Each takes a ticket, and the last resets them."""
    if PLAN.schedule.paired:
        return index + gl.where(taken % 2 == 0, 1, 2 * gl.num_programs(0) - 1)
    else:
        return gl.num_programs(0) + ptx.take_ticket(counter, tiles - 1)


@gluon.jit
def _sequence(batch, row, work, tables):
    """The tile's row in its sequence, the `place` and `stored` of a `Tile`, the queries, the first key and the keys."""
    if tables.q_offsets is not None:
        sequence, row = packed_tile(tables.q_offsets, row, work.batch, work.q_len, 1, work.tile_queries)
        place, stored = packed_span(tables.q_offsets, sequence, work.batch, work.q_len)
        start, keys = packed_span(tables.kv_offsets, sequence, work.batch, work.kv_len)
        return row, place, stored, gl.where((sequence >= 0) & (sequence < work.batch), stored, 0), start, keys
    else:
        start, keys = batch * 0, length_of(tables.kv_lengths, batch, work.kv_len)
        if tables.kv_starts is not None:
            start = gl.minimum(clamped(tables.kv_starts, batch, work.kv_len), keys)
        return row, batch, work.q_len, length_of(tables.q_lengths, batch, work.q_len), start, keys - start


@gluon.jit
def _blocks(first, end, split, work, PLAN: gl.constexpr):
    """The `key`, `width` and `steps` of a split of these keys. With none, its one block lies before them all."""
    BLOCK: gl.constexpr = PLAN.k.rows
    span = gl.maximum(end - first, 1)
    steps = gl.cdiv(span, BLOCK)
    width = gl.minimum(gl.cdiv(span - (steps - 1) * BLOCK, ptx.GRAIN) * ptx.GRAIN, BLOCK)
    key = end - width
    if work.splits > 1:
        each, spare = steps // work.splits, steps % work.splits
        key -= (split * each + gl.minimum(split, spare)) * BLOCK
        steps, width = each + (split < spare), gl.where(split == 0, width, BLOCK)
        key, steps = gl.where(steps == 0, -BLOCK, key), gl.maximum(steps, 1)
    return key, width, steps


@gluon.jit
def _tile_at(index, heads, work, tables, PLAN: gl.constexpr):
    """The tile, which has no steps if it has no rows, and where its keys lie: the first, the head and the batch."""
    head, row = _head_and_row(index, heads, work, PLAN)
    head, split = head // work.splits, head % work.splits
    batch, head = head // work.heads, head % work.heads
    row, place, stored, queries, start, keys = _sequence(batch, row, work, tables)
    top = row * work.tile_queries
    first, _ = visible_keys(top, queries, keys, work.window, PLAN.schedule)
    _, end = visible_keys(top + work.tile_queries - 1, queries, keys, work.window, PLAN.schedule)
    key, width, steps = _blocks(first, gl.where(top < queries, gl.maximum(end, 0), 0), split, work, PLAN)
    steps = gl.where(top < stored, steps, 0)
    source = gl.minimum(start, work.kv_len - 1), head // work.group, batch
    return Tile(place, head * work.pack, top, stored, queries, keys, key, width, steps, split), source


@gluon.jit
def _load(position, corner, rows, RING: gl.constexpr):
    """Once the stage is empty."""
    barrier, address = full_barrier(position, RING), address_of(position, RING)
    ptx.expect(barrier, rows * (RING.strips * RING.swizzle))
    for strip in gl.static_range(RING.strips):
        at, column = address + strip * RING.rows * RING.swizzle, gl.cast(strip * RING.swizzle // 2, gl.int32)
        ptx.copy(RING.descriptor, at, barrier, (column,) + corner)  # noqa: RUF005


@gluon.jit
def _load_block(position, block, RING: gl.constexpr):
    wait_empty(position, RING)
    _load(position, block, RING.rows, RING)


@gluon.jit
def _load_queries(turn, tile, work, PLAN: gl.constexpr):
    wait_empty(turn, PLAN.q)
    write_tile(turn, tile)
    corner = (tile.head, tile.place + tile.top, turn * 0) if PLAN.packed else (tile.head, tile.top, tile.place)
    _load(turn, corner, work.tile_queries * work.pack, PLAN.q)


@gluon.jit
def produce(work, tables, counter, PLAN: gl.constexpr):
    """In the order of their use: each block of K goes ahead of the block of V before it, also between tiles."""
    # A lone stage of Q that `wgmma` reads is the last to become empty.
    Q_LAST: gl.constexpr = PLAN.q.stages == 1 and not PLAN.hold_q
    heads = (1 if PLAN.packed else work.batch) * work.heads * work.splits
    tiles, index = heads * work.rows, gl.program_id(0) * (1 + PLAN.schedule.paired)
    zero = index * 0
    # Each a value of its own: Triton would take an alias for unchanged by the loop.
    taken, turn, position, behind = zero + 0, zero + 0, zero + 0, zero - 1
    block = zero + 0, zero + 0, zero + 0, zero + 0
    while index < tiles:
        tile, source = _tile_at(index, heads, work, tables, PLAN)
        for step in range(tile.steps):
            if not Q_LAST and step == 0:
                _load_queries(turn, tile, work, PLAN)
            key = tile.key - gl.where(step == 0, PLAN.k.rows - tile.width, step * PLAN.k.rows)
            following = key, source[0], source[1], source[2]
            _load_block(position, following, PLAN.k)
            if behind >= 0:
                _load_block(behind, block, PLAN.v)
            if Q_LAST and step == 0:
                _load_queries(turn, tile, work, PLAN)
            behind, position, block = position + 0, advanced(position, PLAN.k), following
        index, taken, turn = _following(index, taken, tiles, counter, PLAN), taken + 1, turn + (tile.steps > 0)
    if behind >= 0:
        _load_block(behind, block, PLAN.v)
    wait_empty(turn, PLAN.q)
    write_tile(turn, Tile(zero, zero, zero, zero, zero, zero, zero, zero, zero, zero))  # no steps: the end
    ptx.arrive(full_barrier(turn, PLAN.q))
