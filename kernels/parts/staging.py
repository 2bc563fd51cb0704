"""The tile writer's Gluon side: coordinates in a tile's own layout, and TMA stores through swizzled shared memory."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from warptune.kernels.parts.compat import tma_store
from warptune.kernels.parts.writer import write_tile


@gluon.jit
def gluon_axes(tile):
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))
    return rows[:, None], columns[None, :]


@gluon.jit
def staging_buffers(out, COUNT: gl.constexpr):
    if COUNT > 0:
        return gl.allocate_shared_memory(out.dtype, [COUNT, out.block_shape[0], out.block_shape[1]], out.layout)
    else:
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
