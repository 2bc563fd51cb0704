"""The epilogue: from accumulators to memory, through the split-K reduction, the fused function and the conversion.

It serves plain Triton and Gluon alike. The two things that differ come in as functions: `AXES(tile)` gives a column
of the tile's row numbers and a row of its column numbers, and `PUT` sends a chunk out by TMA.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from warptune.kernels.common.addressing import Access, addressed
from warptune.kernels.common.compat import tma_store
from warptune.kernels.common.constants import Constants


class Finishing(NamedTuple):
    """What the writer needs beside the output. What a problem does not have is None."""

    scale: Any
    bias: Any
    residual: Any
    function: Any
    extras: Any
    partials: Any
    arrivals: Any


@dataclass(frozen=True)
class Writing(Constants):
    out: Access | None  # None where the epilogue does the storing
    bias: Access | None
    residual: Access | None
    splits: int
    chunks: int
    swapped: bool  # the accumulators hold the tile transposed

    def through(self, out: Access) -> "Writing":
        """The same, with another way to the output."""
        return replace(self, out=out)


@triton.jit
def plain_axes(tile):
    return tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]


@triton.jit
def write_tile(
    totals, place, out, finishing, staging, AXES: tl.constexpr, PUT: tl.constexpr, WRITING: tl.constexpr, biases=None
):
    """`totals` holds one accumulator, or a gate's and its partner's. `place` is (top, left, m, n, slot, split).
    `biases` is for a caller that asked `biases_of` earlier, so as not to wait for them now.

    With split-K each split leaves its sums in the slot. The last to arrive adds them all in a fixed order, so the
    result is the same in every run, and no program ever waits for another.
    """
    top, left, m, n, slot, split = place
    if WRITING.splits == 1:
        _write_whole(totals, biases, top, left, m, n, out, finishing, staging, AXES, PUT, WRITING)
    else:
        SIZE: tl.constexpr = totals[0].shape[0] * totals[0].shape[1]
        STRIDE: tl.constexpr = SIZE * len(totals)
        rows, columns = AXES(totals[0])
        # In strips of eight columns, as the matrix units hold them, so that a warp's accesses are contiguous.
        offsets = columns // 8 * (8 * totals[0].shape[0]) + rows * 8 + columns % 8
        sums = finishing.partials + tl.cast(slot, tl.int64) * (WRITING.splits * STRIDE) + offsets
        for part in tl.static_range(len(totals)):
            tl.store(sums + (split * STRIDE + part * SIZE), totals[part])
        tl.debug_barrier()  # one thread signals for all
        if tl.atomic_add(finishing.arrivals + slot, 1, sem="acq_rel") == WRITING.splits - 1:
            summed = (_sum_of_splits(sums, STRIDE, WRITING.splits),)
            if len(totals) == 2:
                summed = (summed[0], _sum_of_splits(sums + SIZE, STRIDE, WRITING.splits))
            _write_whole(summed, biases, top, left, m, n, out, finishing, staging, AXES, PUT, WRITING)
            tl.store(finishing.arrivals + slot, 0)


@triton.jit
def _sum_of_splits(sums, STRIDE: tl.constexpr, SPLITS: tl.constexpr):
    total = tl.load(sums, cache_modifier=".cg")
    for split in tl.static_range(1, SPLITS):
        total += tl.load(sums + split * STRIDE, cache_modifier=".cg")
    return total


@triton.jit
def _write_whole(
    totals, biases, top, left, m, n, out, finishing, staging,
    AXES: tl.constexpr, PUT: tl.constexpr, WRITING: tl.constexpr,
):  # fmt: skip
    # The bias is added before the tile is cut up, so that its loads are waited for once and not for each chunk.
    loaded = biases_of(totals[0], left, n, finishing, AXES, WRITING) if biases is None else biases
    biased = [_scaled_and_biased(totals[part], loaded, part, finishing) for part in (0, 1)[: len(totals)]]
    _write_chunks(biased, top, left, m, n, out, finishing, staging, 0, WRITING.chunks, AXES, PUT, WRITING)


@triton.jit
def _write_chunks(
    totals, top, left, m, n, out, finishing, staging,
    FIRST: tl.constexpr, COUNT: tl.constexpr, AXES: tl.constexpr, PUT: tl.constexpr, WRITING: tl.constexpr,
):  # fmt: skip
    """Column chunks need less shared memory than a whole tile, which leaves room for more stages."""
    if COUNT > 1:
        HALF: tl.constexpr = totals[0].shape[1] // 2
        halves = [total.reshape(total.shape[0], 2, HALF).permute(0, 2, 1).split() for total in totals]
        for side in tl.static_range(2):
            down, across = top + side * HALF * WRITING.swapped, left + side * HALF * (1 - WRITING.swapped)
            _write_chunks(
                [pair[side] for pair in halves], down, across, m, n, out, finishing, staging,
                FIRST + side * COUNT // 2, COUNT // 2, AXES, PUT, WRITING,
            )  # fmt: skip
    else:
        upright = [total.permute(1, 0) for total in totals] if WRITING.swapped else totals
        rows, columns = AXES(upright[0])
        values = _finished(upright, top + rows, left + columns, m, n, out, finishing, WRITING)
        if WRITING.out is not None:
            if WRITING.out.tma:
                PUT(out, staging, values.to(out.dtype), top, left, FIRST, WRITING)
            else:
                pointers, in_m, in_n = addressed(out, top + rows, left + columns, m, n, WRITING.out)
                tl.store(pointers, _detached(values), in_m & in_n)


@triton.jit
def _detached(values):
    """ptxas runs every wgmma alone if an accumulator itself is converted element by element."""
    return values + 0.0


@triton.jit
def _finished(totals, rows, columns, m, n, out, finishing, WRITING: tl.constexpr):
    """The function of the total, times its partner if it is a gate, plus the residual."""
    values = totals[0]
    inside = (rows < m) & (columns < n)
    if WRITING.out is None:
        finishing.function(_detached(values), rows.to(tl.int64), columns.to(tl.int64), inside, out, finishing.extras)
    elif finishing.function is not None:
        values = finishing.function(values, rows.to(tl.int64), columns.to(tl.int64), inside, finishing.extras)
    if len(totals) == 2:
        values *= totals[1]
    if finishing.residual is not None:
        pointers, in_m, in_n = addressed(finishing.residual, rows, columns, m, n, WRITING.residual)
        values += tl.load(pointers, in_m & in_n).to(tl.float32)
    return values


@triton.jit
def biases_of(tile, left, n, finishing, AXES: tl.constexpr, WRITING: tl.constexpr):
    """One for each accumulator that is laid out like `tile`, or none."""
    biases = ()
    if finishing.bias is not None:
        rows, columns = AXES(tile)
        along = left + (rows if WRITING.swapped else columns)
        for part in tl.static_range(len(finishing.bias)):
            pointers, _, inside = addressed(finishing.bias[part], tl.cast(0, tl.int32), along, 1, n, WRITING.bias)
            biases += (tl.load(pointers, inside),)
    return biases


@triton.jit
def _scaled_and_biased(total, biases, PART: tl.constexpr, finishing):
    if finishing.scale is not None:
        total *= tl.load(finishing.scale).to(tl.float32)
    if finishing.bias is not None:
        total += biases[PART].to(tl.float32)
    return total


@gluon.jit
def gluon_axes(tile):
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))
    return rows[:, None], columns[None, :]


@gluon.jit
def staging_buffers(out, COUNT: gl.constexpr):
    if COUNT > 0:
        return gl.allocate_shared_memory(out.dtype, [COUNT, out.block_shape[0], out.block_shape[1]], out.layout)
    return ()


@gluon.jit
def put_staged(out, staging, values, top, left, CHUNK: gl.constexpr, WRITING: gl.constexpr):
    """`staging` is (buffers, which writer this is, how many buffers each has). The chunks take those in turn."""
    COUNT: gl.constexpr = staging[2]
    buffer = staging[0].index(staging[1] * COUNT + CHUNK % COUNT)
    hopper.tma.store_wait(COUNT - 1)
    if WRITING.out.transposed:
        buffer.store(values.permute(1, 0))
    else:
        buffer.store(values)
    hopper.fence_async_shared()
    tma_store(out, [left, top] if WRITING.out.transposed else [top, left], buffer)


@gluon.jit
def write_rows(totals, place, out, edge, finishing, staging, WRITING: gl.constexpr, EDGE: gl.constexpr):
    """`write_tile`, for rows that may end inside the output. TMA would not stop there, so `edge` takes those."""
    if EDGE is None or place[0] + totals[0].shape[1 if WRITING.swapped else 0] <= place[2]:
        write_tile(totals, place, out, finishing, staging, gluon_axes, put_staged, WRITING)
    else:
        write_tile(totals, place, edge, finishing, staging, gluon_axes, put_staged, EDGE)


def swizzled_descriptor(
    swizzle: int, matrix: torch.Tensor, shape: list[int], strides: list[int], block: list[int]
) -> object:
    size = matrix.element_size()
    width = min(swizzle, block[-1] * size)
    return TensorDescriptor(
        matrix, shape, strides, block, gl.NVMMASharedLayout(width if width >= 32 else 0, 8 * size, 2)
    )
