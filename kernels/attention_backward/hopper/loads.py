"""TMA loads that stop at a sequence's end, wherever that is, and give zeros from there on."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from warptune.kernels.attention.tensors import aligned_strides
from warptune.kernels.common.compat import tma_load
from warptune.kernels.common.tma import Shifted


def sequence_descriptor(tensor: torch.Tensor, rows: int, columns: int) -> object:
    """As in `clipping_descriptor`, the inner rows are a window, and the axis above them places its far end."""
    batch, heads, length, dim = tensor.shape
    *outer, row_stride = aligned_strides(tensor)
    shape, strides = [batch, heads, length + 1, rows, dim], [*outer, row_stride, row_stride, 1]
    descriptor = TensorDescriptor(tensor, shape, strides, [1, 1, 1, rows, columns], gl.NVMMASharedLayout(128, 16, 5))
    descriptor.base = Shifted(tensor, -rows * row_stride * tensor.element_size())
    return descriptor


@gluon.jit
def buffers_for(source, COUNT: gl.constexpr):
    block: gl.constexpr = source.block_type.shape
    return gl.allocate_shared_memory(source.dtype, [COUNT, 1, 1, 1, block[3], block[4]], source.layout)


@gluon.jit
def matrix(buffers, index):
    return buffers.index(index).reshape([buffers.shape[4], buffers.shape[5]])


@gluon.jit
def load_rows(source, span, head, index, barrier, buffer):
    """From the sequence's real row `index`, which exists."""
    ROWS: gl.constexpr = source.block_type.shape[3]
    rows = gl.minimum(span.length - index, ROWS)
    tma_load(source, [span.batch, head, span.base + span.start + index + rows, ROWS - rows, 0], barrier, buffer)
