"""TMA descriptors of [batch, heads, length, dim] tensors, for the Gluon kernels."""

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from warptune.kernels.attention.tensors import aligned_strides


def head_descriptor(tensor: torch.Tensor, rows: int, columns: int, swizzle: int = 128) -> object:
    """Its blocks are [1, 1, rows, columns]. Each axis ends on its own, so a block never runs into another head."""
    size = tensor.element_size()
    layout = gl.NVMMASharedLayout(min(swizzle, columns * size), 8 * size, 4)
    return TensorDescriptor(tensor, list(tensor.shape), [*aligned_strides(tensor), 1], [1, 1, rows, columns], layout)
