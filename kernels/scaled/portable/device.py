"""The portable scaled and grouped matmul, in plain Triton."""

from dataclasses import dataclass

import triton
import triton.language as tl

from warptune.kernels.common.addressing import Access
from warptune.kernels.common.epilogue import EpiloguePlan, plain_axes, store_tile
from warptune.kernels.common.tile_scheduler import Tiling, steps_of_work, tile_count, work_at
from warptune.kernels.scaled.common.strips import (
    Loading,
    byte_scales_of,
    float_scales_of,
    rows_of_scales,
    strip_of,
    values_of,
)
from warptune.kernels.scaled.common.upcast import e2m1, e4m3, e8m0, tensor_factor, times_scales


@dataclass(frozen=True)
class Plan(Loading):
    """All that is fixed when the kernel is built."""

    tiling: Tiling
    epilogue: EpiloguePlan
    a: Access
    b: Access
    scale_n: int
    microscaled: bool
    scaled_dot: bool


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
    a, b = values_of(a_strip, depth, k, PLAN.a, PLAN), values_of(b_strip, depth, k, PLAN.b, PLAN)
    if PLAN.microscaled:
        a_scales, b_scales = byte_scales_of(a_strip, depth, k, PLAN), byte_scales_of(b_strip, depth, k, PLAN)
        total = _microscaled_product(a, a_scales, b, b_scales, total, REAL, PLAN)
    else:
        if a.dtype == tl.uint8:
            a, b = e4m3(a, REAL), e4m3(b, REAL)
        elif PLAN.interpreted:
            a, b = a.to(REAL), b.to(REAL)
        if PLAN.scale_k > 0:
            factors = float_scales_of(a_strip, depth, k, PLAN)
            b_factors = float_scales_of(b_strip, depth, k, PLAN)
            total += tl.dot(a, b.T) * (factors * (b_factors.T if len(b_factors.shape) > 0 else b_factors))
        elif a.dtype == tl.float8e4nv:
            # Hopper's fp8 units drop low bits, so their sums go into float32 at short intervals.
            total = tl.dot(a, b.T, total, max_num_imprecise_acc=min(PLAN.load_k, 128))
        else:
            total = tl.dot(a, b.T, total)
    return total


# Sizes are not specialised on, so that problems share builds.
@triton.jit(do_not_specialize=["m", "n", "k", "group"])
def portable_scaled_matmul(
    a, b, expert_stride, a_scales, b_scales, tensor_scales, routing, out, epi_args, m, n, k, group, PLAN: tl.constexpr
):
    TILING: tl.constexpr = PLAN.tiling
    lanes = tl.arange(0, PLAN.lanes)
    tiles = tile_count(routing, lanes, m, n, TILING)
    # The grid is large enough for any routing.
    if tl.program_id(0) >= tiles * TILING.splits:
        return
    work = work_at(tl.program_id(0), tiles, routing, lanes, m, n, k, group, TILING)

    rows = work.top + tl.arange(0, TILING.block_m)[:, None]
    scale_rows = rows_of_scales(rows, work, routing, lanes, m, PLAN)
    a_strip = strip_of(a, m, rows, rows < work.end, a_scales, 0, scale_rows, PLAN)
    columns = work.left + tl.arange(0, TILING.block_n)[:, None]
    weights = b[0] + tl.cast(work.expert, tl.int64) * expert_stride, b[1], b[2]
    scale_columns = (work.left if TILING.block_n <= PLAN.scale_n else columns) // PLAN.scale_n
    b_strip = strip_of(weights, n, columns, columns < n, b_scales, work.expert, scale_columns, PLAN)

    total = tl.zeros((TILING.block_m, TILING.block_n), tl.float32)
    for step in range(steps_of_work(k, TILING)):
        for part in tl.static_range(TILING.step_k // PLAN.load_k):
            depth = work.depth + step * TILING.step_k + part * PLAN.load_k
            total = _accumulated(total, a_strip, b_strip, depth, k, PLAN)
    if a_scales is not None and PLAN.scale_k == 0:
        total *= tl.load(a_strip.scales, a_strip.inside, 0.0) * tl.load(b_strip.scales, b_strip.inside, 0.0).T
    if tensor_scales is not None:
        total *= tensor_factor(tensor_scales, work.expert)
    place = work.top, work.left, work.end, n, work.tile, work.split
    store_tile((total,), place, out, epi_args, None, plain_axes, None, PLAN.epilogue)
