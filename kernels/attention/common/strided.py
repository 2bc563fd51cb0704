"""A tensor of heads as a kernel's argument, and its rows' addresses."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from warptune.kernels.attention.tensors import aligned_strides


class Strided(NamedTuple):
    """A 16-bit tensor of [batch, heads, length, dim].

    The strides count bytes. So all are multiples of 16, and Triton makes one build for any of them.
    """

    base: Any
    batch_stride: Any
    head_stride: Any
    row_stride: Any


def strided(tensor: torch.Tensor) -> Strided:
    return Strided(tensor, *(2 * stride for stride in aligned_strides(tensor)))


@triton.jit
def row_pointers(tensor, batch, head, row):
    offset = tl.cast(batch, tl.int64) * (tensor.batch_stride >> 4)
    offset += tl.cast(head, tl.int64) * (tensor.head_stride >> 4)
    return tensor.base + 8 * (offset + tl.cast(row, tl.int64) * (tensor.row_stride >> 4))
