"""What the attention tests load into a worker: the kernel, on inputs that a problem cannot ask for."""

import math
from typing import Literal

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from warptune.kernels.attention import kernel as built_in
from warptune.kernels.attention.inputs import random_tensors
from warptune.kernels.attention.problem import AttentionProblem


def with_gaps(tensors):
    """Each is a slice of a larger tensor, as those of a fused projection or of a cache with room to grow are."""

    def spaced(tensor):
        batch, heads, length, dim = tensor.shape
        roomy = torch.empty(batch, heads + 1, length + 3, dim + 8, dtype=tensor.dtype, device=tensor.device)
        inside = roomy[:, 1:, 1 : length + 1, 8:]
        if not tensor.is_meta:
            roomy.fill_(math.nan)
            inside.copy_(tensor)
        return inside

    return tensors._replace(q=spaced(tensors.q), k=spaced(tensors.k), v=spaced(tensors.v))


def with_one_cache_for_all(tensors):
    return tensors._replace(k=tensors.k[:1].expand_as(tensors.k), v=tensors.v[:1].expand_as(tensors.v))


def without_q_lengths(tensors):
    return tensors._replace(q=_finite(tensors.q), q_lengths=None)


def without_kv_lengths(tensors):
    return tensors._replace(k=_finite(tensors.k), v=_finite(tensors.v), kv_lengths=None)


def with_large_logits(tensors):
    """Their deviation is 60, so an exponential would overflow without the largest subtracted."""
    return tensors._replace(scale=20 * tensors.scale)


def with_huge_logits(tensors):
    """Rows have scores from about 1 up to what the type can reach, and every other row has only negative ones.

    Scores are exact in float32, in any order of summing, so that the reference sees the same ties.
    """
    q, k = tensors.q, tensors.k
    if q.is_meta:
        return tensors
    of_k, most = (2**13, 14) if q.dtype == torch.float16 else (1, 100)
    row = torch.arange(q.shape[2], device=q.device)[:, None]
    powers = torch.cat([torch.arange(20, 34) - int(math.log2(of_k)) - 6, torch.tensor([-14, most // 2, most])])
    sizes = torch.exp2(powers.clamp(max=most).float()).to(q.device)[row % len(powers)]
    q.copy_(torch.randint_like(q, 1, 4) * sizes * (1 - row % 2 * 2))
    k.copy_(torch.randint_like(k, 0, 4) * of_k)
    return tensors


def _fused_multiply_add(builder, x, y, z):
    return TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)


InterpreterBuilder.create_fma = _fused_multiply_add  # Triton's own rounds the product, as no GPU does


def _finite(tensor):
    return tensor if tensor.is_meta else tensor.nan_to_num_(1.0)


TWISTS = {
    twist.__name__: twist
    for twist in (
        with_gaps, with_one_cache_for_all, without_q_lengths, without_kv_lengths, with_large_logits, with_huge_logits
    )
}  # fmt: skip


class TwistedAttention(built_in.Attention):
    name = "twisted_attention"

    class Problem(AttentionProblem, frozen=True):
        twist: Literal[*TWISTS] = "with_gaps"

    def inputs(self, problem, torch_device):
        return TWISTS[problem.twist](random_tensors(problem, torch.device(torch_device)))[2:]
