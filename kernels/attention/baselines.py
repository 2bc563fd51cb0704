"""The back ends of PyTorch's `scaled_dot_product_attention`, and FlashAttention where it is installed, as baselines."""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.attention.reference import attention, keys_and_values, unpacked, visible
from warptune.kernels.attention.tensors import Tensors
from warptune.kernels.core.baselines import accepted, rivals

_FUSED = {
    "sdpa cudnn": SDPBackend.CUDNN_ATTENTION,
    "sdpa flash": SDPBackend.FLASH_ATTENTION,
    "sdpa efficient": SDPBackend.EFFICIENT_ATTENTION,
}
# By module. `fa3_fwd_interface` is a build of the forward pass alone; the whole library takes its place.
_FLASH = {
    "flash_attn": "FlashAttention-2",
    "fa3_fwd_interface": "FlashAttention-3",
    "flash_attn_interface": "FlashAttention-3",
}
_LARGEST_MASK = 2**30


def baselines(problem: AttentionProblem, tensors: Tensors) -> dict[str, Callable[[], Any]]:
    return pytorch(problem, tensors) | (flash_attention(problem, tensors) if tensors.q.is_cuda else {})


def flash_attention(problem: AttentionProblem, tensors: Tensors) -> dict[str, Callable[[], Any]]:
    """Its call for a cache serves prefill too, chooses its own splits, and has our diagonal."""

    def prepare(library: Any) -> Callable[[], torch.Tensor]:
        if problem.sinks or problem.fp8:
            raise ValueError("it takes no sinks, and an FP8 cache only with FP8 queries")
        if problem.packed and problem.page_size:
            raise ValueError("it is given packed queries only with packed keys")
        if problem.lengths and problem.q_len > 1:
            raise ValueError("it takes queries of different lengths only packed end to end")
        # It reads whole tiles, so past a sequence's end it needs finite values and real pages, as an engine has there.
        q, k, v = (each.nan_to_num().transpose(1, 2) for each in (tensors.q, tensors.k, tensors.v))
        options: dict[str, Any] = {"softmax_scale": tensors.scale, "causal": problem.causal}
        if problem.softcap:
            options["softcap"] = problem.softcap
        if problem.window:
            options["window_size"] = problem.window - 1, 0 if problem.causal else problem.window - 1
        if problem.packed:
            packed = q[0], k[0], v[0], tensors.q_offsets, tensors.kv_offsets, problem.q_len, problem.kv_len
            return lambda: library.flash_attn_varlen_func(*packed, **options).transpose(0, 1)[None]
        options["cache_seqlens"] = tensors.kv_lengths
        if problem.left_padding:
            options["cache_leftpad"] = tensors.kv_starts
        if problem.latent and (width := problem.v_head_dim) < problem.head_dim:  # it takes the queries in two parts
            q, k, v, options["qv"] = q[..., width:], k[..., width:], k[..., :width], q[..., :width]
        if tensors.pages is not None:
            options["block_table" if library.__name__ == "flash_attn" else "page_table"] = tensors.pages.clamp(
                0, len(k) - 1
            )
            if tensors.kv_lengths is None:
                options["cache_seqlens"] = tensors.pages.new_full([problem.batch], problem.kv_len)
        return lambda: library.flash_attn_with_kvcache(q, k, v, **options).transpose(1, 2)

    def expected() -> torch.Tensor:
        out, lse = attention(problem, tensors)
        return out.masked_fill_(lse[..., None] == -math.inf, math.nan) if problem.ragged else out

    return rivals(_FLASH, prepare, expected)


def pytorch(problem: AttentionProblem, tensors: Tensors) -> dict[str, Callable[[], Any]]:
    """SDPA knows no pages, offsets, lengths or FP8, so it gets a padded 16-bit copy and a mask, both untimed."""
    if problem.softcap or problem.sinks:  # SDPA has neither
        return {"unfused": lambda: attention(problem, tensors, tensors.q.dtype)[0]}
    if problem.packed:
        problem, tensors = unpacked(problem, tensors)
    k, v = keys_and_values(problem, tensors, tensors.q.dtype)
    q = tensors.q.nan_to_num() if problem.ragged else tensors.q
    options = {"scale": tensors.scale, "enable_gqa": problem.group > 1}
    if (masking := _masking(problem, tensors)) is None:
        return {}
    calls = {name: partial(_run, backend, q, k, v, **options, **masking) for name, backend in _FUSED.items()}
    if "attn_mask" in masking and not (problem.ragged or problem.window) and problem.q_len < problem.kv_len:
        from torch.nn.attention.bias import causal_lower_right  # it imports torch's compiler, which takes seconds

        for name in "sdpa flash", "sdpa efficient":  # these two have our diagonal built in
            calls[name] = partial(calls[name], attn_mask=causal_lower_right(problem.q_len, problem.kv_len))
    with warnings.catch_warnings(action="ignore"):  # a back end that refuses also warns
        # The unfused one holds all the scores in memory, and is never the fastest.
        unfused = {"sdpa math": partial(_run, SDPBackend.MATH, q, k, v, **options, **masking)}
        return accepted(calls) or accepted(unfused)


def _masking(problem: AttentionProblem, tensors: Tensors) -> dict[str, Any] | None:
    """SDPA's arguments, or None if the mask is too large. Its `is_causal` starts at the top left."""
    if not (problem.ragged or problem.window):
        if not problem.causal or problem.q_len == 1:
            return {}
        if problem.q_len == problem.kv_len:
            return {"is_causal": True}
    if (problem.batch if problem.ragged else 1) * problem.q_len * problem.kv_len > _LARGEST_MASK:
        return None
    # SDPA would turn a boolean mask into this at every call.
    seen = visible(problem, tensors)[:, None]
    return {"attn_mask": torch.zeros_like(seen, dtype=tensors.q.dtype).masked_fill_(~seen, -math.inf)}


def _run(backend: SDPBackend, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any) -> torch.Tensor:
    with sdpa_kernel(backend):
        return functional.scaled_dot_product_attention(q, k, v, **options)
