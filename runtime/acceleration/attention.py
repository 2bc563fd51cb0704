"""Attention: in place of `scaled_dot_product_attention`, and of transformers' `sdpa` and some of its `eager` ones."""

import inspect
import operator
import sys
from dataclasses import replace
from functools import lru_cache, partial
from types import SimpleNamespace
from typing import Any

import torch

from warptune.errors import InvalidInput
from warptune.kernels.attention_backward.problem import WIDEST_HEAD
from warptune.runtime.acceleration.listing import as_ours_lie
from warptune.runtime.acceleration.masks import ARBITRARY, Pattern, pattern_of
from warptune.runtime.acceleration.patch import Patch, wants_gradient
from warptune.runtime.acceleration.routed import EAGER, FUSED, READY, attempt, obstacle_to_training, without_data
from warptune.runtime.ops.attention import ATTENTION, Operands, Options, attention
from warptune.runtime.ops.op import OPS
from warptune.runtime.ops.operands import autocast
from warptune.runtime.routing.route import (
    LISTED,
    TRACED,
    Declined,
    Route,
    is_listed_on_meta,
    is_traced,
    listeners,
    remembered,
)

_DROPOUT = "it has dropout"
_WAITING = {route: replace(route, waits=True) for route in (EAGER, FUSED)}
_EAGER_PARAMETERS = {"module", "query", "key", "value", "attention_mask", "scaling", "dropout", "softcap", "kwargs"}


def sdpa(patch: Patch, stock: Any, *arguments: Any, **options: Any) -> Any:
    outcome: Any = "it is another function of that name"
    if stock is torch._C._nn.scaled_dot_product_attention:
        outcome = _as_sdpa(*arguments, **options)
    return outcome if patch.took("attention", outcome) else stock(*arguments, **options)


def _as_sdpa(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if attn_mask is not None or dropout_p:
        return _DROPOUT if dropout_p else "it has a mask"
    if reason := _obstacle(query, key, value):
        return reason
    if (query.shape[1] != key.shape[1] and not enable_gqa) or (is_causal and query.shape[2] != key.shape[2]):
        return "its heads are broadcast, or its diagonal starts at the first key"
    return _attended(None, query, key, value, None, bool(is_causal), {"scale": scale})


def attend(patch: Patch, stock: Any, module: Any, q: Any, k: Any, v: Any, mask: Any, **options: Any) -> Any:
    """In place of the function that transformers' `AttentionInterface` gave."""
    if patch.took("attention", outcome := _as_interface(stock, module, q, k, v, mask, options)):
        return outcome.transpose(1, 2).contiguous(), None
    return stock(module, q, k, v, mask, **options)


def _as_interface(stock: Any, module: Any, q: Any, k: Any, v: Any, mask: Any, given: dict[str, Any]) -> Any:
    if given.get("dropout"):
        return _DROPOUT
    if reason := _obstacle(q, k, v):
        return reason
    if q.shape[1] != k.shape[1] * getattr(module, "num_key_value_groups", 1):
        return "its heads are broadcast"
    options, causal = {"scale": given.get("scaling")}, False
    if stock is getattr(sys.modules.get("transformers.integrations.sdpa_attention"), "sdpa_attention_forward", None):
        if given.get("position_bias") is not None:
            return "it has a position bias"
        causal = getattr(module, "is_causal", True) if given.get("is_causal") is None else given["is_causal"]
        if causal := bool(causal and mask is None and q.shape[2] > 1):
            if k.shape[2] < q.shape[2]:
                return ARBITRARY
            if k.shape[2] > q.shape[2]:  # An empty static cache.
                k, v = k[:, :, : q.shape[2]], v[:, :, : q.shape[2]]
    else:  # Its `sdpa` has neither sinks nor a cap, so these models run `eager` for want of a kernel.
        options |= {"sinks": given.get("s_aux"), "softcap": given.get("softcap")}
        has_sinks, is_capped = options["sinks"] is not None, bool(options["softcap"])
        if not ((has_sinks or is_capped) and options["scale"] and _is_the_usual_eager(stock, has_sinks, is_capped)):
            return "the model is set to another implementation than sdpa"
        if given.get("output_attentions") or module.config.output_attentions or _is_watched(module):
            return "its weights may be wanted"
        if mask is not None and mask.dtype == torch.bool:  # It would be added as ones.
            return ARBITRARY
    return _attended(module, q, k, v, mask, causal, options)


def _is_watched(module: Any) -> bool:
    """transformers leaves hooks of its own, which record only where `output_attentions` is set."""
    return any(
        not getattr(hook, "__module__", "").startswith("transformers.") for hook in module._forward_hooks.values()
    )


def _obstacle(q: Any, k: Any, v: Any) -> str | None:
    if not type(q) is type(k) is type(v) is torch.Tensor or q.is_nested:
        return TRACED
    state = torch._C
    if not (state._get_flash_sdp_enabled() or state._get_mem_efficient_sdp_enabled() or state._get_cudnn_sdp_enabled()):
        return "the program has asked for PyTorch's unfused attention"
    return None if q.dim() == k.dim() == v.dim() == 4 else "its tensors are not [batch, heads, length, dim]"


def _attended(layer: object, q: Any, k: Any, v: Any, mask: Any, causal: bool, options: dict[str, Any]) -> Any:
    if torch._C._is_any_autocast_enabled():
        q, k, v = autocast(q), autocast(k), autocast(v)
    (batch, _, queries, _), (_, kv_heads, keys, _) = q.shape, k.shape
    trains = wants_gradient(q, k, v, options.get("sinks"))
    key = (
        "attention",
        q.shape,
        kv_heads,
        (keys - 1).bit_length(),
        q.dtype,
        q.is_cuda,
        trains,
        mask is None,
        len(options),
    )
    if reason := remembered.get(key):
        return reason
    if mask is None:
        route = EAGER if len(options) == 1 else FUSED
        return _attempt(key, trains, route, operator.call, q, k, v, causal=causal, **options)
    if type(mask) is not torch.Tensor or mask.requires_grad or mask.is_meta or not (q.numel() and keys):
        return TRACED
    if is_traced((q, mask)) and not is_listed_on_meta(q):
        return TRACED
    if mask.shape not in ((batch, 1, queries, keys), (1, 1, queries, keys)) or not (
        q.is_meta or mask.device == q.device
    ):
        return ARBITRARY
    if not (mask.dtype == torch.bool or mask.is_floating_point()):
        return ARBITRARY
    if isinstance(pattern := pattern_of(mask, batch, layer), str):
        return pattern
    if pattern.has_empty_rows and mask.dtype != torch.bool and options.get("sinks") is None:
        return "its mask is added, and so spreads a padded query over all keys"
    return _attempt(key, trains, FUSED, partial(_by_pattern, pattern), q, k, v, **options)


def _attempt(key: tuple[object, ...], trains: bool, route: Route, call: Any, *tensors: Any, **options: Any) -> Any:
    op = _with_gradient if trains else attention
    if listeners:
        outcome = attempt(key, route, call, partial(_listed, op), *map(as_ours_lie, tensors), **options)
        return outcome if type(outcome) is str else LISTED
    outcome = attempt(key, route, call, op, *tensors, **options)
    if trains and type(outcome) is not str:  # Another mask's refusal must not reach a checkpoint's second pass.
        remembered.put(key, READY)
    return outcome


def _listed(op: Any, q: Any, k: Any, v: Any, **options: Any) -> Any:
    """It gives a blank, as a pattern may take a second call."""
    try:
        return op(q, k, v, **options)
    except Declined as declined:
        if declined.reason is not LISTED:
            raise
        return q.new_empty(*q.shape[:3], v.shape[3])


def _by_pattern(pattern: Pattern, op: Any, q: Any, k: Any, v: Any, **options: Any) -> Any:
    if pattern.keys < k.shape[2]:
        k, v = k[:, :, : pattern.keys], v[:, :, : pattern.keys]
    options["kv_starts"] = pattern.starts
    if not pattern.causal:
        return op(q, k, v, kv_lengths=pattern.ends, **options)
    out = op(q, k, v, causal=True, window=pattern.window, **options)
    if pattern.ends is None:
        return out
    # A loss or a pooling may well use the padding's rows, so they get what PyTorch gives them.
    first, queries = pattern.first_padded, q.shape[2]
    padding = op(q[:, :, first:], k, v, kv_lengths=pattern.ends, **options)
    positions = torch.arange(pattern.keys - queries + first, pattern.keys, device=q.device)
    is_padding = (positions >= pattern.ends[:, None])[:, :, None, None]
    out, padding = out.transpose(1, 2), padding.transpose(1, 2)
    return torch.cat([out[:, :first], padding.where(is_padding, out[:, first:])], 1).transpose(1, 2)


def _with_gradient(q: Any, k: Any, v: Any, *, config: Route, sinks: Any = None, **options: Any) -> Any:
    """As the op `attention`. PyTorch cannot take over between the passes, so both must be built before either runs."""
    if q.shape[-1] > WIDEST_HEAD:
        raise Declined(f"there is no gradient for heads wider than {WIDEST_HEAD}")
    tables, scalars = (options.pop("kv_lengths", None), options.pop("kv_starts", None)), _options(**options)
    given = _operands(q, k, v, None if sinks is None else sinks.float(), *tables)

    def probes() -> list[Any]:
        bare, probe = Operands(*map(without_data, given)), config.probing(q)
        out, lse = ATTENTION.outputs(bare, *scalars)
        return [partial(ATTENTION, bare, scalars, probe), partial(_gradients, out, out, lse, bare, scalars, probe)]

    layouts = [None if each is None else (each.shape, each.stride(), each.dtype) for each in given]
    key = "trained attention", q.is_cuda, config, scalars, *layouts
    try:
        reason = obstacle_to_training(key, given, probes, all)
    except InvalidInput as error:
        raise Declined(str(error)) from None
    if reason:
        raise Declined(reason, is_final=bool(remembered.get(key)))
    return _Attention.apply(_WAITING[config], scalars, *given)  # type: ignore[no-untyped-call]


def _options(causal: bool = False, window: int = 0, scale: Any = None, softcap: Any = None) -> Options:
    return Options(causal, window, scale, True, softcap or 0.0, None)


def _operands(q: Any, k: Any, v: Any, sinks: Any, kv_lengths: Any, kv_starts: Any) -> Operands:
    nothing: Any = dict.fromkeys(Operands._fields)
    return Operands(**nothing)._replace(q=q, k=k, v=v, sinks=sinks, kv_lengths=kv_lengths, kv_starts=kv_starts)


def _gradients(grad: Any, out: Any, lse: Any, given: Any, options: Options, config: Any) -> Any:
    scalars = *options, torch.are_deterministic_algorithms_enabled()
    return OPS["attention_backward"]((grad, None, out, lse, *given), scalars, config)


def _surely(call: Any, route: Route) -> Any:
    try:
        return call(route)
    except Declined:
        return call(None)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, route: Route, options: Options, *given: Any) -> Any:
        out, lse = _surely(partial(ATTENTION, given, options), route)
        ctx.route, ctx.options = route, options
        ctx.save_for_backward(out, lse, *given)
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        out, lse, *given = ctx.saved_tensors
        if any(
            size > 1 and own != usual for size, own, usual in zip(out.shape, grad.stride(), out.stride(), strict=True)
        ):
            grad = torch.empty_like(out).copy_(grad)  # The layout for which it was built.
        found = _surely(partial(_gradients, grad, out, lse, given, ctx.options), ctx.route)
        named = dict(zip(("q", "k", "v", "sinks"), found, strict=False))
        return None, None, *map(named.get, Operands._fields)


@lru_cache(maxsize=256)
def _is_the_usual_eager(stock: Any, has_sinks: bool, is_capped: bool) -> bool:
    """Each model has a function of its own, so it is tried on a few numbers. It must not look for further options."""
    if not inspect.isfunction(stock) or stock.__name__ != "eager_attention_forward":
        return False
    if not set(inspect.signature(stock).parameters) <= _EAGER_PARAMETERS:
        return False
    if {"getattr", "hasattr", "get", "pop"} & set(stock.__code__.co_names):
        return False
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        q, k, v = torch.randn(3, 1, 4, 5, 8, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        mask, sinks = torch.full((1, 1, 5, 5), -1e30, dtype=torch.float32).triu(1), q[0, :, 0, 0]
        scores = q @ k[:, :2].repeat_interleave(2, 1).mT * 0.7
        scores = ((scores / 3).tanh() * 3 if is_capped else scores) + mask
        if has_sinks:
            scores = torch.cat([scores, sinks[None, :, None, None].expand(1, 4, 5, 1)], -1)
        expected = (scores.softmax(-1)[..., :5] @ v[:, :2].repeat_interleave(2, 1)).transpose(1, 2)
        module = SimpleNamespace(num_key_value_groups=2, training=False, sinks=sinks if has_sinks else None)
        options = {"s_aux": module.sinks, "softcap": 3.0 if is_capped else None}
        try:
            return bool(
                torch.allclose(
                    stock(module, q, k[:, :2], v[:, :2], mask, scaling=0.7, **options)[0], expected, atol=1e-5
                )
            )
        except Exception:
            return False
