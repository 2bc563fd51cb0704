"""The portable attention. A program takes a tile of one unit's rows, and one split of their keys.

A unit is one head of keys and values of one sequence. Its rows are its queries in order, each with the whole group of
heads that share those keys.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from warptune.kernels.attention.common.softmax import LN_2, NO_MAX, probabilities, row_scales, true_max
from warptune.kernels.attention.common.tile_scheduler import length_of
from warptune.kernels.common.constants import Constants


@dataclass(frozen=True)
class Reading(Constants):
    block_n: int
    dim: int
    strip: int  # the columns of one load
    strips: int
    page_size: int
    tma: bool
    ragged: bool  # a sequence may end inside a block
    upcast: bool  # the interpreter's bfloat16 dot is wrong


class Sequence(NamedTuple):
    """`table` points to its pages, if it has any."""

    index: Any
    head: Any
    keys: Any
    table: Any


@triton.jit
def first_key(sequence, start, READING: tl.constexpr):
    """Of the block that is read for the keys from `start`.

    TMA cannot clamp single rows, so the last block moves back to end with the sequence. It reads zeros before row 0.
    """
    return tl.minimum(start, sequence.keys - READING.block_n) if READING.tma and READING.ragged else start


@triton.jit
def pages_of(sequence, start, READING: tl.constexpr):
    """The block's index on the cache's first axis: one for each key if it spans pages. `start` may be past the end."""
    if READING.page_size == 0:
        return sequence.index
    else:
        if READING.page_size % READING.block_n == 0:
            return tl.load(sequence.table + start // READING.page_size, start < sequence.keys, 0)
        else:
            keys = tl.minimum(start + tl.arange(0, READING.block_n), sequence.keys - 1)
            return tl.load(sequence.table + keys.to(tl.uint32) // READING.page_size, keys >= 0, 0)


@triton.jit
def load_strip(cache, sequence, pages, start, left, READING: tl.constexpr):
    """[block_n, strip], with zeros past the last column."""
    if READING.tma:
        row = first_key(sequence, start, READING)
        if READING.page_size > 0:
            row -= start // READING.page_size * READING.page_size
        strip = cache.load([pages, sequence.head, row, left]).reshape(READING.block_n, READING.strip)
    else:
        rows = start + tl.arange(0, READING.block_n)
        if READING.ragged:
            rows = tl.minimum(rows, sequence.keys - 1)
        if READING.page_size > 0:
            rows = rows.to(tl.uint32) % READING.page_size
        columns = left + tl.arange(0, READING.strip)[None, :]
        pointers = row_pointers(cache, pages, sequence.head, rows)[:, None] + columns
        strip = tl.load(pointers, columns < READING.dim, 0.0) if READING.dim % READING.strip else tl.load(pointers)
    return strip.to(tl.float32) if READING.upcast else strip


@dataclass(frozen=True)
class Heads(Constants):
    kv_heads: int
    group: int
    v_dim: int


@dataclass(frozen=True)
class Merging(Constants):
    """The block of partial results that is read at once."""

    rows: int
    splits: int
    columns: int


class Strided(NamedTuple):
    """A tensor of [batch, heads, length, dim]. The strides count 16 bytes, so the compiler knows rows are aligned."""

    base: Any
    batch_stride: Any
    head_stride: Any
    row_stride: Any


class Results(NamedTuple):
    """With splits, `sums` is [units, rows, splits, v_dim], and `row_maxes` and `row_sums` lack the last axis."""

    out: Strided
    lse: Any
    sums: Any
    row_maxes: Any
    row_sums: Any


@triton.jit
def row_pointers(tensor, batch, head, row):
    offset = tl.cast(batch, tl.int64) * tensor.batch_stride + tl.cast(head, tl.int64) * tensor.head_stride
    return tensor.base + 8 * (offset + tl.cast(row, tl.int64) * tensor.row_stride)


@triton.jit
def packed_pointers(tensor, unit, rows, HEADS: tl.constexpr):
    head = unit % HEADS.kv_heads * HEADS.group + rows % HEADS.group
    return row_pointers(tensor, unit // HEADS.kv_heads, head, rows // HEADS.group)


@triton.jit
def write_out(results, unit, rows, left, sums, row_sum, q_len, HEADS: tl.constexpr):
    """`sums` is [rows, columns from `left`], and is yet to be divided by `row_sum`."""
    columns = left + tl.arange(0, sums.shape[1])[None, :]
    values = sums * (1.0 / tl.where(row_sum == 0, 1.0, row_sum))[:, None]
    inside = (rows < q_len * HEADS.group)[:, None] & (columns < HEADS.v_dim)
    tl.store(packed_pointers(results.out, unit, rows, HEADS)[:, None] + columns, values, inside)


@triton.jit
def write_lse(results, unit, rows, row_max, row_sum, q_len, HEADS: tl.constexpr):
    if results.lse is not None:
        lse = tl.where(row_sum == 0, float("-inf"), (row_max + tl.log2(tl.where(row_sum == 0, 1.0, row_sum))) * LN_2)
        head = tl.cast(unit, tl.int64) * HEADS.group + rows % HEADS.group
        tl.store(results.lse + head * q_len + rows // HEADS.group, lse, rows < q_len * HEADS.group)


@triton.jit
def first_slots(unit, rows, q_len, splits, HEADS: tl.constexpr):
    """Where the partial results of these rows begin."""
    return (tl.cast(unit, tl.int64) * (q_len * HEADS.group) + rows) * splits


@triton.jit
def merge(results, unit, top, q_len, splits, HEADS: tl.constexpr, MERGING: tl.constexpr):
    """Sums the splits of the rows from `top` in a fixed order, so every run gives the same bits."""
    rows, columns = top + tl.arange(0, MERGING.rows), tl.arange(0, MERGING.columns)[None, None, :]
    row_max, row_sum = tl.full([MERGING.rows], NO_MAX, tl.float32), tl.zeros([MERGING.rows], tl.float32)
    sums = tl.zeros([MERGING.rows, MERGING.columns], tl.float32)
    for first in range(0, splits, MERGING.splits):
        split = first + tl.arange(0, MERGING.splits)[None, :]
        slots = first_slots(unit, rows, q_len, splits, HEADS)[:, None] + split
        inside = (rows < q_len * HEADS.group)[:, None] & (split < splits)
        # Past the L1 cache, which does not see other SMs' writes.
        at = results.sums + slots[:, :, None] * HEADS.v_dim + columns
        parts = tl.load(at, inside[:, :, None] & (columns < HEADS.v_dim), 0.0, cache_modifier=".cg")
        row_maxes = tl.load(results.row_maxes + slots, inside, NO_MAX, cache_modifier=".cg")
        row_sums = tl.load(results.row_sums + slots, inside, 0.0, cache_modifier=".cg")
        higher = tl.maximum(row_max, tl.max(row_maxes, 1))
        kept, probs = tl.exp2(row_max - higher), tl.exp2(row_maxes - higher[:, None])
        sums = sums * kept[:, None] + tl.sum(parts * probs[:, :, None], 1)
        row_max, row_sum = higher, row_sum * kept + tl.sum(row_sums * probs, 1)
    write_out(results, unit, rows, 0, sums, row_sum, q_len, HEADS)
    write_lse(results, unit, rows, row_max, row_sum, q_len, HEADS)


@triton.jit(do_not_specialize=["q_len", "splits"])
def merge_attention(results, q_len, splits, HEADS: tl.constexpr, MERGING: tl.constexpr, EARLY: tl.constexpr):
    """With `EARLY` it is launched while the splits still run, which hides its start."""
    tiles = tl.cdiv(q_len * HEADS.group, MERGING.rows)
    unit, top = tl.program_id(0) // tiles, tl.program_id(0) % tiles * MERGING.rows
    if EARLY:
        gdc_wait()
    merge(results, unit, top, q_len, splits, HEADS, MERGING)


@dataclass(frozen=True)
class Plan(Constants):
    """All that is fixed when the kernel is built."""

    heads: Heads
    k: Reading
    v: Reading
    block_m: int
    key_axis: int  # of the scores: 0 where K is the first operand, and all tiles are transposed
    hold_q: bool
    causal: bool
    window: int
    merging: Merging | None  # by the last split to arrive
    early_merge: bool  # by a kernel that is launched while this one runs


@triton.jit
def _visible(position, keys, PLAN: tl.constexpr):
    """The first key that a query sees, and the end of them. Written so that no sum passes 32 bits."""
    first, end = position * 0, position * 0 + keys
    if PLAN.window > 0:
        first = tl.maximum(position, PLAN.window - 1) - (PLAN.window - 1)
        end = tl.minimum(position, keys - PLAN.window) + PLAN.window
    if PLAN.causal:
        end = tl.minimum(position, keys - 1) + 1
    return first, end


@triton.jit
def _query_strip(query, left, PLAN: tl.constexpr):
    pointers, indices, count = query
    columns = left + tl.arange(0, PLAN.k.strip)[None, :]
    strip = tl.load(pointers[:, None] + columns, (indices < count)[:, None] & (columns < PLAN.k.dim), 0.0)
    return strip.to(tl.float32) if PLAN.k.upcast else strip


@triton.jit
def _add_scores(scores, q, k, PLAN: tl.constexpr):
    return tl.dot(q, k.T, scores) if PLAN.key_axis == 1 else tl.dot(k, q.T, scores)


@triton.jit
def _zeros(WIDTH: tl.constexpr, PLAN: tl.constexpr):
    return tl.zeros([PLAN.block_m, WIDTH] if PLAN.key_axis == 1 else [WIDTH, PLAN.block_m], tl.float32)


@triton.jit
def _scores(scores, query, held, k, sequence, pages, start, PLAN: tl.constexpr):
    if PLAN.hold_q:
        for strip in tl.static_range(PLAN.k.strips):
            keys = load_strip(k, sequence, pages, start, strip * PLAN.k.strip, PLAN.k)
            scores = _add_scores(scores, held[strip], keys, PLAN)
    elif PLAN.k.strips == 1:
        # Q then travels with K, whose first loads need not wait for it. The condition keeps the load in the loop.
        q = _query_strip((query[0], query[1], tl.where(start < sequence.keys, query[2], 0)), 0, PLAN)
        scores = _add_scores(scores, q, load_strip(k, sequence, pages, start, 0, PLAN.k), PLAN)
    else:  # a real loop, so that only its stages' strips take room
        for left in range(0, PLAN.k.dim, PLAN.k.strip):
            keys = load_strip(k, sequence, pages, start, left, PLAN.k)
            scores = _add_scores(scores, _query_strip(query, left, PLAN), keys, PLAN)
    return scores


@triton.jit
def _mask(positions, sequence, start, PLAN: tl.constexpr):
    keys = tl.expand_dims(first_key(sequence, start, PLAN.k) + tl.arange(0, PLAN.k.block_n), 1 - PLAN.key_axis)
    first, end = _visible(tl.expand_dims(positions, PLAN.key_axis), sequence.keys, PLAN)
    seen = keys < end
    if PLAN.window > 0 or (PLAN.k.tma and PLAN.k.ragged):
        seen &= keys >= tl.maximum(first, start)
    return tl.where(seen, 0.0, float("-inf"))


@triton.jit
def _attend(query, k, v, sequence, positions, span, whole, scale, PLAN: tl.constexpr):
    """The online softmax over the keys of `span`. All rows see those of `whole`, which therefore need no mask."""
    AXIS: tl.constexpr = PLAN.key_axis
    BLOCK: tl.constexpr = PLAN.k.block_n
    # With few rows, the warps share them. Summing the probabilities once, at the end, saves a barrier in each step.
    LATE_SUM: tl.constexpr = PLAN.block_m == 16
    pages, held, sums = pages_of(sequence, span[0], PLAN.k), (), ()
    for strip in tl.static_range(PLAN.k.strips if PLAN.hold_q else 0):
        held += (_query_strip(query, strip * PLAN.k.strip, PLAN),)
    for _ in tl.static_range(PLAN.v.strips):
        sums += (_zeros(PLAN.v.strip, PLAN),)
    row_max = tl.full([PLAN.block_m], NO_MAX, tl.float32)
    row_sum = _zeros(BLOCK, PLAN) if LATE_SUM else tl.zeros([PLAN.block_m], tl.float32)
    for start in range(span[0], span[1], BLOCK):
        # The scores start from the mask. A branch between the two products would hide from Triton that one feeds
        # the other, and the probabilities would pass through shared memory.
        mask = _zeros(BLOCK, PLAN)
        if PLAN.causal or PLAN.window > 0 or PLAN.k.ragged:  # noqa: SIM102 (decided when it is built)
            if (start < whole[0]) | (start + BLOCK > whole[1]):
                mask = _mask(positions, sequence, start, PLAN)
        scores = _scores(mask, query, held, k, sequence, pages, start, PLAN)
        highest = tl.max(scores, AXIS)
        scales = row_scales(highest, scale)
        higher = tl.maximum(row_max, highest * scales)
        kept = tl.exp2(row_max - higher)
        probs = probabilities(scores, tl.expand_dims(scales, AXIS), tl.expand_dims(higher, AXIS))
        row_sum = row_sum * tl.expand_dims(kept, AXIS) + probs if LATE_SUM else row_sum * kept + tl.sum(probs, AXIS)
        added = ()
        for strip in tl.static_range(PLAN.v.strips):
            values = load_strip(v, sequence, pages, start, strip * PLAN.v.strip, PLAN.v)
            before, rounded = sums[strip] * tl.expand_dims(kept, AXIS), probs.to(values.dtype)
            added += (tl.dot(rounded, values, before) if AXIS == 1 else tl.dot(values.T, rounded, before),)
        # The pages are looked up a step ahead, or the pipeline would spend half of its stages on them.
        sums, row_max, pages = added, higher, pages_of(sequence, start + BLOCK, PLAN.k)
    return sums, true_max(row_max, scale), tl.sum(row_sum, AXIS) if LATE_SUM else row_sum


@triton.jit
def _share(first, end, split, splits, BLOCK: tl.constexpr):
    """A split's part of the keys, in whole blocks."""
    skipped = first // BLOCK
    blocks = tl.where(end > first, tl.cdiv(end, BLOCK) - skipped, 0)
    each, spare = blocks // splits, blocks % splits
    start = skipped + split * each + tl.minimum(split, spare)
    return start * BLOCK, (start + each + (split < spare).to(tl.int32)) * BLOCK


@triton.jit(do_not_specialize=["table_stride", "q_len", "kv_len", "splits"])
def portable_attention(
    q, k, v, results, arrivals, q_lengths, kv_lengths, table, table_stride, q_len, kv_len, splits, scale,
    PLAN: tl.constexpr,
):  # fmt: skip
    """`scale` includes log2(e)."""
    HEADS: tl.constexpr = PLAN.heads
    if PLAN.early_merge:
        gdc_launch_dependents()
    if results.sums is None:
        splits = 1
    tiles = tl.cdiv(q_len * HEADS.group, PLAN.block_m)
    tile, share = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    unit, split = share // splits, share % splits
    top, index = (tiles - 1 - tile) * PLAN.block_m, unit // HEADS.kv_heads  # the longest causal rows go first
    queries, keys = length_of(q_lengths, index, q_len), length_of(kv_lengths, index, kv_len)
    sequence = Sequence(
        index, unit % HEADS.kv_heads, keys, 0 if table is None else table + index.to(tl.int64) * table_stride
    )

    rows = top + tl.arange(0, PLAN.block_m)
    asked = rows // HEADS.group < queries
    last = tl.minimum((top + PLAN.block_m - 1) // HEADS.group, queries - 1)
    top_first, top_end = _visible(top // HEADS.group - queries + keys, keys, PLAN)
    last_first, last_end = _visible(last - queries + keys, keys, PLAN)
    span = _share(top_first, tl.where(top // HEADS.group < queries, last_end, 0), split, splits, PLAN.k.block_n)

    query = packed_pointers(q, unit, rows, HEADS), rows // HEADS.group, queries
    positions = rows // HEADS.group - queries + keys
    sums, row_max, row_sum = _attend(query, k, v, sequence, positions, span, (last_first, top_end), scale, PLAN)
    if q_lengths is not None:
        row_sum = tl.where(asked, row_sum, 0.0)

    slots, inside = first_slots(unit, rows, q_len, splits, HEADS) + split, rows < q_len * HEADS.group
    for strip in tl.static_range(PLAN.v.strips):
        upright = sums[strip] if PLAN.key_axis == 1 else sums[strip].T
        if q_lengths is not None:
            upright = tl.where(asked[:, None], upright, 0.0)
        if results.sums is None:
            write_out(results, unit, rows, strip * PLAN.v.strip, upright, row_sum, q_len, HEADS)
        else:
            columns = strip * PLAN.v.strip + tl.arange(0, PLAN.v.strip)[None, :]
            at = results.sums + slots[:, None] * HEADS.v_dim + columns
            tl.store(at, upright, inside[:, None] & (columns < HEADS.v_dim))
    if results.sums is None:
        write_lse(results, unit, rows, row_max, row_sum, q_len, HEADS)
    else:
        tl.store(results.row_maxes + slots, row_max, inside)
        tl.store(results.row_sums + slots, row_sum, inside)
    if arrivals is not None:
        tl.debug_barrier()  # one thread signals for all
        if tl.atomic_add(arrivals + unit * tiles + tile, 1, sem="acq_rel") == splits - 1:
            for first in range(top, tl.minimum(top + PLAN.block_m, q_len * HEADS.group), PLAN.merging.rows):
                merge(results, unit, first, q_len, splits, HEADS, PLAN.merging)
            tl.store(arrivals + unit * tiles + tile, 0)
