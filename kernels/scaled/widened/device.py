"""One MX or NVFP4 operand times its block scales, written out in bfloat16."""

from dataclasses import dataclass

import triton
import triton.language as tl

from warptune.kernels.common.addressing import Access
from warptune.kernels.common.tile_scheduler import Tiling, tile_count, work_at
from warptune.kernels.scaled.common.strips import Loading, byte_scales_of, rows_of_scales, strip_of, values_of
from warptune.kernels.scaled.common.upcast import as_bfloat16, e2m1, e4m3, e8m0, times_scales

LINE = tl.constexpr(64)  # bfloat16 values in a cache line


@dataclass(frozen=True)
class Plan(Loading):
    tiling: Tiling  # of the operand, with k along its columns
    access: Access


@triton.jit(do_not_specialize=["height", "k"])
def widen(matrix, expert_stride, scales, routing, wide, height, k, PLAN: tl.constexpr):
    """The grid's second axis is the stack of weights. Each row of `wide` is padded with zeros to whole lines."""
    REAL: tl.constexpr = tl.float32 if PLAN.interpreted else tl.bfloat16
    lanes, stacked = tl.arange(0, PLAN.lanes), tl.program_id(1).to(tl.int64)
    tiles = tile_count(routing, lanes, height, k, PLAN.tiling)
    if tl.program_id(0) >= tiles:
        return
    work = work_at(tl.program_id(0), tiles, routing, lanes, height, k, 1, 1, PLAN.tiling)
    rows = work.top + tl.arange(0, PLAN.tiling.block_m)[:, None]
    own = matrix[0] + stacked * expert_stride, matrix[1], matrix[2]
    scale_rows = rows_of_scales(rows, work, routing, lanes, height, PLAN)
    strip = strip_of(own, height, rows, rows < work.end, scales, stacked, scale_rows, PLAN)

    codes, scale_codes = (
        values_of(strip, work.left, k, PLAN.access, PLAN),
        byte_scales_of(strip, work.left, k, PLAN),
    )
    factors = e8m0(scale_codes, REAL) if PLAN.e8m0 else e4m3(scale_codes, REAL)
    if PLAN.packing == 2:
        values = tl.interleave(e2m1(codes, False, REAL), e2m1(codes, True, REAL))
    else:
        values = e4m3(codes, REAL)
    columns, width = work.left + tl.arange(0, PLAN.load_k)[None, :], tl.cdiv(k, LINE) * LINE
    pointers = wide + (stacked * height + rows) * width + columns
    tl.store(pointers, as_bfloat16(times_scales(values, factors)), strip.inside & (columns < width))
