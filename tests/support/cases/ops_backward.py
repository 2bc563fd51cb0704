"""Checks of attention's gradient. Each takes a device, and runs in a child: in the interpreter, or on a GPU."""

import math
from unittest import mock

import pytest
import torch
from support.cases.ops import HALF, compiled, random
from torch.utils.checkpoint import checkpoint

from warptune.kernels.attention_backward.kernel import AttentionBackward
from warptune.runtime import attention
from warptune.runtime.ops.op import forget_signatures


def by_definition(q, k, v, sinks=None, *, hidden=None, softcap=None):
    """The output and the log-sum-exp in float64, for autograd to differentiate."""
    k, v = (each.double().repeat_interleave(q.shape[-3] // k.shape[-3], -3) for each in (k, v))
    scores = q.double() @ k.mT / math.sqrt(q.shape[-1])
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    scores = scores if hidden is None else scores.masked_fill(hidden, -1e9)
    # Without a sink, one that takes all the weight of a row that sees no key.
    last = scores.new_tensor(-1e6) if sinks is None else sinks.double()[:, None, None]
    scores = torch.cat([scores, last.expand(*scores.shape[:-1], 1)], -1)
    return scores.softmax(-1)[..., :-1] @ v, scores.logsumexp(-1)


def future(queries, keys, device):
    return torch.ones(queries, keys, dtype=torch.bool, device=device).triu(keys - queries + 1)


def leaves(device, *shapes):
    return [random(device, *shape, deviation=1.0).requires_grad_() for shape in shapes]


def check_gradients(found, expected, inputs):
    """Of the outputs' sum, with random weights."""
    weights = [torch.randn_like(each) for each in found]
    ours = torch.autograd.grad(found, inputs, weights)
    for got, wanted in zip(
        ours, torch.autograd.grad(expected, inputs, [each.double() for each in weights]), strict=True
    ):
        torch.testing.assert_close(got, wanted, rtol=2**-8, atol=2**-8 * float(wanted.abs().max()))
    return ours


def views_of_one_projection_have_a_gradient(device):
    [fused] = leaves(device, (2, 20, 4, 32))
    for _ in range(3):  # The third call is replayed.
        q, k, v = fused.transpose(1, 2).split([2, 1, 1], 1)
        expected = by_definition(q, k, v, hidden=future(20, 20, device))[:1]
        check_gradients([attention(q, k, v, causal=True)], expected, [fused])
    [of_sum] = torch.autograd.grad(attention(q, k, v).sum(), q)  # whose gradient is a broadcast
    assert of_sum.transpose(1, 2).is_contiguous()
    torch.testing.assert_close(of_sum, torch.autograd.grad(by_definition(q, k, v)[0].sum(), q)[0], rtol=0, atol=2**-7)


def sinks_caps_and_the_log_sum_exp_have_gradients(device):
    inputs = leaves(device, (1, 2, 24, 32), (1, 1, 17, 32), (1, 1, 17, 32), (2,))
    options = {"causal": True, "softcap": 1.5, "sinks": inputs[3], "lse": True}
    for used in slice(None), slice(1, None):
        expected = by_definition(*inputs, hidden=future(24, 17, device), softcap=1.5)
        check_gradients(attention(*inputs[:3], **options)[used], expected[used], [*inputs[:2], inputs[3]])


def rows_that_see_no_key_have_zero_gradients(device):
    inputs = leaves(device, *[(3, 1, 20, 32)] * 3)
    starts = torch.tensor([0, 7, 20], dtype=torch.int32, device=device)
    padding = torch.arange(20, device=device) < starts[:, None, None, None]
    expected = by_definition(*inputs, hidden=future(20, 20, device) | padding)[:1]
    for gradient in check_gradients([attention(*inputs, causal=True, kv_starts=starts)], expected, inputs):
        assert not gradient.masked_select(padding.mT).any()


def packed_sequences_have_a_gradient(device):
    inputs = leaves(device, (40, 2, 32), (40, 1, 32), (40, 1, 32))
    offsets = torch.tensor([0, 9, 9, 37], dtype=torch.int32, device=device)
    sequence = torch.bucketize(torch.arange(40, device=device), offsets, right=True)
    hidden = future(40, 40, device) | (sequence != sequence[:, None]) | (sequence == 4)
    expected = by_definition(*(each.transpose(0, 1) for each in inputs), hidden=hidden)[0].transpose(0, 1)
    # max_length only guides the choice of a config.
    found = attention(*inputs, causal=True, q_offsets=offsets, kv_offsets=offsets, max_length=8)
    check_gradients([found], [expected], inputs)


def no_keys_give_zero_gradients(device):
    inputs = leaves(device, (2, 2, 3, 32), (2, 2, 0, 32), (2, 2, 0, 32), (2,))
    out, lse = attention(*inputs[:3], sinks=inputs[3], lse=True)
    dq, dk, _, of_sinks = torch.autograd.grad(out.sum() + lse.sum(), inputs)
    assert (dq.count_nonzero(), dk.shape, of_sinks.tolist()) == (0, inputs[1].shape, [6, 6])


def attentions_gradient_compiles_and_is_checkpointed(device):
    def layer(q, k, v, sinks):
        return attention(q * 2, k, v, causal=True, sinks=sinks)

    def checkpointed(*inputs):
        return checkpoint(layer, *inputs, use_reentrant=False)

    dynamic = compiled(device, checkpointed, dynamic=True)
    for function, length, stance in (
        (checkpointed, 20, "default"),
        (dynamic, 20, "default"),
        (dynamic, 24, "fail_on_recompile"),
    ):
        q, k, v, sinks = inputs = leaves(device, (1, 2, length, 32), (1, 1, length, 32), (1, 1, length, 32), (2,))
        with torch.compiler.set_stance(stance):
            found = function(*inputs)
        check_gradients([found], by_definition(q * 2, k, v, sinks, hidden=future(length, length, device))[:1], inputs)


def deterministic_algorithms_repeat_their_bits(device):
    """On a GPU, many programs add to each row of dQ."""
    length, runs = (16, 2) if device == "cpu" else (2048, 8)
    inputs = leaves(device, (1, 4, length, 64), (1, 2, length, 64), (1, 2, length, 64))
    out, weights = attention(*inputs), random(device, 1, 4, length, 64)
    forget_signatures()
    with mock.patch.object(AttentionBackward, "launch", autospec=True, side_effect=AttentionBackward.launch) as launch:
        torch.autograd.grad(out, inputs, weights, retain_graph=True)
        torch.use_deterministic_algorithms(True)
        try:
            first, *others = (torch.autograd.grad(out, inputs, weights, retain_graph=True) for _ in range(runs))
        finally:
            torch.use_deterministic_algorithms(False)
    assert [call.args[1].deterministic for call in launch.call_args_list[:2]] == [False, True]
    torch.testing.assert_close(others, [first] * len(others), rtol=0, atol=0)


def what_has_no_gradient_says_why(device):
    q, cache, wide = leaves(device, (1, 1, 4, 32), (1, 1, 16, 32), (1, 1, 4, 264))
    fp8 = cache.detach().to(torch.float8_e4m3fn)
    outputs = {
        "for a paged cache": attention(q, cache, cache, pages=torch.zeros(1, 1, dtype=torch.int32, device=device)),
        "for an FP8 cache": attention(q, fp8, fp8),
        "for heads wider than 256": attention(wide, wide, wide),
    }
    for reason, out in outputs.items():
        with pytest.raises(NotImplementedError, match=f"attention has no gradient {reason}"):
            out.sum().backward()
    [dq] = torch.autograd.grad(attention(q, cache, cache).sum(), q, create_graph=True)
    assert dq.dtype == HALF
    with pytest.raises(NotImplementedError, match="attention_backward has no gradient"):
        dq.sum().backward()


CASES = [
    views_of_one_projection_have_a_gradient,
    sinks_caps_and_the_log_sum_exp_have_gradients,
    rows_that_see_no_key_have_zero_gradients,
    packed_sequences_have_a_gradient,
    no_keys_give_zero_gradients,
    attentions_gradient_compiles_and_is_checkpointed,
    deterministic_algorithms_repeat_their_bits,
    what_has_no_gradient_says_why,
]
