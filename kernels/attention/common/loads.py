"""Q, K and V on their way through shared memory by TMA, for the Gluon kernels."""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from warptune.kernels.attention.tensors import aligned_strides
from warptune.kernels.common import pipeline
from warptune.kernels.common.compat import tma_load


def head_descriptor(tensor: torch.Tensor, rows: int, columns: int, swizzle: int = 128) -> object:
    """Its blocks are [1, 1, rows, columns]. Each axis ends on its own, so a block never runs into another head."""
    size = tensor.element_size()
    layout = gl.NVMMASharedLayout(min(swizzle, columns * size), 8 * size, 4)
    return TensorDescriptor(tensor, list(tensor.shape), [*aligned_strides(tensor), 1], [1, 1, rows, columns], layout)


class Loader(NamedTuple):
    """A tensor's descriptor, its buffers and their ring."""

    source: Any
    buffers: Any
    stages: Any


@gluon.jit
def buffers_for(source, COUNT: gl.constexpr):
    block: gl.constexpr = source.block_type.shape
    return gl.allocate_shared_memory(source.dtype, [COUNT, 1, 1, block[2], block[3]], source.layout)


@gluon.jit
def matrix(buffers, index):
    return buffers.index(index).reshape([buffers.shape[3], buffers.shape[4]])


@gluon.jit
def load(loader, position, batch, head, top, SLABS: gl.constexpr, STRIPS: gl.constexpr):
    """Fills a stage with so many blocks down, and so many across."""
    block: gl.constexpr = loader.source.block_type.shape
    stage, barrier = pipeline.acquire(loader.stages, position, SLABS * STRIPS * loader.source.block_type.nbytes)
    for slab in gl.static_range(SLABS):
        for strip in gl.static_range(STRIPS):
            buffer = loader.buffers.index((stage * SLABS + slab) * STRIPS + strip)
            tma_load(loader.source, [batch, head, top + slab * block[2], strip * block[3]], barrier, buffer)
