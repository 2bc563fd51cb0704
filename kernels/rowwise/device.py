"""`rms_norm` and `quantise` in plain Triton: one kernel that reads rows, transforms them and writes them.

A program holds a span of its rows in registers, as a tuple of chunks. Their number need be no power of two, so a row
of 5,120 or 7,168 wastes no lanes. A norm or a row's scale needs the whole row. If that is longer than a span, the
program streams it once for each such statistic and once more to write it.

What is fused before quantising is rounded to the input's type, as if it had been an op of its own.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from warptune.kernels.common.activations import silu
from warptune.kernels.common.addressing import only_if
from warptune.kernels.common.constants import Constants
from warptune.kernels.common.dependent_launch import let_later_start, wait_for_earlier
from warptune.kernels.rowwise.common.conversions import absmax, bits, larger, narrowed, rounded, widened
from warptune.kernels.rowwise.common.encoding import encoded, finite_part, tensor_scale_of


@dataclass(frozen=True)
class Plan(Constants):
    block_m: int
    block_k: int
    chunks: int
    streams: bool
    whole_chunks: int  # of each span, those that never pass the end of a row
    alignment: int  # a power of two that divides k and the rows' strides
    fused: str
    interpreted: bool
    has_ptx: bool  # that of sm_90
    # The rest is for quantising.
    element: str = ""
    largest: float = 0.0
    scale: str = ""
    scale_block: int = 0  # 0 for a whole row
    scale_layout: str = ""  # rows, columns or tiles
    lanes: int = 0  # for the experts
    measures: bool = False  # only finds the tensor's largest magnitude


class Pointers(NamedTuple):
    x: Any
    residual: Any
    weight: Any
    offsets: Any
    out: Any
    scale: Any
    tensor_scale: Any
    summed: Any
    largest: Any


class _Rows(NamedTuple):
    """A program's rows as a column, and what addresses them."""

    index: Any
    read: Any  # Past the last row, that row again: such loads need no mask.
    inside: Any
    routed: Any  # those before the last offset, where the rows share a tensor scale; else `inside`
    k: Any
    x_stride: Any
    residual_stride: Any


@triton.jit
def _load_columns(starts, columns, k):
    return tl.load(starts + columns) if k is None else tl.load(starts + columns, columns < k, 0.0)


@triton.jit
def _load(starts, left, k, PLAN: tl.constexpr):
    """A chunk of the rows that begin at `starts`, with zeros past `k`, if that is given.

    A thread gets as many neighbours as its widest access has, which with 4-bit codes is a load. Several loads make that
    16 values, so that fewer threads work out each scale.
    """
    if PLAN.element == "e2m1" and PLAN.alignment >= 8:
        RUN: tl.constexpr = 128 // starts.dtype.element_ty.primitive_bitwidth
        places = tl.arange(0, PLAN.block_k // 16 * RUN)
        columns = left + tl.multiple_of(tl.max_contiguous(places // RUN * 16 + places % RUN, RUN), RUN)[None, :]
        runs = ()  # type: tuple[Any, ...]
        for run in tl.static_range(16 // RUN):  # Joined in 16 bits, they would be paired anew.
            runs += (widened(_load_columns(starts, columns + run * RUN, k), PLAN),)
        if RUN == 4:
            runs = tl.join(runs[0], runs[2]), tl.join(runs[1], runs[3])
        joined = tl.join(runs[0], runs[1]).reshape(PLAN.block_m, PLAN.block_k // 16, RUN, 16 // RUN)
        return joined.trans(0, 1, 3, 2).reshape(PLAN.block_m, PLAN.block_k)
    else:
        return _load_columns(starts, left + tl.arange(0, PLAN.block_k)[None, :], k)


@triton.jit
def _load_chunk(at, rows, left, k, PLAN: tl.constexpr):
    parts = (_load(at.x + rows.read * rows.x_stride, left, k, PLAN),)
    if PLAN.fused == "swiglu":
        parts += (_load(at.x + rows.read * rows.x_stride + rows.k, left, k, PLAN),)
    if at.residual is not None:
        parts += (_load(at.residual + rows.read * rows.residual_stride, left, k, PLAN),)
    if at.weight is not None:  # for each row, or threads would exchange them through shared memory
        parts += (_load(at.weight + tl.zeros_like(rows.read), left, k, PLAN),)
    return parts


@triton.jit
def _load_span(at, rows, start, WRITES_SUM: tl.constexpr, PLAN: tl.constexpr):
    """In float32, with SwiGLU or the residual applied, and the weights beside it. All loads come before any store."""
    loaded = ()
    for chunk in tl.static_range(PLAN.chunks):
        left = start + chunk * PLAN.block_k
        loaded += (_load_chunk(at, rows, left, None if chunk < PLAN.whole_chunks else rows.k, PLAN),)
    span, weights = (), ()
    for chunk in tl.static_range(PLAN.chunks):
        values = widened(loaded[chunk][0], PLAN)
        if PLAN.fused == "swiglu":
            values = silu(values, None, None, None, None) * widened(loaded[chunk][1], PLAN)
            values = rounded(values, at.x.dtype.element_ty, PLAN)
        if at.residual is not None:
            summed = narrowed(values + widened(loaded[chunk][1], PLAN), at.x.dtype.element_ty, PLAN)
            if WRITES_SUM:
                _store(at.summed, summed, rows, start + chunk * PLAN.block_k, 1)
            values = widened(summed, PLAN)
        if at.weight is not None:
            weights += (loaded[chunk][len(loaded[chunk]) - 1],)
        span += (values,)
    return span, weights


@triton.jit
def _store(matrix, values, rows, start, PACKING: tl.constexpr):
    columns, width = start // PACKING + tl.arange(0, values.shape[1]), rows.k // PACKING
    if PACKING == 8:  # Wider stores would have threads exchange their words of 4-bit codes.
        columns, matrix = tl.max_contiguous(columns, 2), matrix.to(tl.pointer_type(tl.uint32))
    tl.store(matrix + rows.index * width + columns[None, :], values, rows.inside & (columns < width)[None, :])


@triton.jit
def _squares(span, PLAN: tl.constexpr):
    total = span[0] * span[0]
    for chunk in tl.static_range(1, PLAN.chunks):
        total += span[chunk] * span[chunk]
    return total


@triton.jit
def _normalised(span, weights, inverse_rms, weight_offset, at, PLAN: tl.constexpr):
    if PLAN.fused == "rms_norm":
        result = ()
        for chunk in tl.static_range(PLAN.chunks):
            factors = inverse_rms
            if at.weight is not None:  # one fused multiply-add
                factors = widened(weights[chunk], PLAN) * inverse_rms + weight_offset * inverse_rms
            values = span[chunk] * factors
            result += (values if at.scale is None else rounded(values, at.x.dtype.element_ty, PLAN),)
        return result
    else:
        return span


@triton.jit
def _magnitudes(span, PLAN: tl.constexpr):
    largest = tl.abs(span[0])
    for chunk in tl.static_range(1, PLAN.chunks):
        largest = larger(largest, tl.abs(span[chunk]))
    return largest


@triton.jit
def _scale_rows(at, rows, m, experts, PLAN: tl.constexpr):
    """Where each expert's rows start a new tile, a row moves down by the padding of the experts before it."""
    if at.offsets is not None and PLAN.scale_layout == "tiles":
        lanes = tl.arange(0, PLAN.lanes)[None, :]
        ends = tl.load(at.offsets + lanes, lanes < experts, m)
        starts = tl.load(at.offsets + lanes - 1, (lanes > 0) & (lanes < experts), 0)
        return rows.index + tl.sum(tl.where(ends <= rows.index, (starts - ends) & 127, 0), 1)[:, None]
    else:
        return rows.index


@triton.jit
def _store_scales(at, scales, rows, start, places, height, PLAN: tl.constexpr):
    """`places` are the rows among the scales' `height`, which counts their padding."""
    columns = start // PLAN.scale_block + tl.arange(0, scales.shape[1])[None, :]
    width = tl.cdiv(rows.k, PLAN.scale_block)
    if PLAN.scale_layout == "tiles":
        tiles, row = tl.cdiv(width, 4), places.to(tl.int32)
        pointers = at.scale + (places >> 7) * tiles * 512 + ((row & 31) * 4 + (row >> 5 & 3)) * 4
        written = rows.inside & (places < height) & (columns < tiles * 4)
        tl.store(pointers + (columns // 4 * 512 + columns % 4), tl.where(columns < width, scales, 0), written)
    elif PLAN.scale_layout == "columns":
        tl.store(at.scale + columns.to(tl.int64) * height + places, scales, rows.inside & (columns < width))
    else:
        tl.store(at.scale + places * width + columns, scales, rows.inside & (columns < width))


@triton.jit
def _pad_last_tiles(scale, m, k, start, end, PLAN: tl.constexpr):
    """Zeroes the rows past m of the tiles that have the scales of these columns. A row of a tile is one word."""
    VALUES: tl.constexpr = 4 * PLAN.scale_block
    word, stop = tl.arange(0, 128)[None, :], tl.cdiv(tl.minimum(end, k), VALUES)
    words = scale.to(tl.pointer_type(tl.int32)) + (m // 128).to(tl.int64) * tl.cdiv(k, VALUES) * 128 + word
    for first in range(start // VALUES, stop, 8):
        tile = first + tl.arange(0, 8)[:, None]
        tl.store(words + tile * 128, 0, (tile < stop) & (word % 4 * 32 + word // 4 >= m % 128))


@triton.jit
def _write_span(at, span, rows, start, row_amax, tensor_scale, places, height, PLAN: tl.constexpr):
    SIZE: tl.constexpr = PLAN.scale_block if PLAN.scale_block else PLAN.block_k
    largest = tl.zeros((PLAN.block_m, PLAN.block_k // SIZE), tl.float32)
    scales = ()  # type: tuple[Any, ...]
    for chunk in tl.static_range(PLAN.chunks):
        left = start + chunk * PLAN.block_k
        if at.scale is None:
            _store(at.out, narrowed(span[chunk], at.x.dtype.element_ty, PLAN), rows, left, 1)
        else:
            blocks = span[chunk].reshape(PLAN.block_m, PLAN.block_k // SIZE, SIZE)
            if at.offsets is not None and at.tensor_scale is not None:  # The others may hold anything.
                blocks = tl.where(rows.routed[:, :, None], blocks, 0.0)
            amax = absmax(blocks, PLAN) if PLAN.scale_block else row_amax
            if PLAN.measures:
                largest = tl.maximum(largest, finite_part(amax))
            else:
                data, of_chunk = encoded(blocks, amax, tensor_scale, PLAN)
                _store(at.out, data, rows, left, PLAN.block_k // data.shape[1])
                scales += (of_chunk,)
    if PLAN.measures:  # Floats that are not negative have the order of their bits.
        tl.atomic_max(at.largest, bits(tl.max(largest)), sem="relaxed")
    elif PLAN.scale_block:  # Last, as threads exchange them behind a barrier.
        for chunk in tl.static_range(PLAN.chunks):
            _store_scales(at, scales[chunk], rows, start + chunk * PLAN.block_k, places, height, PLAN)
    elif at.scale is not None:
        tl.store(at.scale + rows.index, scales[0], only_if(start == 0, rows.inside))


@triton.jit(do_not_specialize=["m", "k", "x_stride", "residual_stride", "spans", "scale_height", "experts"])
def transform_rows(
    at, m, k, x_stride, residual_stride, spans, scale_height, experts, eps, weight_offset, PLAN: tl.constexpr
):
    SPAN: tl.constexpr = PLAN.chunks * PLAN.block_k
    ALIGNED: tl.constexpr = PLAN.alignment
    BY_ROW: tl.constexpr = PLAN.scale != "" and PLAN.scale_block == 0
    IS_PADDED: tl.constexpr = PLAN.scale_layout == "tiles" and at.offsets is None and not PLAN.measures
    let_later_start()
    program = tl.program_id(0)
    if PLAN.measures:  # backwards, so that the next launch starts on what is still in L2
        program = tl.num_programs(0) - 1 - program
    start = 0
    if PLAN.fused != "rms_norm" and not BY_ROW:
        program, start = program // spans, program % spans * SPAN
    index = program * PLAN.block_m + tl.arange(0, PLAN.block_m)[:, None]
    strides = x_stride // ALIGNED * ALIGNED, residual_stride // ALIGNED * ALIGNED

    wait_for_earlier()
    rows = _Rows(
        index.to(tl.int64),
        tl.minimum(index, m - 1).to(tl.int64),
        index < m,
        index < (m if at.offsets is None or at.tensor_scale is None else tl.load(at.offsets + experts - 1)),
        k // ALIGNED * ALIGNED,
        strides[0],
        strides[1],
    )
    inverse_rms, row_amax, tensor_scale = 1.0, 0.0, 1.0
    if at.tensor_scale is not None and not PLAN.measures:
        tensor_scale = tensor_scale_of(tl.load(at.largest).to(tl.float32, bitcast=True), PLAN)
    if PLAN.streams:
        if PLAN.fused == "rms_norm":
            squares = tl.zeros((PLAN.block_m, PLAN.block_k), tl.float32)
            for left in range(0, k, SPAN):
                squares += _squares(_load_span(at, rows, left, False, PLAN)[0], PLAN)
            inverse_rms = tl.rsqrt(tl.sum(squares, 1) / k + eps)[:, None]
        if BY_ROW:
            magnitudes = tl.zeros((PLAN.block_m, PLAN.block_k), tl.float32)
            for left in range(0, k, SPAN):
                span, weights = _load_span(at, rows, left, False, PLAN)
                span = _normalised(span, weights, inverse_rms, weight_offset, at, PLAN)
                magnitudes = larger(magnitudes, _magnitudes(span, PLAN))
            row_amax = absmax(magnitudes, PLAN)[:, None]
        places = _scale_rows(at, rows, m, experts, PLAN)
        for left in range(0, k, SPAN):
            span, weights = _load_span(at, rows, left, not PLAN.measures, PLAN)
            span = _normalised(span, weights, inverse_rms, weight_offset, at, PLAN)
            _write_span(at, span, rows, left, row_amax, tensor_scale, places, scale_height, PLAN)
    else:
        span, weights = _load_span(at, rows, start, not PLAN.measures, PLAN)
        places = _scale_rows(at, rows, m, experts, PLAN)
        if PLAN.fused == "rms_norm":
            inverse_rms = tl.rsqrt(tl.sum(_squares(span, PLAN), 1) / k + eps)[:, None]
        span = _normalised(span, weights, inverse_rms, weight_offset, at, PLAN)
        if BY_ROW:
            row_amax = absmax(_magnitudes(span, PLAN), PLAN)[:, None]
        _write_span(at, span, rows, start, row_amax, tensor_scale, places, scale_height, PLAN)
    if at.tensor_scale is not None and not PLAN.measures:
        tl.store(at.tensor_scale, tensor_scale, tl.program_id(0) == 0)
    if IS_PADDED:  # noqa: SIM102  # The outer test is the compiler's.
        if m % 128 != 0 and (program + 1) * PLAN.block_m >= m:
            _pad_last_tiles(at.scale, m, k, start, k if PLAN.streams else start + SPAN, PLAN)


@triton.jit(do_not_specialize=["tiles"])
def clear_tiles(words, tiles, TILES: tl.constexpr):
    """Zeroes tiles of 128×4 scales. PyTorch's `zero_` would keep an op's calls from being replayed."""
    let_later_start()
    wait_for_earlier()
    tile = tl.program_id(0).to(tl.int64) * TILES + tl.arange(0, TILES)[:, None]
    tl.store(words + tile * 128 + tl.arange(0, 128)[None, :], 0, tile < tiles)
