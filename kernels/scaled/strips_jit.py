"""Loads a strip of an operand's rows and their scales by pointers, in plain Triton."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from warptune.kernels.parts.addressing import addressed
from warptune.kernels.parts.constants import Constants
from warptune.kernels.parts.experts import blocks_before


@dataclass(frozen=True)
class Loading(Constants):
    """What the plan of a kernel that loads strips starts with."""

    lanes: int
    packing: int
    scale_k: int  # values along K that share a scale; 0 for a whole row, or for no scale
    load_k: int  # values along K in one load
    e8m0: bool
    swizzled: bool
    ragged_k: bool
    interpreted: bool


class Scales(NamedTuple):
    """With a row for each of the operand's. Swizzled ones have `rows` in all, and `row_stride` padded columns."""

    base: Any
    expert_stride: Any
    row_stride: Any
    column_stride: Any
    rows: Any


class Strip(NamedTuple):
    """One operand's rows of a tile. `scales` points to each row's first scale."""

    matrix: Any
    height: Any
    rows: Any
    inside: Any
    scales: Any
    scale_stride: Any


@triton.jit
def rows_of_scales(rows, work, routing, lanes, m, PLAN: tl.constexpr):
    """In swizzled scales each expert's rows start a new tile."""
    if routing is not None and PLAN.swizzled:
        rows += blocks_before(work.expert, routing, lanes, m, 128) * 128 - work.start
    return rows


@triton.jit
def strip_of(matrix, height, rows, inside, scales, expert, scale_rows, PLAN: tl.constexpr):
    if scales is None:
        return Strip(matrix, height, rows, inside, 0, 0)
    else:
        base, wide = scales.base + tl.cast(expert, tl.int64) * scales.expert_stride, scale_rows.to(tl.int64)
        if PLAN.swizzled:
            first = base + wide // 128 * 128 * scales.row_stride + wide % 32 * 16 + wide % 128 // 32 * 4
            inside &= scale_rows < scales.rows  # only offsets that are out of order lead past the end
        else:
            first = base + wide * scales.row_stride
        return Strip(matrix, height, rows, inside, first, scales.column_stride)


@triton.jit
def values_of(strip, depth, k, ACCESS: tl.constexpr, PLAN: tl.constexpr):
    columns = depth // PLAN.packing + tl.arange(0, PLAN.load_k // PLAN.packing)[None, :]
    pointers, in_height, in_k = addressed(strip.matrix, strip.rows, columns, strip.height, k // PLAN.packing, ACCESS)
    # Transposed rows load as vectors only under a mask that is known to change at whole vectors.
    inside = in_height if ACCESS.transposed else strip.inside
    return tl.load(pointers, inside & in_k if PLAN.ragged_k else inside, 0.0)


@triton.jit
def float_scales_of(strip, depth, k, PLAN: tl.constexpr):
    """A column, or one number if the tile's rows share it."""
    pointers = strip.scales + tl.cast(depth // PLAN.scale_k, tl.int64) * strip.scale_stride
    return tl.load(pointers, strip.inside & (depth < k) if len(pointers.shape) > 0 else depth < k, 0.0)


@triton.jit
def byte_scales_of(strip, depth, k, PLAN: tl.constexpr):
    COUNT: tl.constexpr = PLAN.load_k // PLAN.scale_k
    columns, width = depth // PLAN.load_k * COUNT + tl.arange(0, COUNT)[None, :], tl.cdiv(k, PLAN.scale_k)
    if PLAN.swizzled:
        # Four at a time, with the padding, which may hold NaN.
        pointers = strip.scales + (columns // 4 * 512 + columns % 4)
        codes = tl.load(pointers, strip.inside & (columns < tl.cdiv(width, 4) * 4), 0)
        return tl.where(columns < width, codes, 0) if PLAN.ragged_k else codes
    else:
        inside = strip.inside & (columns < width) if PLAN.ragged_k else strip.inside
        return tl.load(strip.scales + columns.to(tl.int64) * strip.scale_stride, inside, 0)
