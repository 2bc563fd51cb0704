"""An attention's tensors."""

import math
from typing import NamedTuple

import torch

from warptune.kernels.common.addressing import VECTOR_BYTES


class Tensors(NamedTuple):
    """What the problem does not have is None.

    `q`, `k`, `v` and `out` are [batch, heads, length, dim] whatever the layout, which shows only in their strides. The
    last axis is contiguous, and bases and the other strides are multiples of 16 bytes. In a paged cache the first axis
    of `k` and `v` counts pages, and `pages` is int32 [batch, pages of a sequence]. `lse` is dense float32
    [batch, heads, q_len]: the natural logarithm, and -inf for a row that sees no key. The lengths are int32 [batch],
    and either may be None. Rows of `out` past a sequence's queries are zeros. Past its keys, memory may hold NaN.

    `kv_starts` is int32 [batch]. The keys before it are hidden and may be NaN. `kv_lengths` still counts from 0, and
    the queries' positions stay as they are. Lengths and starts are clamped to between 0 and the problem's length.

    Packed tensors are [1, heads, tokens, dim], and `lse` is [1, heads, tokens]. The offsets are int32 [batch + 1],
    and are clamped to the tokens. They alone give the lengths: the problem's only guide the choice of a config. Tokens
    before the first offset or from the last see no key, and may be NaN. A paged cache has no `kv_offsets`.

    `sinks` is dense float32 [heads]. A sink is neither scaled nor capped, and counts in `lse` for each real query.
    An FP8 cache stands for `k * k_scale` and `v * v_scale`. Each is float32 [batch, kv_heads], with any strides,
    or None for 1.
    """

    out: torch.Tensor
    lse: torch.Tensor | None
    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    scale: float
    q_lengths: torch.Tensor | None = None
    kv_lengths: torch.Tensor | None = None
    pages: torch.Tensor | None = None
    kv_starts: torch.Tensor | None = None
    q_offsets: torch.Tensor | None = None
    kv_offsets: torch.Tensor | None = None
    sinks: torch.Tensor | None = None
    k_scale: torch.Tensor | None = None
    v_scale: torch.Tensor | None = None

    @property
    def log2_scale(self) -> float:
        """For `exp2`. Kernels take a row's largest score before they scale it."""
        if not self.scale > 0:
            raise ValueError(f"the scale must be positive, not {self.scale}")
        return self.scale * math.log2(math.e)


def aligned_strides(tensor: torch.Tensor) -> list[int]:
    """Of the first three axes. That of an axis of one element is never used, and PyTorch may report any."""
    *extents, dim = tensor.shape
    strides = [stride if extent > 1 else dim for extent, stride in zip(extents, tensor.stride(), strict=False)]
    in_bytes = tensor.data_ptr(), *(stride * tensor.element_size() for stride in strides)
    if tensor.stride(3) != 1 or any(each % VECTOR_BYTES for each in in_bytes):
        raise ValueError("attention needs a contiguous last axis, with the base and strides in whole 16 bytes")
    return strides
