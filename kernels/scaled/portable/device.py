"""The portable scaled and grouped matmul, in plain Triton."""

from dataclasses import dataclass

import triton
import triton.language as tl

from warptune.kernels.common.constants import Constants
from warptune.kernels.common.epilogue import EpiloguePlan, plain_axes, store_tile
from warptune.kernels.common.tile_scheduler import Tiling, steps_of_work, tile_count, work_at
from warptune.kernels.scaled.common.loads import LoadPlan, load_scales, load_values, make_tile, rows_of_scales
from warptune.kernels.scaled.common.packed import PackedPlan, load_packed, make_packed_tile, widened
from warptune.kernels.scaled.common.upcast import apply_scales, e2m1, e4m3, e8m0, load_tensor_scale


@dataclass(frozen=True)
class Plan(Constants):
    tiling: Tiling
    epilogue: EpiloguePlan
    a: LoadPlan
    b: LoadPlan | PackedPlan
    lanes: int
    scaled_dot: bool
    weight_only: bool


@triton.jit
def _microscaled_dot(a, a_scales, b, b_scales, acc, REAL: tl.constexpr, PLAN: tl.constexpr):
    if PLAN.scaled_dot:
        A: tl.constexpr = "e2m1" if PLAN.a.packing == 2 else "e4m3"
        B: tl.constexpr = "e2m1" if PLAN.b.packing == 2 else "e4m3"
        a_scales = a_scales if PLAN.a.e8m0 else a_scales.to(tl.float8e4nv, bitcast=True)
        b_scales = b_scales if PLAN.b.e8m0 else b_scales.to(tl.float8e4nv, bitcast=True)
        acc = tl.dot_scaled(a, a_scales, A, b.T, b_scales, B, acc)
    else:
        a_factors = e8m0(a_scales, REAL) if PLAN.a.e8m0 else e4m3(a_scales, REAL)
        b_factors = e8m0(b_scales, REAL) if PLAN.b.e8m0 else e4m3(b_scales, REAL)
        # The order along K is free, so the bytes' low and high halves are two products, and nothing is interleaved.
        for half in tl.static_range(PLAN.a.packing):
            a_values = e2m1(a, half, REAL) if PLAN.a.packing == 2 else e4m3(a, REAL)
            b_values = e2m1(b, half, REAL) if PLAN.b.packing == 2 else e4m3(b, REAL)
            acc = tl.dot(apply_scales(a_values, a_factors), apply_scales(b_values, b_factors).T, acc)
    return acc


@triton.jit
def _mainloop_step(acc, a_tile, b_tile, depth, k, PLAN: tl.constexpr):
    REAL: tl.constexpr = tl.float32 if PLAN.a.interpreted else tl.bfloat16
    a, b = load_values(a_tile, depth, k, PLAN.a), load_values(b_tile, depth, k, PLAN.b)
    if PLAN.b.microscaled:
        a_scales, b_scales = load_scales(a_tile, depth, k, PLAN.a), load_scales(b_tile, depth, k, PLAN.b)
        acc = _microscaled_dot(a, a_scales, b, b_scales, acc, REAL, PLAN)
    else:
        if a.dtype == tl.uint8:
            a, b = e4m3(a, REAL), e4m3(b, REAL)
        elif PLAN.a.interpreted:
            a, b = a.to(REAL), b.to(REAL)
        if PLAN.b.block_k > 0:
            a_factors, b_factors = load_scales(a_tile, depth, k, PLAN.a), load_scales(b_tile, depth, k, PLAN.b)
            acc += tl.dot(a, b.T) * (a_factors * (b_factors.T if len(b_factors.shape) > 0 else b_factors))
        elif a.dtype == tl.float8e4nv:
            # Hopper's FP8 MMA drops low bits, so its partial sums are promoted to float32 at short intervals.
            acc = tl.dot(a, b.T, acc, max_num_imprecise_acc=min(PLAN.a.load_k, 128))
        else:
            acc = tl.dot(a, b.T, acc)
    return acc


@triton.jit
def _weight_only_step(acc, a_tile, b_tile, depth, k, PLAN: tl.constexpr):
    a = load_values(a_tile, depth, k, PLAN.a)
    b = load_packed(b_tile, depth, k, a.dtype, PLAN.b)
    return tl.dot(widened(a) if PLAN.a.interpreted else a, b.T, acc)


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
    scale_rows = rows_of_scales(rows, work, routing, lanes, m, PLAN.a)
    a_tile = make_tile(a, m, rows, rows < work.end, a_scales, 0, scale_rows, PLAN.a)
    columns = work.left + tl.arange(0, TILING.block_n)[:, None]
    if PLAN.weight_only:
        b_tile = make_packed_tile(b, n, k, columns, work.expert)
    else:
        weights = b[0] + tl.cast(work.expert, tl.int64) * expert_stride, b[1], b[2]
        scale_columns = (work.left if TILING.block_n <= PLAN.b.block_rows else columns) // PLAN.b.block_rows
        b_tile = make_tile(weights, n, columns, columns < n, b_scales, work.expert, scale_columns, PLAN.b)

    acc = tl.zeros((TILING.block_m, TILING.block_n), tl.float32)
    for step in range(steps_of_work(k, TILING)):
        for part in tl.static_range(TILING.step_k // PLAN.a.load_k):
            depth = work.depth + step * TILING.step_k + part * PLAN.a.load_k
            if PLAN.weight_only:
                acc = _weight_only_step(acc, a_tile, b_tile, depth, k, PLAN)
            else:
                acc = _mainloop_step(acc, a_tile, b_tile, depth, k, PLAN)
    if a_scales is not None and PLAN.b.block_k == 0:
        acc *= tl.load(a_tile.scales, a_tile.mask, 0.0) * tl.load(b_tile.scales, b_tile.mask, 0.0).T
    if tensor_scales is not None:
        acc *= load_tensor_scale(tensor_scales, work.expert)
    place = work.top, work.left, work.end, n, work.tile, work.split
    store_tile((acc,), place, out, epi_args, None, plain_axes, None, PLAN.epilogue)
