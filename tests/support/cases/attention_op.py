"""Checks of the op `attention`'s options against plain PyTorch, a sequence at a time. Each takes a device."""

import math
from itertools import pairwise

import pytest
import torch
from support.cases.ops import close, random, sdpa, thrice

from warptune import InvalidInput
from warptune.runtime import attention

E4M3 = torch.float8_e4m3fn


def table(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def by_definition(q, k, v, causal=False, softcap=None, sinks=None):
    """One sequence of [heads, length, dim]: its output and its log-sum-exp."""
    k, v = (each.double().repeat_interleave(len(q) // len(k), 0) for each in (k, v))
    scores = q.double() @ k.mT / q.shape[2] ** 0.5
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    if causal:
        scores[:, torch.ones_like(scores[0], dtype=torch.bool).triu(k.shape[1] - q.shape[1] + 1)] = -math.inf
    sinks = torch.full([len(q)], -math.inf, device=q.device) if sinks is None else sinks
    scores = torch.cat([scores, sinks.double()[:, None, None].expand(-1, q.shape[1], 1)], 2)
    return scores.softmax(2).nan_to_num()[..., :-1] @ v, scores.logsumexp(2)


def left_padding_is_hidden(device):
    q, k, v = (random(device, 3, heads, 20, 64, deviation=1.5) for heads in (4, 2, 2))
    starts, sinks = [0, 7, 20], random(device, 4, deviation=2)
    for index, start in enumerate(starts):
        k[index, :, :start] = v[index, :, :start] = math.nan
    options = {"causal": True, "softcap": 3.0, "sinks": sinks}
    out, lse = thrice(lambda: attention(q, k, v, kv_starts=table(device, *starts), lse=True, **options))
    for index, start in enumerate(starts):
        expected = by_definition(q[index], k[index, :, start:], v[index, :, start:], **options)
        close(out[index], expected[0])
        close(lse[index], expected[1], torch.float32)


def packed_sequences_do_not_depend_on_max_length(device):
    q, k, v = random(device, 50, 4, 64).split([2, 1, 1], 1)
    queries, keys = [2, 2, 35, 36, 47], [0, 5, 45, 45, 50]
    offsets = {"q_offsets": table(device, *queries), "kv_offsets": table(device, *keys)}
    expected, expected_lse = q.new_zeros(2, 50, 64).double(), q.new_full([2, 50], -math.inf).double()
    for rows, columns in zip(pairwise(queries), pairwise(keys), strict=True):
        own = [each[slice(*span)].transpose(0, 1) for each, span in ((q, rows), (k, columns), (v, columns))]
        expected[:, slice(*rows)], expected_lse[:, slice(*rows)] = by_definition(*own, causal=True)
    for most in 40, 1, None:
        out, lse = thrice(lambda most=most: attention(q, k, v, causal=True, lse=True, max_length=most, **offsets))
        close(out, expected.transpose(0, 1))
        close(lse, expected_lse, torch.float32)


def tables_out_of_range_stay_inside_the_tensors(device):
    """Q, K and V lie between NaNs, so a stray read shows. The kernel's own cases watch the writes."""
    memory = torch.full([3, 120, 1, 64], math.nan, dtype=torch.float16, device=device)
    q, k, v = memory[:, 40:80].copy_(random(device, 3, 40, 1, 64))
    batch = [each.view(2, 1, 20, 64) for each in (q, k, v)]
    for far in 2**31 - 1, 41:
        for wild in [-far, far, 0], [far, -far, far], [30, 10, far]:
            offsets, pair = table(device, *wild), table(device, *wild[:2])
            found = attention(q, k, v, q_offsets=table(device, 0, 20, 40), kv_offsets=offsets, causal=True)
            assert found.isfinite().all()
            attention(q, k, v, q_offsets=offsets, kv_offsets=offsets)  # Rows that no sequence owns are undefined.
            assert attention(*batch, kv_starts=pair, kv_lengths=pair.flip(0), q_lengths=pair).isfinite().all()
            assert attention(*batch, pages=pair.expand(2, 2)).isfinite().all()


def a_latent_cache_serves_as_keys_and_values(device):
    q, cache, other = random(device, 1, 16, 1, 576), random(device, 1, 1, 40, 576), random(device, 1, 1, 40, 576)
    for values in cache[..., :512], other[..., :512]:  # The second has the first's shapes and strides.
        close(thrice(lambda values=values: attention(q, cache, values)), sdpa(q, cache, values))


def an_fp8_cache_takes_any_scales_that_broadcast(device):
    q, k, v = random(device, 2, 4, 1, 64), *(random(device, 2, 2, 30, 64, deviation=2).to(E4M3) for _ in "kv")
    per_head, per_sequence = torch.tensor([0.5, 0.3], device=device), torch.tensor([[0.2], [0.4]], device=device)
    for k_scale, v_scale in (None, 0.25), (per_head, per_sequence):
        found = thrice(lambda k_scale=k_scale, v_scale=v_scale: attention(q, k, v, k_scale=k_scale, v_scale=v_scale))
        scales = (torch.as_tensor(1.0 if each is None else each, device=device) for each in (k_scale, v_scale))
        close(
            found,
            sdpa(q, *(each.double() * scale[..., None, None] for each, scale in zip((k, v), scales, strict=True))),
        )


def a_growing_cache_gives_each_steps_result(device):
    q, k, v = random(device, 1, 4, 1, 64), random(device, 1, 2, 600, 64), random(device, 1, 2, 600, 64)
    for length in (1, 2, 3, 4, 5, 63, 64, 65, 66, 67, 68, 590, 591, 592, 593) if q.is_cuda else (1, 65):
        for cache in (k[:, :, :length], v[:, :, :length]), (k[:, :, :length].clone(), v[:, :, :length].clone()):
            close(attention(q, *cache), sdpa(q, *cache))


def no_keys_leave_only_the_sinks(device):
    q, sinks = random(device, 5, 2, 64), torch.tensor([1.0, -2.0], device=device)
    offsets = {"q_offsets": table(device, 1, 4), "kv_offsets": table(device, 0, 0)}
    out, lse = attention(q, q[:0], q[:0], sinks=sinks, lse=True, **offsets)
    assert not out.any()
    assert lse.tolist() == [[-math.inf, sink, sink, sink, -math.inf] for sink in (1, -2)]


def bad_options_are_refused_by_name(device):
    batch, packed, offsets = random(device, 2, 2, 8, 64), random(device, 8, 2, 64), table(device, 0, 8)
    both, narrow = {"q_offsets": offsets, "kv_offsets": offsets}, batch.to(E4M3)
    for q, k, options, message in [
        (packed, packed, {}, r"must be \[batch, heads, length, dim\]"),
        (batch, batch, both, r"packed tensors must be \[tokens, heads, dim\]"),
        (packed, packed, {"q_offsets": offsets}, "either kv_offsets or pages"),
        (batch, batch, {"max_length": 8}, "need q_offsets"),
        (packed, packed, both | {"kv_offsets": offsets[:1]}, r"kv_offsets must have the shape \[2\]"),
        (packed, packed, both | {"q_offsets": offsets.long()}, "q_offsets must be torch.int32"),
        (packed, packed, both | {"kv_starts": offsets[:1]}, "kv_starts cannot go with offsets"),
        (packed, packed, both | {"max_length": -1}, "max_length must not be negative"),
        (batch, batch, {"sinks": batch[0, 0, 0, :3]}, r"sinks must have the shape \[2\]"),
        (batch, batch, {"scale": torch.tensor(0.5, requires_grad=True)}, "scale must be a number on the host"),
        (batch, batch, {"window": torch.tensor(4)}, "window must be a number on the host"),
        (batch, batch, {"window": [4, 0]}, "window must be a number on the host, not a list"),
        (batch, batch, {"causal": torch.tensor(True)}, "causal must be True or False, not a tensor"),
        (batch, batch, {"sinks": torch.empty(2, device="meta")}, "must be on one device"),
        (batch, batch, {"scale": math.inf}, "scale must be from 1e-30 to 1e"),
        (batch, batch, {"scale": 1e-46}, "scale must be from 1e-30 to 1e"),
        (batch, batch.to(torch.float8_e4m3fnuz), {}, "or float8_e4m3fn or float8_e5m2, not"),
        (batch, batch, {"softcap": -1.0}, "softcap"),
        (batch, batch, {"softcap": math.nan}, "softcap"),
        (batch, batch, {"k_scale": 2.0}, "go with an FP8 cache"),
        (batch, narrow, {"v_scale": torch.ones(3, device=device)}, r"v_scale must broadcast to \[2, 2\]"),
        (batch[..., :40], narrow[..., :40], {}, "multiples of 16"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            attention(q, k, k, **options)
    with pytest.raises(InvalidInput, match="v must be a tensor"):
        attention(batch, batch, None)
    assert attention(*[batch.to("meta")] * 3, kv_starts=offsets).is_meta  # as when a model's problems are listed


def the_options_compile_into_one_graph(device):
    def layer(x, offsets, sinks, cache):
        most = offsets.diff().max().item()  # It has no value while it is traced.
        packed = attention(x, x, x, q_offsets=offsets, kv_offsets=offsets, max_length=most, sinks=sinks, softcap=5.0)
        return attention(packed.transpose(0, 1)[None], cache, cache, k_scale=0.5)

    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens in 9, 12:
        given = random(device, tokens, 2, 32), table(device, 0, 4, tokens), random(device, 2)
        cache = random(device, 1, 2, tokens, 32).to(E4M3)
        with torch._dynamo.config.patch(capture_scalar_outputs=True):
            close(compiled(*given, cache), layer(*given, cache), within=0)


CASES = [
    left_padding_is_hidden,
    packed_sequences_do_not_depend_on_max_length,
    tables_out_of_range_stay_inside_the_tensors,
    a_latent_cache_serves_as_keys_and_values,
    an_fp8_cache_takes_any_scales_that_broadcast,
    a_growing_cache_gives_each_steps_result,
    no_keys_leave_only_the_sinks,
    bad_options_are_refused_by_name,
    the_options_compile_into_one_graph,
]
