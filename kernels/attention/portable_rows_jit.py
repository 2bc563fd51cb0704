"""The portable attention's rows: where they lie, how they are written, and how their splits are merged.

A unit is one head of keys and values of one sequence. Its rows are its queries in order, each with the whole group of
heads that share those keys.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_wait

from warptune.kernels.attention.base_two import LN_2, NO_PEAK
from warptune.kernels.parts.constants import Constants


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
    """With splits, `sums` is [units, rows, splits, v_dim], and `peaks` and `totals` lack the last axis."""

    out: Strided
    lse: Any
    sums: Any
    peaks: Any
    totals: Any


@triton.jit
def row_pointers(tensor, batch, head, row):
    offset = tl.cast(batch, tl.int64) * tensor.batch_stride + tl.cast(head, tl.int64) * tensor.head_stride
    return tensor.base + 8 * (offset + tl.cast(row, tl.int64) * tensor.row_stride)


@triton.jit
def packed_pointers(tensor, unit, rows, HEADS: tl.constexpr):
    head = unit % HEADS.kv_heads * HEADS.group + rows % HEADS.group
    return row_pointers(tensor, unit // HEADS.kv_heads, head, rows // HEADS.group)


@triton.jit
def write_out(results, unit, rows, left, sums, total, q_len, HEADS: tl.constexpr):
    """`sums` is [rows, columns from `left`], and is yet to be divided by `total`."""
    columns = left + tl.arange(0, sums.shape[1])[None, :]
    values = sums * (1.0 / tl.where(total == 0, 1.0, total))[:, None]
    inside = (rows < q_len * HEADS.group)[:, None] & (columns < HEADS.v_dim)
    tl.store(packed_pointers(results.out, unit, rows, HEADS)[:, None] + columns, values, inside)


@triton.jit
def write_lse(results, unit, rows, peak, total, q_len, HEADS: tl.constexpr):
    if results.lse is not None:
        lse = tl.where(total == 0, float("-inf"), (peak + tl.log2(tl.where(total == 0, 1.0, total))) * LN_2)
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
    peak, total = tl.full([MERGING.rows], NO_PEAK, tl.float32), tl.zeros([MERGING.rows], tl.float32)
    sums = tl.zeros([MERGING.rows, MERGING.columns], tl.float32)
    for first in range(0, splits, MERGING.splits):
        split = first + tl.arange(0, MERGING.splits)[None, :]
        slots = first_slots(unit, rows, q_len, splits, HEADS)[:, None] + split
        inside = (rows < q_len * HEADS.group)[:, None] & (split < splits)
        # Past the L1 cache, which does not see other SMs' writes.
        at = results.sums + slots[:, :, None] * HEADS.v_dim + columns
        parts = tl.load(at, inside[:, :, None] & (columns < HEADS.v_dim), 0.0, cache_modifier=".cg")
        peaks = tl.load(results.peaks + slots, inside, NO_PEAK, cache_modifier=".cg")
        totals = tl.load(results.totals + slots, inside, 0.0, cache_modifier=".cg")
        higher = tl.maximum(peak, tl.max(peaks, 1))
        kept, weights = tl.exp2(peak - higher), tl.exp2(peaks - higher[:, None])
        sums = sums * kept[:, None] + tl.sum(parts * weights[:, :, None], 1)
        peak, total = higher, total * kept + tl.sum(totals * weights, 1)
    write_out(results, unit, rows, 0, sums, total, q_len, HEADS)
    write_lse(results, unit, rows, peak, total, q_len, HEADS)


@triton.jit(do_not_specialize=["q_len", "splits"])
def merge_attention(results, q_len, splits, HEADS: tl.constexpr, MERGING: tl.constexpr, EARLY: tl.constexpr):
    """With `EARLY` it is launched while the splits still run, which hides its start."""
    tiles = tl.cdiv(q_len * HEADS.group, MERGING.rows)
    unit, top = tl.program_id(0) // tiles, tl.program_id(0) % tiles * MERGING.rows
    if EARLY:
        gdc_wait()
    merge(results, unit, top, q_len, splits, HEADS, MERGING)
