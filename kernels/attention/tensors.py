"""An attention's tensors."""

from typing import NamedTuple

import torch


class Tensors(NamedTuple):
    """What the problem does not have is None.

    `q`, `k`, `v` and `out` are [batch, heads, length, dim] whatever the layout, which shows only in their strides. The
    last axis is contiguous, and bases and the other strides are multiples of 16 bytes. In a paged cache the first axis
    of `k` and `v` counts pages, and `pages` is int32 [batch, pages of a sequence]. `lse` is dense float32
    [batch, heads, q_len]: the natural logarithm, and -inf for a row that sees no key. The lengths are int32 [batch],
    and either may be None. Rows of `out` past a sequence's queries are zeros. Past its keys, memory may hold NaN.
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
