"""The portable scaled and grouped matmul, in plain Triton."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from warptune.kernels.parts.addressing import Access, addressed
from warptune.kernels.parts.constants import Constants
from warptune.kernels.parts.experts import blocks_before, located, tile_count
from warptune.kernels.parts.tiles import Tiling, steps_of_work
from warptune.kernels.parts.writer import Writing, plain_axes, write_tile
from warptune.kernels.scaled.portable_decoding_jit import e2m1, e4m3, e8m0, times_scales


@dataclass(frozen=True)
class Plan(Constants):
    """All that is fixed when the kernel is built."""

    tiling: Tiling
    writing: Writing
    a: Access
    b: Access
    lanes: int
    packing: int
    scale_k: int  # values along K that share a scale; 0 for a whole row, or for no scale
    scale_n: int
    dot_k: int  # a step is several products where it is wider than a float scale's block
    microscaled: bool
    e8m0: bool
    swizzled: bool
    scaled_dot: bool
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
def _strip(matrix, height, rows, inside, scales, expert, scale_rows, PLAN: tl.constexpr):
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
def _values(strip, depth, k, ACCESS: tl.constexpr, PLAN: tl.constexpr):
    columns = depth // PLAN.packing + tl.arange(0, PLAN.dot_k // PLAN.packing)[None, :]
    pointers, in_height, in_k = addressed(strip.matrix, strip.rows, columns, strip.height, k // PLAN.packing, ACCESS)
    # Transposed rows load as vectors only under a mask that is known to change at whole vectors.
    inside = in_height if ACCESS.transposed else strip.inside
    return tl.load(pointers, inside & in_k if PLAN.ragged_k else inside, 0.0)


@triton.jit
def _float_scales(strip, depth, k, PLAN: tl.constexpr):
    """A column, or one number if the tile's rows share it."""
    pointers = strip.scales + tl.cast(depth // PLAN.scale_k, tl.int64) * strip.scale_stride
    return tl.load(pointers, strip.inside & (depth < k) if len(pointers.shape) > 0 else depth < k, 0.0)


@triton.jit
def _byte_scales(strip, depth, k, PLAN: tl.constexpr):
    COUNT: tl.constexpr = PLAN.dot_k // PLAN.scale_k
    columns, width = depth // PLAN.dot_k * COUNT + tl.arange(0, COUNT)[None, :], tl.cdiv(k, PLAN.scale_k)
    if PLAN.swizzled:
        # Four at a time, with the padding, which may hold NaN.
        pointers = strip.scales + (columns // 4 * 512 + columns % 4)
        codes = tl.load(pointers, strip.inside & (columns < tl.cdiv(width, 4) * 4), 0)
        return tl.where(columns < width, codes, 0) if PLAN.ragged_k else codes
    else:
        inside = strip.inside & (columns < width) if PLAN.ragged_k else strip.inside
        return tl.load(strip.scales + columns.to(tl.int64) * strip.scale_stride, inside, 0)


@triton.jit
def _microscaled_product(a, a_scales, b, b_scales, total, REAL: tl.constexpr, PLAN: tl.constexpr):
    if PLAN.scaled_dot:
        ELEMENT: tl.constexpr = "e2m1" if PLAN.packing == 2 else "e4m3"
        if not PLAN.e8m0:
            a_scales, b_scales = a_scales.to(tl.float8e4nv, bitcast=True), b_scales.to(tl.float8e4nv, bitcast=True)
        total = tl.dot_scaled(a, a_scales, ELEMENT, b.T, b_scales, ELEMENT, total)
    else:
        a_factors = e8m0(a_scales, REAL) if PLAN.e8m0 else e4m3(a_scales, REAL)
        b_factors = e8m0(b_scales, REAL) if PLAN.e8m0 else e4m3(b_scales, REAL)
        # The order along K is free, so the bytes' low and high halves are two products, and nothing is interleaved.
        for half in tl.static_range(PLAN.packing):
            a_values = e2m1(a, half, REAL) if PLAN.packing == 2 else e4m3(a, REAL)
            b_values = e2m1(b, half, REAL) if PLAN.packing == 2 else e4m3(b, REAL)
            total = tl.dot(times_scales(a_values, a_factors), times_scales(b_values, b_factors).T, total)
    return total


@triton.jit
def _accumulated(total, a_strip, b_strip, depth, k, PLAN: tl.constexpr):
    REAL: tl.constexpr = tl.float32 if PLAN.interpreted else tl.bfloat16
    a, b = _values(a_strip, depth, k, PLAN.a, PLAN), _values(b_strip, depth, k, PLAN.b, PLAN)
    if PLAN.microscaled:
        a_scales, b_scales = _byte_scales(a_strip, depth, k, PLAN), _byte_scales(b_strip, depth, k, PLAN)
        total = _microscaled_product(a, a_scales, b, b_scales, total, REAL, PLAN)
    else:
        if a.dtype == tl.uint8:
            a, b = e4m3(a, REAL), e4m3(b, REAL)
        elif PLAN.interpreted:
            a, b = a.to(REAL), b.to(REAL)
        if PLAN.scale_k > 0:
            factors = _float_scales(a_strip, depth, k, PLAN)
            b_factors = _float_scales(b_strip, depth, k, PLAN)
            total += tl.dot(a, b.T) * (factors * (b_factors.T if len(b_factors.shape) > 0 else b_factors))
        elif a.dtype == tl.float8e4nv:
            # Hopper's fp8 units drop low bits, so their sums go into float32 at short intervals.
            total = tl.dot(a, b.T, total, max_num_imprecise_acc=min(PLAN.dot_k, 128))
        else:
            total = tl.dot(a, b.T, total)
    return total


# Sizes are not specialised on, so that problems share builds.
@triton.jit(do_not_specialize=["m", "n", "k", "group"])
def portable_scaled_matmul(
    a, b, expert_stride, a_scales, b_scales, tensor_scales, routing, out, finishing, m, n, k, group, PLAN: tl.constexpr
):
    TILING: tl.constexpr = PLAN.tiling
    lanes = tl.arange(0, PLAN.lanes)
    tiles = tile_count(routing, lanes, m, n, TILING)
    # The grid is large enough for any routing.
    if tl.program_id(0) >= tiles * TILING.splits:
        return
    work = located(tl.program_id(0), tiles, routing, lanes, m, n, k, group, TILING)

    rows = work.top + tl.arange(0, TILING.block_m)[:, None]
    scale_rows = rows
    if routing is not None and PLAN.swizzled:
        scale_rows += blocks_before(work.expert, routing, lanes, m, 128) * 128 - work.start
    a_strip = _strip(a, m, rows, rows < work.end, a_scales, 0, scale_rows, PLAN)
    columns = work.left + tl.arange(0, TILING.block_n)[:, None]
    weights = b[0] + tl.cast(work.expert, tl.int64) * expert_stride, b[1], b[2]
    scale_columns = (work.left if TILING.block_n <= PLAN.scale_n else columns) // PLAN.scale_n
    b_strip = _strip(weights, n, columns, columns < n, b_scales, work.expert, scale_columns, PLAN)

    total = tl.zeros((TILING.block_m, TILING.block_n), tl.float32)
    for step in range(steps_of_work(k, TILING)):
        for part in tl.static_range(TILING.step_k // PLAN.dot_k):
            depth = work.depth + step * TILING.step_k + part * PLAN.dot_k
            total = _accumulated(total, a_strip, b_strip, depth, k, PLAN)
    if a_scales is not None and PLAN.scale_k == 0:
        total *= tl.load(a_strip.scales, a_strip.inside, 0.0) * tl.load(b_strip.scales, b_strip.inside, 0.0).T
    if tensor_scales is not None:
        a_scale, a_stride, b_scale, b_stride = tensor_scales
        total *= tl.load(a_scale + work.expert * a_stride) * tl.load(b_scale + work.expert * b_stride)
    place = work.top, work.left, work.end, n, work.tile, work.split
    write_tile((total,), place, out, finishing, None, plain_axes, None, PLAN.writing)
