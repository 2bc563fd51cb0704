"""The ops that the passes put into graphs. Each call is routed again, as a dynamic size may suit PyTorch better.

`setting` is the rule's. Without `waits`, PyTorch's op runs while ours is built.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.nn import functional

from warptune.runtime.ops.attention import ATTENTION, Operands, Options
from warptune.runtime.ops.matmul import GATED
from warptune.runtime.ops.op import OPS, Op
from warptune.runtime.routing.route import Declined, Route

NAMESPACE = "warptune_routed"
ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "relu": functional.relu,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}
GATED_FORMS = {"silu": "swiglu", "gelu_tanh": "geglu_tanh"}

# An op of ours with its tensors and options.
Call = tuple[Op, tuple[Any, ...], tuple[Any, ...]]


@cache
def route_of(setting: Any, waits: bool, over_tokens: bool = False) -> Route:
    """In a weight's gradient the sum runs over the tokens."""
    return Route(setting, ("k",), waits) if over_tokens else Route(setting, waits=waits)


class Routed:
    """`call` and `fallback` take the op's own parameters. Where a fallback gives None, ours runs regardless."""

    def __init__(self, name: str, parameters: str, call: Callable[..., Call], fallback: Callable[..., Any]) -> None:
        self.call, self._fallback, full_name = call, fallback, f"{NAMESPACE}::{name}"
        schema = f"({parameters}, str setting, bool waits, bool over_tokens) -> Tensor[]"
        torch.library.define(full_name, schema, tags=(torch.Tag.needs_fixed_stride_order,))
        torch.library.impl(full_name, "default", self._run)
        torch.library.register_fake(full_name, self._outputs)
        self.target = getattr(getattr(torch.ops, NAMESPACE), name).default

    def _run(self, *given: Any) -> list[torch.Tensor]:
        op, tensors, options = self.call(*given[:-3])
        try:
            return route_of(*given[-3:])(op, tensors, options)
        except Declined:
            with torch._C._DisableAutocast():  # A backward pass may run under it, and the graph's types are fixed.
                out = self._fallback(*given[:-3])
        return op(tensors, options, None) if out is None else [out]

    def _outputs(self, *given: Any) -> list[torch.Tensor]:
        op, tensors, options = self.call(*given[:-3])
        return op.outputs(tensors, *options)


def _matmul(a: Any, b: Any, bias: Any, residual: Any, activation: str) -> Call:
    residual = None if residual is None else residual.reshape(a.shape[0], b.shape[1])
    return OPS["matmul"], (a, b, None, bias, residual), (activation, None)


def _matmul_in_pytorch(a: Any, b: Any, bias: Any, residual: Any, activation: str) -> Any:
    out = torch.mm(a, b) if bias is None else torch.addmm(bias, a, b)
    out = out if activation == "none" else ACTIVATIONS[activation](out)
    return out if residual is None else out.add_(residual.reshape(out.shape))


def _gated(a: Any, gate: Any, up: Any, activation: str) -> Call:
    return GATED, (a, gate, up), (GATED_FORMS[activation],)


def _gated_in_pytorch(a: Any, gate: Any, up: Any, activation: str) -> Any:
    return ACTIVATIONS[activation](torch.mm(a, gate)).mul_(torch.mm(a, up))


def _grouped(a: Any, b: Any, offsets: Any) -> Call:
    return OPS["grouped_matmul"], (a, b, *[None] * 5, offsets), (str(a.dtype).removeprefix("torch."), True, None)


def _operands(q: Any, k: Any, v: Any, kv_lengths: Any = None, pages: Any = None) -> Operands:
    return Operands(q, k, v, None, kv_lengths, pages, *[None] * 6)


def _attention(
    q: Any, k: Any, v: Any, lengths: Any, pages: Any, causal: bool, window: int, scale: Any, lse: bool
) -> Call:
    if pages is not None:
        k, v = _as_pages(k), _as_pages(v)
    return ATTENTION, _operands(q, k, v, lengths, pages), Options(causal, window, scale, lse, 0.0, None)


def _attention_in_pytorch(
    q: Any, k: Any, v: Any, lengths: Any, pages: Any, causal: bool, window: int, scale: Any, lse: bool
) -> Any:
    """PyTorch cannot take over between the forward and the backward pass, nor read lengths and pages."""
    if lse or lengths is not None:
        return None
    (out,) = ATTENTION.outputs(_operands(q, k, v), *Options(causal, window, scale, lse, 0.0, None))
    (_, heads, queries, _), (_, kv_heads, keys, _), mask = q.shape, k.shape, None
    if 0 < window < keys or (causal and queries not in (1, keys)):
        mask = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        mask = mask.triu(keys - queries - window + 1) if window else mask
        k, v = (each.repeat_interleave(heads // kv_heads, 1) for each in (k, v))  # Few kernels take a mask and groups.
    is_causal = causal and mask is None and queries > 1
    found = functional.scaled_dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=True)
    return found if found.stride() == out.stride() else out.copy_(found)


def _as_pages(cache: torch.Tensor) -> torch.Tensor:
    """A view in which each key is a page: key j of sequence b is page `b * heads * length + j`."""
    batch, heads, length, dim = cache.shape
    pages = (batch - 1) * heads * length + length
    return cache.contiguous().as_strided((pages, heads, 1, dim), (dim, length * dim, dim, 1))


def _attention_backward(
    grad: Any, out: Any, lse: Any, q: Any, k: Any, v: Any, causal: bool, window: int, scale: Any
) -> Call:
    options = *Options(causal, window, scale, True, 0.0, None), torch.are_deterministic_algorithms_enabled()
    return OPS["attention_backward"], (grad, None, out, lse, *_operands(q, k, v)), options


_HEADS, _MASKING = "Tensor q, Tensor k, Tensor v", "bool causal, int window, float? scale"
MATMUL = Routed(
    "matmul", "Tensor a, Tensor b, Tensor? bias, Tensor? residual, str activation", _matmul, _matmul_in_pytorch
)
GATED_MATMUL = Routed("gated_matmul", "Tensor a, Tensor gate, Tensor up, str activation", _gated, _gated_in_pytorch)
GROUPED_MATMUL = Routed("grouped_matmul", "Tensor a, Tensor b, Tensor offsets", _grouped, torch._grouped_mm)
ATTEND = Routed(
    "attention", f"{_HEADS}, Tensor? lengths, Tensor? pages, {_MASKING}, bool lse", _attention, _attention_in_pytorch
)
ATTEND_BACKWARD = Routed(
    "attention_backward",
    f"Tensor grad, Tensor out, Tensor lse, {_HEADS}, {_MASKING}",
    _attention_backward,
    lambda *_: None,
)
