"""What the attention tests load into a worker: the kernel, on inputs that a problem cannot ask for."""

import math
from typing import Literal

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from warptune.kernels.attention import kernel as built_in
from warptune.kernels.attention.inputs import random_tensors
from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.attention_backward import kernel as backward
from warptune.kernels.attention_backward.inputs import inputs_after
from warptune.kernels.attention_backward.problem import BackwardProblem
from warptune.kernels.common.addressing import fill_normal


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


def with_longer_sequences(tensors):
    """Whatever lengths the problem has, the tokens are cut into sequences of up to 40."""
    q, k, v = (tensor.new_empty(1, 70, *tensor.shape[1::2]).transpose(1, 2) for tensor in tensors[2:5])
    offsets = torch.tensor([0, 40, 40, 41, 63, 70], dtype=torch.int32, device=q.device)
    q, k, v = map(fill_normal, (q, k, v))
    return tensors._replace(q=q, k=k, v=v, q_offsets=offsets, kv_offsets=offsets.clone())


def with_every_fp8_value(tensors):
    """Each row has one key that counts, so the output is that key's values, large enough for the smallest to show."""
    if not tensors.q.is_meta:
        every = torch.arange(256, dtype=torch.uint8, device=tensors.q.device)
        tensors.v.view(torch.uint8)[0, 0] = every.masked_fill(every & 127 == 127, 0).view(4, 64).repeat(2, 1)
        tensors.k.view(torch.uint8)[0, 0] = 0x38 * torch.eye(8, 64, device=every.device)
        tensors.q[0, :, 0] = 2**15 * torch.eye(4, 64, device=every.device)
        tensors.v_scale.fill_(64)
    return tensors


def with_far_queries(tensors):
    """The keys' scales make up for them. One is negative."""
    if not tensors.q.is_meta:
        sizes = torch.tensor([2.0**40, -(2.0**-40), 2.0**20, 1.0], device=tensors.q.device)[:, None]
        tensors.q.mul_(sizes[..., None, None])
        tensors.k_scale.div_(sizes)
    return tensors


def with_tables_out_of_range(tensors):
    """The kernel must clamp them as the reference does."""
    if tensors.q.is_meta:
        return tensors
    far = 2**31 - 1
    for each in tensors.q, tensors.k, tensors.v:
        each.nan_to_num_(1.0)
    for offsets in tensors.q_offsets, tensors.kv_offsets:
        if offsets is not None:
            offsets[0], offsets[-2:] = -far, far
    if tensors.kv_starts is not None:
        tensors.kv_starts[1], tensors.kv_starts[2] = -far, far
        tensors.kv_lengths[1] = tensors.q_lengths[1] = far
        tensors.kv_lengths[2] = tensors.q_lengths[3] = -far
    if tensors.pages is not None:
        tensors.pages[1, 0], tensors.pages[1, 1] = -far, far
    return tensors


def _fused_multiply_add(builder, x, y, z):
    return TensorHandle((x.data.astype(np.float64) * y.data + z.data).astype(z.data.dtype), z.dtype.scalar)


InterpreterBuilder.create_fma = _fused_multiply_add  # Triton's own rounds the product, as no GPU does


def _finite(tensor):
    return tensor if tensor.is_meta else tensor.nan_to_num_(1.0)


TWISTS = {
    twist.__name__: twist
    for twist in (
        with_gaps, with_one_cache_for_all, without_q_lengths, without_kv_lengths, with_large_logits, with_huge_logits,
        with_longer_sequences, with_every_fp8_value, with_far_queries, with_tables_out_of_range,
    )
}  # fmt: skip


class TwistedAttention(built_in.Attention):
    name = "twisted_attention"

    class Problem(AttentionProblem, frozen=True):
        twist: Literal[*TWISTS] = "with_gaps"

    def inputs(self, problem, torch_device):
        return TWISTS[problem.twist](random_tensors(problem, torch.device(torch_device)))[2:]

    def output(self, problem, torch_device):
        if problem.twist != "with_longer_sequences":
            return super().output(problem, torch_device)
        out = torch.empty_like(self.inputs(problem, "meta")[0], device=torch_device)
        return out, out.new_empty(out.shape[:3], dtype=torch.float32)


def with_negative_logits(tensors):
    """A key of zeros, as padding is read, would then have a weight past what float32 holds."""
    if not tensors.q.is_meta:
        tensors.q[..., 0], tensors.k[..., 0] = 16 / tensors.scale, -8
    return tensors


class TwistedBackward(backward.AttentionBackward):
    name = "twisted_attention_backward"

    class Problem(BackwardProblem, frozen=True):
        twist: Literal["with_gaps", "with_negative_logits"] = "with_gaps"

    def inputs(self, problem, torch_device):
        twisted = globals()[problem.twist](random_tensors(problem, torch.device(torch_device)))
        d_out, d_lse, forward = inputs_after(problem, twisted)
        return d_out, d_lse, *forward
