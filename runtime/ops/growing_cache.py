"""Keeps attention off the first-call path while its cache grows, as it does at each step of decoding.

Lengths that round alike share a config. Where the portable kernel reads a contiguous cache they also share a recording,
in which only the arguments that describe the cache are replaced.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch

from warptune.kernels.attention.portable.device import portable_attention
from warptune.kernels.attention.portable.launch import cache_arguments
from warptune.kernels.attention.problem import AttentionProblem, rounded_length
from warptune.kernels.common.repacking import LINE_BYTES
from warptune.kernels.core.launching import device_of
from warptune.records import Device
from warptune.runtime.lookup.resolver import configs, registry
from warptune.runtime.ops import op
from warptune.runtime.ops.launch_recorder import Tensors
from warptune.runtime.ops.launch_replay import Binder, descriptor_binder, pointer_binder, tuple_binder

_K, _V, _KV_LEN = map(portable_attention.arg_names.index, ("k", "v", "kv_len"))


class GrowingCacheOp(op.Op):
    """Its first three tensors are q, k and v. `is_contiguous` says whether k's third axis is a sequence's keys."""

    def __init__(
        self, name: str, parameters: str, outputs: Any, arrange: Any, is_contiguous: Callable[[Any], bool]
    ) -> None:
        super().__init__(name, parameters, outputs, arrange, (1, 2))
        self._is_contiguous = is_contiguous

    def _first_state(self, tensors: Tensors, options: tuple[Any, ...]) -> op.SignatureState:
        state = super()._first_state(tensors, options)
        if (key := self._neighbourhood(tensors, options)) is None:
            return state
        earlier, (k, v) = op._signatures.get(key), cast(Sequence[torch.Tensor], tensors[1:3])
        if earlier and earlier.plan and earlier.plan[1]["implementation"] == "portable":
            (problem, config), length = earlier.plan, k.shape[2]
            is_routed = isinstance(options[-1], op.Planner)  # Its bucket has one config.
            if is_routed or not _has_own_config(problem, (problem.kv_len, length), device_of(k)):
                state.plan = problem.model_copy(update={"kv_len": length}), config  # So this call is recorded.
                if earlier.replay:
                    described_k, described_v = cache_arguments(problem, config, k, v)
                    changes = {_K: _binder(described_k, 1), _V: _binder(described_v, 2), _KV_LEN: length}
                    state.replay, state.is_recorded = earlier.replay.with_arguments(changes), True
                    return state
        op._signatures.put(key, state)
        return state

    def _neighbourhood(self, tensors: Tensors, options: tuple[Any, ...]) -> tuple[object, ...] | None:
        """A signature with the cache's length rounded. Of its strides it keeps what decides checks and builds."""
        q, k, v, *tables = tensors
        if not (k is not None and v is not None and k.dim() == v.dim() == 4 and self._is_contiguous(tensors)):
            return None
        (*_, length, _), k_strides, v_strides = k.shape, k.stride(), v.stride()
        if length < 2 or v.shape[2] != length:
            return None
        if (is_latent := k.data_ptr() == v.data_ptr()) and k_strides != v_strides:
            return None
        parts = [self, options, rounded_length("kv_len", length), is_latent]
        for cache, (batch_stride, head_stride, *within) in (k, k_strides), (v, v_strides):
            (batch, heads, _, dim), size = cache.shape, cache.itemsize
            if min(batch_stride, head_stride) < dim or (batch_stride | head_stride) * size % 16:
                return None
            wide = batch_stride * size >= 2**31, head_stride * size >= 2**31
            parts += batch, heads, dim, *within, wide, head_stride < within[0]
            parts += cache.dtype, cache.device, cache.data_ptr() % LINE_BYTES
        for each in q, *tables:
            if each is None:
                parts.append(None)
            else:
                parts += each.shape, each.stride(), each.dtype, each.device, each.data_ptr() % LINE_BYTES
        return tuple(parts)


def _has_own_config(like: AttentionProblem, lengths: Sequence[int], device: Device) -> bool:
    kernel, sizes = registry().get("attention"), {"batch": like.batch, "q_len": like.q_len}
    return any(configs().is_stored(kernel, sizes | {"kv_len": length}, device) for length in lengths)


def _binder(described: Any, root: int) -> Binder | None:
    """For a cache that is the call's tensor number `root`, as a descriptor or a pointer with strides."""
    if described is None:
        return None
    if isinstance(described, tuple):
        return tuple_binder([None, *described[1:]], [(0, pointer_binder(root, 0))])
    return descriptor_binder(described, pointer_binder(root, 0))
