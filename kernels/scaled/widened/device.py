"""Dequantises one MX or NVFP4 operand to bfloat16, all but its tensor scale."""

import triton
import triton.language as tl

from warptune.kernels.common.tile_scheduler import tile_count, work_at
from warptune.kernels.scaled.common.loads import load_scales, load_values, make_tile, rows_of_scales
from warptune.kernels.scaled.common.upcast import apply_scales, as_bfloat16, e2m1, e4m3, e8m0

LINE = tl.constexpr(64)  # bfloat16 values in a cache line


@triton.jit(do_not_specialize=["m", "k"])
def dequantise_operand(
    matrix, expert_stride, scales, routing, out, m, k, LANES: tl.constexpr, TILING: tl.constexpr, LOAD: tl.constexpr
):
    """The grid's second axis is the experts. Each row of `out` is padded with zeros to whole cache lines."""
    REAL: tl.constexpr = tl.float32 if LOAD.interpreted else tl.bfloat16
    lanes, expert = tl.arange(0, LANES), tl.program_id(1).to(tl.int64)
    tiles = tile_count(routing, lanes, m, k, TILING)
    if tl.program_id(0) >= tiles:
        return
    work = work_at(tl.program_id(0), tiles, routing, lanes, m, k, 1, 1, TILING)
    rows = work.top + tl.arange(0, TILING.block_m)[:, None]
    expert_matrix = matrix[0] + expert * expert_stride, matrix[1], matrix[2]
    scale_rows = rows_of_scales(rows, work, routing, lanes, m, LOAD)
    tile = make_tile(expert_matrix, m, rows, rows < work.end, scales, expert, scale_rows, LOAD)

    codes, scale_codes = load_values(tile, work.left, k, LOAD), load_scales(tile, work.left, k, LOAD)
    factors = e8m0(scale_codes, REAL) if LOAD.e8m0 else e4m3(scale_codes, REAL)
    if LOAD.packing == 2:
        values = tl.interleave(e2m1(codes, False, REAL), e2m1(codes, True, REAL))
    else:
        values = e4m3(codes, REAL)
    columns, width = work.left + tl.arange(0, LOAD.load_k)[None, :], tl.cdiv(k, LINE) * LINE
    pointers = out + (expert * m + rows) * width + columns
    tl.store(pointers, as_bfloat16(apply_scales(values, factors)), tile.mask & (columns < width))
