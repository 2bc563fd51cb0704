"""TMA descriptors of [batch, heads, length, dim] tensors, for the Gluon kernels."""

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from warptune.kernels.parts.matrices import VECTOR_BYTES


def head_descriptor(tensor: torch.Tensor, rows: int, columns: int, swizzle: int = 128) -> object:
    """Its blocks are [1, 1, rows, columns]. Each axis ends on its own, so a block never runs into another head."""
    size = tensor.element_size()
    # The stride of an axis of one element is never used, and PyTorch may report any.
    strides = [
        stride if extent > 1 else tensor.shape[3]
        for extent, stride in zip(tensor.shape[:3], tensor.stride(), strict=False)
    ]
    if tensor.stride(3) != 1 or any(each % VECTOR_BYTES for each in (tensor.data_ptr(), *(s * size for s in strides))):
        raise ValueError("TMA needs a contiguous last axis, and a base and strides that are multiples of 16 bytes")
    layout = gl.NVMMASharedLayout(min(swizzle, columns * size), 8 * size, 4)
    return TensorDescriptor(tensor, list(tensor.shape), [*strides, 1], [1, 1, rows, columns], layout)
