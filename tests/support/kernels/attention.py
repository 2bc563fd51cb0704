"""What the attention tests load into a worker: the kernel, on inputs that a problem cannot ask for."""

import math
from typing import Literal

import torch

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


def _finite(tensor):
    return tensor if tensor.is_meta else tensor.nan_to_num_(1.0)


TWISTS = {
    twist.__name__: twist
    for twist in (with_gaps, with_one_cache_for_all, without_q_lengths, without_kv_lengths, with_large_logits)
}


class TwistedAttention(built_in.Attention):
    name = "twisted_attention"

    class Problem(AttentionProblem, frozen=True):
        twist: Literal[*TWISTS] = "with_gaps"

    def inputs(self, problem, torch_device):
        return TWISTS[problem.twist](random_tensors(problem, torch.device(torch_device)))[2:]
