"""The portable attention's rows in memory: their addresses, their output, and the merging of their splits.

A unit is one head of keys and values of one entry of the batch. Its rows are its queries in order, each with the whole
group of heads that share those keys. Packed sequences are a single entry.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from warptune.kernels.attention.common.softmax import LN_2, NO_MAX
from warptune.kernels.attention.common.strided import Strided, row_pointers
from warptune.kernels.common.constants import Constants
from warptune.kernels.common.dependent_launch import let_later_start, wait_for_earlier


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


class Results(NamedTuple):
    """With splits, `sums` is [units, rows, splits, v_dim], and `row_maxes` and `row_sums` lack the last axis."""

    out: Strided
    lse: Any
    sums: Any
    row_maxes: Any
    row_sums: Any


class Unit(NamedTuple):
    """Of its `q_len` queries' rows, a program touches none from `end` on."""

    number: Any
    q_len: Any
    end: Any


class Splits(NamedTuple):
    """A tile's `count` of them, and a program's `own`. A row's partial results begin at `slots + row * stride`."""

    own: Any
    count: Any
    slots: Any
    stride: Any


@triton.jit
def heads_of(unit, rows, HEADS: tl.constexpr):
    return unit.number % HEADS.kv_heads * HEADS.group + rows % HEADS.group


@triton.jit
def unit_pointers(tensor, unit, rows, HEADS: tl.constexpr):
    return row_pointers(tensor, unit.number // HEADS.kv_heads, heads_of(unit, rows, HEADS), rows // HEADS.group)


@triton.jit
def write_out(results, unit, rows, left, sums, row_sum, HEADS: tl.constexpr):
    """`sums` is [rows, columns from `left`], and is yet to be divided by `row_sum`."""
    columns = left + tl.arange(0, sums.shape[1])[None, :]
    values = sums * (1.0 / tl.where(row_sum == 0, 1.0, row_sum))[:, None]
    inside = (rows < unit.end)[:, None] & (columns < HEADS.v_dim)
    tl.store(unit_pointers(results.out, unit, rows, HEADS)[:, None] + columns, values, inside)


@triton.jit
def write_lse(results, unit, rows, row_max, row_sum, HEADS: tl.constexpr):
    if results.lse is not None:
        lse = tl.where(row_sum == 0, float("-inf"), (row_max + tl.log2(tl.where(row_sum == 0, 1.0, row_sum))) * LN_2)
        head = tl.cast(unit.number, tl.int64) * HEADS.group + rows % HEADS.group
        tl.store(results.lse + head * unit.q_len + rows // HEADS.group, lse, rows < unit.end)


@triton.jit
def even_splits(unit, own, count, HEADS: tl.constexpr):
    return Splits(own, count, tl.cast(unit.number, tl.int64) * (unit.q_len * HEADS.group) * count, count)


@triton.jit
def _first_slots(rows, splits):
    return splits.slots + rows.to(tl.int64) * splits.stride


@triton.jit
def _write_split(results, unit, rows, splits, strips, row_max, row_sum, HEADS: tl.constexpr):
    WIDTH: tl.constexpr = strips[0].shape[1]
    slots, inside = _first_slots(rows, splits) + splits.own, rows < unit.end
    for strip in tl.static_range(len(strips)):
        columns = strip * WIDTH + tl.arange(0, WIDTH)[None, :]
        at = results.sums + slots[:, None] * HEADS.v_dim + columns
        tl.store(at, strips[strip], inside[:, None] & (columns < HEADS.v_dim))
    tl.store(results.row_maxes + slots, row_max, inside)
    tl.store(results.row_sums + slots, row_sum, inside)


@triton.jit
def merge(results, unit, top, splits, HEADS: tl.constexpr, MERGING: tl.constexpr):
    """Sums the splits of the rows from `top` in a fixed order, so every run gives the same bits."""
    rows, columns = top + tl.arange(0, MERGING.rows), tl.arange(0, MERGING.columns)[None, None, :]
    row_max, row_sum = tl.full([MERGING.rows], NO_MAX, tl.float32), tl.zeros([MERGING.rows], tl.float32)
    sums = tl.zeros([MERGING.rows, MERGING.columns], tl.float32)
    for first in range(0, splits.count, MERGING.splits):
        split = first + tl.arange(0, MERGING.splits)[None, :]
        slots = _first_slots(rows, splits)[:, None] + split
        inside = (rows < unit.end)[:, None] & (split < splits.count)
        # Past the L1 cache, which does not see other SMs' writes.
        at = results.sums + slots[:, :, None] * HEADS.v_dim + columns
        parts = tl.load(at, inside[:, :, None] & (columns < HEADS.v_dim), 0.0, cache_modifier=".cg")
        row_maxes = tl.load(results.row_maxes + slots, inside, NO_MAX, cache_modifier=".cg")
        row_sums = tl.load(results.row_sums + slots, inside, 0.0, cache_modifier=".cg")
        higher = tl.maximum(row_max, tl.max(row_maxes, 1))
        kept, probs = tl.exp2(row_max - higher), tl.exp2(row_maxes - higher[:, None])
        sums = sums * kept[:, None] + tl.sum(parts * probs[:, :, None], 1)
        row_max, row_sum = higher, row_sum * kept + tl.sum(row_sums * probs, 1)
    write_out(results, unit, rows, 0, sums, row_sum, HEADS)
    write_lse(results, unit, rows, row_max, row_sum, HEADS)


@triton.jit
def write_tile(
    results, unit, top, splits, counter, strips, row_max, row_sum, HEADS: tl.constexpr, MERGING: tl.constexpr
):
    """As the output, or as one split of it. With a `counter`, the last split to arrive merges them all."""
    rows = top + tl.arange(0, row_max.shape[0])
    if results.sums is None or splits.count == 1:
        for strip in tl.static_range(len(strips)):
            write_out(results, unit, rows, strip * strips[0].shape[1], strips[strip], row_sum, HEADS)
        write_lse(results, unit, rows, row_max, row_sum, HEADS)
    else:
        _write_split(results, unit, rows, splits, strips, row_max, row_sum, HEADS)
        if counter is not None:
            tl.debug_barrier()  # one thread signals for all
            if tl.atomic_add(counter, 1, sem="acq_rel") == splits.count - 1:
                for first in range(top, tl.minimum(top + row_max.shape[0], unit.end), MERGING.rows):
                    merge(results, unit, first, splits, HEADS, MERGING)
                tl.store(counter, 0)


@triton.jit(do_not_specialize=["q_len", "splits"])
def merge_attention(results, q_len, splits, HEADS: tl.constexpr, MERGING: tl.constexpr):
    tiles = tl.cdiv(q_len * HEADS.group, MERGING.rows)
    unit, top = Unit(tl.program_id(0) // tiles, q_len, q_len * HEADS.group), tl.program_id(0) % tiles * MERGING.rows
    let_later_start()
    wait_for_earlier()
    merge(results, unit, top, even_splits(unit, 0, splits, HEADS), HEADS, MERGING)
