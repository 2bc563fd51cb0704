"""The portable attention: the online softmax of a tile of one sequence's rows, over one split of their keys."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from warptune.kernels.attention.common.softmax import LN_2, NO_MAX, probabilities, row_scales, tanh, true_max
from warptune.kernels.attention.portable import schedule
from warptune.kernels.attention.portable.caches import Reading, first_key, load_strip, pages_of
from warptune.kernels.attention.portable.rows import (
    Heads,
    Merging,
    Splits,
    even_splits,
    heads_of,
    unit_pointers,
    write_tile,
)
from warptune.kernels.common.addressing import only_if
from warptune.kernels.common.constants import Constants
from warptune.kernels.common.dependent_launch import let_later_start, wait_for_earlier


@dataclass(frozen=True)
class Plan(Constants):
    """All that is fixed when the kernel is built."""

    heads: Heads
    k: Reading
    v: Reading
    latent: bool  # the strips of V are those of K that were just read
    block_m: int
    key_axis: int  # of the scores: 0 where K is the first operand, and all tiles are transposed
    hold_q: bool
    chains: int  # sums of the strips' scores that do not wait for each other
    causal: bool
    window: int
    cuts_start: bool  # a block may hold keys before the first that a row sees
    capped: bool
    merging: Merging | None  # by the last split to arrive
    stream_k: bool


class Query(NamedTuple):
    """A tile's rows of Q. The first `count` of the `indices` are real. `gain` multiplies a row before an FP8 cache."""

    pointers: Any
    indices: Any
    count: Any
    gain: Any


@triton.jit
def _visible(position, sequence, PLAN: tl.constexpr):
    """The first key that a query sees, and the end of them. Written so that no sum passes 32 bits."""
    first, end = position * 0 + sequence.first, position * 0 + sequence.keys
    if PLAN.window > 0:
        first = tl.maximum(first, tl.maximum(position, PLAN.window - 1) - (PLAN.window - 1))
        end = tl.minimum(position, sequence.keys - PLAN.window) + PLAN.window
    if PLAN.causal:
        end = tl.minimum(position, sequence.keys - 1) + 1
    return first, end


@triton.jit
def _load_queries(query, left, PLAN: tl.constexpr):
    columns = left + tl.arange(0, PLAN.k.strip)[None, :]
    inside = (query.indices < query.count)[:, None] & (columns < PLAN.k.dim)
    return tl.load(query.pointers[:, None] + columns, inside, 0.0)


@triton.jit
def _query_strip(query, left, PLAN: tl.constexpr):
    """In the planes of K's strip."""
    strip = _load_queries(query, left, PLAN)
    if PLAN.k.planes == 2:
        narrow = (strip.to(tl.float32) * query.gain[:, None]).to(tl.float16)
        return narrow.reshape(PLAN.block_m, PLAN.k.strip // 2, 2).split()
    else:
        return (strip.to(tl.float32) if PLAN.k.upcast else strip,)


@triton.jit
def _float16_gain(query, PLAN: tl.constexpr):
    """For each row, the power of two that brings its largest element just under 2**15, so that float16 holds it."""
    sizes = tl.zeros([PLAN.block_m, PLAN.k.strip], tl.float32)
    for strip in tl.static_range(PLAN.k.strips):
        sizes = tl.maximum(sizes, tl.abs(_load_queries(query, strip * PLAN.k.strip, PLAN).to(tl.float32)))
    exponent = tl.maximum(tl.max(sizes, 1).to(tl.int32, bitcast=True) >> 23, 64)
    return ((2 * 127 + 14 - exponent) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _add_scores(scores, q, k, PLAN: tl.constexpr):
    for plane in tl.static_range(PLAN.k.planes):
        scores = tl.dot(q[plane], k[plane].T, scores) if PLAN.key_axis == 1 else tl.dot(k[plane], q[plane].T, scores)
    return scores


@triton.jit
def _zeros(WIDTH: tl.constexpr, PLAN: tl.constexpr):
    return tl.zeros([PLAN.block_m, WIDTH] if PLAN.key_axis == 1 else [WIDTH, PLAN.block_m], tl.float32)


@triton.jit
def _scores(scores, query, held, k, sequence, pages, start, PLAN: tl.constexpr):
    """With the strips of K, where they are all there at once."""
    strips = ()
    if PLAN.hold_q:
        chains = (scores,) * PLAN.chains  # each may start from the mask, as that is 0 or -inf
        for strip in tl.static_range(PLAN.k.strips):
            strips += (load_strip(k, sequence, pages, start, strip * PLAN.k.strip, PLAN.k),)
            chains = chains[1:] + (_add_scores(chains[0], held[strip], strips[strip], PLAN),)  # noqa: RUF005
        scores = chains[0]
        for chain in tl.static_range(1, PLAN.chains):
            scores += chains[chain]
    elif PLAN.k.strips == 1:
        # Q then travels with K, whose first loads need not wait for it. The condition keeps the load in the loop.
        count = tl.where(start < sequence.keys, query.count, 0)
        q = _query_strip(Query(query.pointers, query.indices, count, query.gain), 0, PLAN)
        keys = load_strip(k, sequence, pages, start, 0, PLAN.k)
        strips += (keys,)
        scores = _add_scores(scores, q, keys, PLAN)
    else:  # a real loop, so that only its stages' strips take room
        for left in range(0, PLAN.k.dim, PLAN.k.strip):
            keys = load_strip(k, sequence, pages, start, left, PLAN.k)
            scores = _add_scores(scores, _query_strip(query, left, PLAN), keys, PLAN)
    return scores, strips


@triton.jit
def _mask(positions, sequence, start, PLAN: tl.constexpr):
    keys = tl.expand_dims(first_key(sequence, start, PLAN.k) + tl.arange(0, PLAN.k.block_n), 1 - PLAN.key_axis)
    first, end = _visible(tl.expand_dims(positions, PLAN.key_axis), sequence, PLAN)
    seen = keys < end
    if PLAN.cuts_start:
        seen &= keys >= tl.maximum(first, start)
    return tl.where(seen, 0.0, float("-inf"))


@triton.jit
def _adjusted(scores, factors, PLAN: tl.constexpr):
    """With an FP8 cache's scale and the cap. What is masked stays so."""
    if PLAN.capped or PLAN.k.planes == 2:
        hidden = scores == float("-inf")
        scaled = tl.where(hidden, 0.0, scores) * tl.expand_dims(factors, PLAN.key_axis)
        scores = tl.where(hidden, scores, tanh(scaled) if PLAN.capped else scaled)
    return scores


@triton.jit
def _attend(query, k, v, sequence, positions, span, whole, factors, scale, PLAN: tl.constexpr):
    """The online softmax over the keys of `span`. All rows see those of `whole`, which therefore need no mask."""
    AXIS: tl.constexpr = PLAN.key_axis
    BLOCK: tl.constexpr = PLAN.k.block_n
    PLANES: tl.constexpr = PLAN.v.planes
    # With few rows, the warps share them. Summing the probabilities once, at the end, saves a barrier in each step.
    LATE_SUM: tl.constexpr = PLAN.block_m == 16
    pages, held, sums = pages_of(sequence, span[0], PLAN.k), (), ()
    for strip in tl.static_range(PLAN.k.strips if PLAN.hold_q else 0):
        held += (_query_strip(query, strip * PLAN.k.strip, PLAN),)
    for _ in tl.static_range(PLAN.v.strips * PLANES):
        sums += (_zeros(PLAN.v.strip // PLANES, PLAN),)
    row_max = tl.full([PLAN.block_m], NO_MAX, tl.float32)
    row_sum = _zeros(BLOCK, PLAN) if LATE_SUM else tl.zeros([PLAN.block_m], tl.float32)
    for start in range(span[0], span[1], BLOCK):
        # The scores start from the mask. A branch between the two products would hide from Triton that one feeds
        # the other, and the probabilities would pass through shared memory.
        mask = _zeros(BLOCK, PLAN)
        if (start < whole[0]) | (start + BLOCK > whole[1]):
            mask = _mask(positions, sequence, start, PLAN)
        scores, keys = _scores(mask, query, held, k, sequence, pages, start, PLAN)
        scores = _adjusted(scores, factors, PLAN)
        highest = tl.max(scores, AXIS)
        scales = row_scales(highest, scale)
        higher = tl.maximum(row_max, highest * scales)
        kept = tl.exp2(row_max - higher)
        probs = probabilities(scores, tl.expand_dims(scales, AXIS), tl.expand_dims(higher, AXIS))
        row_sum = row_sum * tl.expand_dims(kept, AXIS) + probs if LATE_SUM else row_sum * kept + tl.sum(probs, AXIS)
        added = ()
        for strip in tl.static_range(PLAN.v.strips):
            planes = keys[strip] if PLAN.latent else load_strip(v, sequence, pages, start, strip * PLAN.v.strip, PLAN.v)
            for plane in tl.static_range(PLANES):
                values = planes[plane]
                before, rounded = sums[strip * PLANES + plane] * tl.expand_dims(kept, AXIS), probs.to(values.dtype)
                added += (tl.dot(rounded, values, before) if AXIS == 1 else tl.dot(values.T, rounded, before),)
        # The pages are looked up a step ahead, or the pipeline would spend half of its stages on them.
        sums, row_max, pages = added, higher, pages_of(sequence, start + BLOCK, PLAN.k)
    return sums, true_max(row_max, scale), tl.sum(row_sum, AXIS) if LATE_SUM else row_sum


@triton.jit
def _upright_strips(sums, PLAN: tl.constexpr):
    """Each is [rows, columns], with its planes joined again."""
    planes, strips = [plane if PLAN.key_axis == 1 else plane.T for plane in sums], ()
    for strip in tl.static_range(PLAN.v.strips):
        if PLAN.v.planes == 2:
            strips += (tl.join(planes[2 * strip], planes[2 * strip + 1]).reshape(PLAN.block_m, PLAN.v.strip),)
        else:
            strips += (planes[strip],)
    return strips


@triton.jit
def _cache_scale(scale, index, head):
    base, batch_stride, head_stride = scale
    return tl.load(base + index.to(tl.int64) * (batch_stride >> 4) + head.to(tl.int64) * (head_stride >> 4))


@triton.jit
def _take(operands, tile, splits, counter, stretch, PLAN: tl.constexpr):
    """One split of a tile. Its blocks are those of `stretch`, or without one an even share."""
    HEADS: tl.constexpr = PLAN.heads
    q, k, v, results, tables, sizes, sinks, k_scale, v_scale, factor, scale = operands
    index, unit, origin, top, queries = tile
    sequence = schedule.sequence_of(tables, sizes, index, unit.number % HEADS.kv_heads)

    indices = (top + tl.arange(0, PLAN.block_m)) // HEADS.group
    rows, asked, shift = origin + top + tl.arange(0, PLAN.block_m), indices < queries, sequence.keys - queries
    last = tl.minimum((top + PLAN.block_m - 1) // HEADS.group, queries - 1)
    top_first, top_end = _visible(top // HEADS.group + shift, sequence, PLAN)
    last_first, last_end = _visible(last + shift, sequence, PLAN)
    seen_end = tl.where(top // HEADS.group < queries, last_end, 0)
    first, blocks = schedule.blocks_between(top_first, seen_end, PLAN.k.block_n)
    if PLAN.stream_k:
        first, end = tl.maximum(first, stretch[0]), tl.minimum(first + blocks, stretch[1])
    else:
        first, end = schedule.even_share(first, blocks, splits.own, splits.count)

    query = Query(unit_pointers(q, unit, rows, HEADS), indices, queries, tl.full([PLAN.block_m], 1.0, tl.float32))
    if k_scale is not None:
        factor *= _cache_scale(k_scale, index, sequence.head)
    if PLAN.k.planes == 2 and q.base.dtype.element_ty == tl.bfloat16:
        query = Query(query.pointers, indices, queries, _float16_gain(query, PLAN))
    span, whole = (first * PLAN.k.block_n, end * PLAN.k.block_n), (last_first, top_end)
    sums, row_max, row_sum = _attend(
        query, k, v, sequence, indices + shift, span, whole, factor / query.gain, scale, PLAN
    )

    strips = _upright_strips(sums, PLAN)
    if tables.q_lengths is not None or tables.q_offsets is not None:
        strips, row_sum = [tl.where(asked[:, None], each, 0.0) for each in strips], tl.where(asked, row_sum, 0.0)
    if v_scale is not None:
        of_values = _cache_scale(v_scale, index, sequence.head)
        strips = [each * of_values for each in strips]
    if sinks is not None:
        sink = tl.load(sinks + heads_of(unit, rows, HEADS), only_if(splits.own == 0, asked), float("-inf"))
        sink = tl.minimum(sink, 2e38, tl.PropagateNan.ALL) * (1 / LN_2)
        higher = tl.maximum(row_max, sink)
        kept = tl.exp2(row_max - higher)
        strips = [each * kept[:, None] for each in strips]
        row_max, row_sum = higher, row_sum * kept + tl.exp2(sink - higher)
    write_tile(results, unit, origin + top, splits, counter, strips, row_max, row_sum, HEADS, PLAN.merging)


@triton.jit(do_not_specialize=["table_stride", "last_page", "batch", "q_len", "kv_len", "tiles", "splits"])
def portable_attention(
    q, k, v, results, arrivals, tables, sinks, k_scale, v_scale, table_stride, last_page, batch, q_len, kv_len, tiles,
    splits, factor, scale, PLAN: tl.constexpr,
):  # fmt: skip
    """A score is multiplied by `factor` before its cap and by `scale`, which includes log2(e), after it.

    With stream-K, `splits` are the lanes.
    """
    HEADS: tl.constexpr = PLAN.heads
    let_later_start()
    wait_for_earlier()
    if results.sums is None:
        splits = 1
    sizes = schedule.Sizes(batch, q_len, kv_len, tiles, table_stride, last_page)
    operands = q, k, v, results, tables, sizes, sinks, k_scale, v_scale, factor, scale
    number, share = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    if PLAN.stream_k:
        head, lane = share % HEADS.kv_heads, share // HEADS.kv_heads
        each, end, index, begins = schedule.lane_start(tables, sizes, lane, splits, PLAN)
        while begins < end:
            block, length = schedule.stretch_of(tables, sizes, index, PLAN)
            first_lane, last_lane = begins // each, (begins + length - 1) // each
            # No two splits have the same sum of sequence and lane, and no two split sequences the same first lane.
            slots = head.to(tl.int64) * (q_len * HEADS.group) * (batch + splits) + index + first_lane
            own = Splits(lane - first_lane, last_lane - first_lane + 1, slots, batch + splits)
            counter = arrivals + (first_lane * HEADS.kv_heads + head) * tiles + number
            tile = schedule.tile_at(tables, sizes, index * HEADS.kv_heads + head, number, PLAN)
            _take(operands, tile, own, counter, (block + lane * each - begins, block + end - begins), PLAN)
            index, begins = index + 1, begins + length
    else:
        tile = schedule.tile_at(tables, sizes, share // splits, number, PLAN)
        counter = None if arrivals is None else arrivals + tile.unit.number * tiles + number
        if tables.q_offsets is None or tile.origin + tile.top < tile.unit.end:
            _take(operands, tile, even_splits(tile.unit, share % splits, splits, HEADS), counter, None, PLAN)
