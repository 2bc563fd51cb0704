"""Dequantises one MX or NVFP4 operand to bfloat16, all but its tensor scale."""

from dataclasses import dataclass

import triton
import triton.language as tl

from warptune.kernels.common.constants import Constants
from warptune.kernels.common.tile_scheduler import Tiling, tile_count, work_at
from warptune.kernels.scaled.common.loads import LoadPlan, load_byte_scales, load_values, make_tile, rows_of_scales
from warptune.kernels.scaled.common.upcast import apply_scales, as_bfloat16, e2m1, e4m3, e8m0

LINE = tl.constexpr(64)  # bfloat16 values in a cache line


@dataclass(frozen=True)
class Plan(Constants):
    tiling: Tiling  # of the operand, with k along its columns
    load: LoadPlan
    lanes: int
    interpreted: bool


@triton.jit(do_not_specialize=["height", "k"])
def dequantise_operand(matrix, expert_stride, scales, routing, out, height, k, PLAN: tl.constexpr):
    """The grid's second axis is the stack of weights. Each row of `out` is padded with zeros to whole lines."""
    REAL: tl.constexpr = tl.float32 if PLAN.interpreted else tl.bfloat16
    lanes, expert = tl.arange(0, PLAN.lanes), tl.program_id(1).to(tl.int64)
    tiles = tile_count(routing, lanes, height, k, PLAN.tiling)
    if tl.program_id(0) >= tiles:
        return
    work = work_at(tl.program_id(0), tiles, routing, lanes, height, k, 1, 1, PLAN.tiling)
    rows = work.top + tl.arange(0, PLAN.tiling.block_m)[:, None]
    expert_matrix = matrix[0] + expert * expert_stride, matrix[1], matrix[2]
    scale_rows = rows_of_scales(rows, work, routing, lanes, height, PLAN.load)
    tile = make_tile(expert_matrix, height, rows, rows < work.end, scales, expert, scale_rows, PLAN.load)

    codes, scale_codes = load_values(tile, work.left, k, PLAN.load), load_byte_scales(tile, work.left, k, PLAN.load)
    factors = e8m0(scale_codes, REAL) if PLAN.load.e8m0 else e4m3(scale_codes, REAL)
    if PLAN.load.packing == 2:
        values = tl.interleave(e2m1(codes, False, REAL), e2m1(codes, True, REAL))
    else:
        values = e4m3(codes, REAL)
    columns, width = work.left + tl.arange(0, PLAN.load.load_k)[None, :], tl.cdiv(k, LINE) * LINE
    pointers = out + (expert * height + rows) * width + columns
    tl.store(pointers, as_bfloat16(apply_scales(values, factors)), tile.mask & (columns < width))
