"""What Gluon lacks of TMA: descriptors for any number of rows, stores that clip, and multicast."""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from warptune.kernels.common.addressing import VECTOR_BYTES

_LARGEST_TILE = gl.constexpr(256)
_VECTOR_BITS = gl.constexpr(8 * VECTOR_BYTES)


def swizzled_descriptor(
    swizzle: int, matrix: torch.Tensor, shape: list[int], strides: list[int], block: list[int]
) -> Any:
    size = matrix.element_size()
    width = min(swizzle, block[-1] * size)
    layout = gl.NVMMASharedLayout(width if width >= 32 else 0, 8 * size, len(block))
    return TensorDescriptor(matrix, shape, strides, block, layout)


def atom_descriptor(
    swizzle: int, matrix: torch.Tensor, shape: list[int], strides: list[int], block: list[int]
) -> object:
    """To the compiler its box is one swizzle atom. A kernel made by `jit_with_boxes` is told the real rows."""
    return swizzled_descriptor(swizzle, matrix, shape, strides, [8, swizzle // matrix.element_size()])


class Shifted(NamedTuple):
    """A descriptor's base, so many bytes from its tensor's start."""

    tensor: torch.Tensor
    offset: int

    @property
    def dtype(self) -> torch.dtype:
        return self.tensor.dtype

    def data_ptr(self) -> int:
        return self.tensor.data_ptr() + self.offset


def clipping_descriptor(matrix: torch.Tensor, shape: list[int], strides: list[int], block: list[int]) -> object:
    """For stores that stop at any row, and at any 16 bytes of a row.

    TMA clips only at the end of an axis. So the inner two axes are a window the size of the largest tile, and the
    outer two place its far corner. A window may start before the matrix; that part of it is never touched.
    """
    size, window = matrix.element_size(), _LARGEST_TILE.value
    vector = VECTOR_BYTES // size
    axes = [shape[0] + 1, shape[1] // vector + 1, window, window]
    descriptor = swizzled_descriptor(128, matrix, axes, [strides[0], vector, strides[0], 1], [1, 1, *block])
    descriptor.base = Shifted(matrix, -window * (strides[0] + 1) * size)
    return descriptor


@gluon.jit
def clipped(out, row, column, row_end, column_end):
    """The coordinates in a `clipping_descriptor` of a box that starts and must end there."""
    VECTOR: gl.constexpr = _VECTOR_BITS // out.dtype.primitive_bitwidth
    return row_end, column_end // VECTOR, _LARGEST_TILE - (row_end - row), _LARGEST_TILE - (column_end - column)


@gluon.constexpr_function
def _descriptor_at(kernel, index):
    """A descriptor of two axes takes five of a kernel's parameters: itself, its shape and its strides."""
    return f"mov.b64 at, {kernel}_param_{5 * index}; cvta.param.u64 at, at; "


@gluon.constexpr_function
def _prefetches(kernel, count):
    fetches = "".join(_descriptor_at(kernel, index) + "@p prefetch.tensormap [at]; " for index in range(count))
    return "{ .reg .pred p; .reg .b64 at; mov.u32 $0, %tid.x; setp.eq.u32 p, $0, 0; " + fetches + "}"


@gluon.jit
def prefetch_descriptors(KERNEL: gl.constexpr, COUNT: gl.constexpr):
    """A kernel's first parameters. TMA would otherwise wait for each in turn, as it first needs it."""
    gl.inline_asm_elementwise(_prefetches(KERNEL, COUNT), "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.constexpr_function
def _multicast(kernel, index):
    copy = "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
    start = "{ .reg .pred p; .reg .b64 at; elect.sync _|p, -1; " + _descriptor_at(kernel, index)
    return start + "@p " + copy + " [$3], [at, {$2, $1}], [$4], 3; }"


@gluon.jit
def multicast_box(KERNEL: gl.constexpr, INDEX: gl.constexpr, corner, address, barrier):
    """To both programs of a cluster, at the same place in each. Each one's own barrier counts the bytes."""
    text: gl.constexpr = _multicast(KERNEL, INDEX)
    operands = corner[0], corner[1], address, barrier
    gl.inline_asm_elementwise(text, "=r,r,r,r,r,~{memory}", operands, gl.int32, is_pure=False, pack=1)
