"""Q, K or V on its way through shared memory, for the Gluon kernels."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warptune.kernels.parts import ring
from warptune.kernels.parts.compat import tma_load


class Feed(NamedTuple):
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
def load(feed, position, batch, head, top, SLABS: gl.constexpr, STRIPS: gl.constexpr):
    """Fills a stage with so many blocks down, and so many across."""
    block: gl.constexpr = feed.source.block_type.shape
    stage, barrier = ring.acquire(feed.stages, position, SLABS * STRIPS * feed.source.block_type.nbytes)
    for slab in gl.static_range(SLABS):
        for strip in gl.static_range(STRIPS):
            buffer = feed.buffers.index((stage * SLABS + slab) * STRIPS + strip)
            tma_load(feed.source, [batch, head, top + slab * block[2], strip * block[3]], barrier, buffer)
