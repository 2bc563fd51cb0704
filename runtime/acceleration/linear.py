"""Linear layers: alone, with their gradients, and several as one product with an activation or a residual."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from warptune.runtime.acceleration.patch import IN_TRAINING, NOT_JOINED, Patch, may_bypass, wants_gradient
from warptune.runtime.acceleration.routed import EAGER, IN_HAND, attempt, obstacle_to_training, repeated, without_data
from warptune.runtime.acceleration.weights import joined
from warptune.runtime.ops.matmul import matmul
from warptune.runtime.routing.route import TRACED, Route, listeners, remembered

NOT_PLAIN = "a layer has a hook, an adapter or a computed weight, or is of another kind"
# In a weight's gradient the sum runs over the tokens.
_OVER_TOKENS = Route("eager", counts=("k",))
_CONVERTED = "autocast has to convert an operand"
_ELIGIBLE = {torch.float32, torch.float16, torch.bfloat16}
_PLAIN = torch.Tensor, nn.Parameter
_GATED = {"silu": "swiglu", "gelu_tanh": "geglu_tanh"}
_ACTIVATIONS: dict[object, str] = {functional.silu: "silu", functional.gelu: "gelu", functional.relu: "relu"}
_OF_TRANSFORMERS = {"SiLUActivation": "silu", "GELUActivation": "gelu", "GELUTanh": "gelu_tanh"}
_OF_TRANSFORMERS |= {"NewGELUActivation": "gelu_tanh"}


class Linear(Patch):
    parts = ("linear",)

    def run(self, module: Any, /, input: torch.Tensor) -> Any:
        weight, bias = _weight_and_bias(module)
        outcome = _alone(input, weight, bias)
        return outcome if self.took("linear", outcome) else functional.linear(input, weight, bias)


class Conv1D(Patch):
    """transformers' linear layer whose weight is [in, out], as in GPT-2."""

    parts = ("linear",)

    def run(self, module: Any, /, x: torch.Tensor) -> Any:
        outcome = _alone(x, module.weight, module.bias, is_transposed=True)
        return outcome if self.took("linear", outcome) else type(module).forward(module, x)


def _weight_and_bias(layer: Any) -> tuple[Any, Any]:
    """`Module.__getattr__` is slow. It is needed where an attribute or a subclass's property may stand for them."""
    attributes = layer.__dict__
    if type(layer) is nn.Linear and "weight" not in attributes and "bias" not in attributes:
        parameters = attributes["_parameters"]
        if "weight" in parameters and "bias" in parameters:
            return parameters["weight"], parameters["bias"]
    return layer.weight, layer.bias


def _obstacle(x: Any, weight: Any) -> str | None:
    if type(x) not in _PLAIN or type(weight) not in _PLAIN:
        return TRACED
    if x.is_nested or not x.layout is weight.layout is torch.strided:
        return "it has a nested or sparse tensor"
    if torch._C._is_any_autocast_enabled() and not x.dtype == weight.dtype == torch.get_autocast_dtype(x.device.type):
        return _CONVERTED
    return None


def _alone(x: Any, weight: Any, bias: Any, is_transposed: bool = False) -> Any:
    if (reason := _obstacle(x, weight)) and reason is not _CONVERTED:
        return reason
    if not wants_gradient(x, weight, bias):
        return reason or _linear(x, weight.T if is_transposed else weight, bias)
    if reason and not (torch.is_autocast_enabled(x.device.type) and {x.dtype, weight.dtype} <= _ELIGIBLE):
        return reason
    return _trained(x, weight, bias, is_transposed, torch.get_autocast_dtype(x.device.type) if reason else None)


def _linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
    key = "linear", x.shape, weight.stride(), weight.shape, x.dtype, x.is_cuda, bias is None
    return remembered.get(key) or attempt(key, EAGER, matmul, x, weight.T, bias=bias)


def _trained(x: Any, weight: Any, bias: Any, is_transposed: bool, converted: torch.dtype | None) -> Any:
    """`converted` is autocast's type, if an operand has another."""

    def operands(*given: Any) -> tuple[Any, ...]:
        if converted:  # On a GPU `einsum` takes a weight's conversion from autocast's cache.
            given = tuple(each if each is None else torch.einsum("...", each).to(converted) for each in given)
        return given[0], given[1].T if is_transposed else given[1], given[2]

    def probes() -> Iterator[Callable[[], object]]:
        rows, matrix, added = operands(*map(without_data, (x, weight, bias)))
        rows = rows.reshape(-1, x.shape[-1])
        grad = rows.new_empty(len(rows), len(matrix))
        yield partial(matmul, rows, matrix.T, bias=added, config=EAGER.probing(x))
        if x.requires_grad:
            yield partial(matmul, grad, matrix, config=EAGER.probing(x))
        if weight.requires_grad:
            yield partial(matmul, grad.T, rows, config=_OVER_TOKENS.probing(x))

    if x.dim() == 0 or x.numel() == 0:
        return "it is empty"
    kinds = x.dtype, converted, x.is_cuda, is_transposed, bias is None, x.requires_grad, weight.requires_grad
    obstacle = obstacle_to_training(("trained", x.shape, weight.shape, kinds), (x, weight, bias), probes, any)
    return obstacle or _Linear.apply(*operands(x, weight, bias))  # type: ignore[no-untyped-call]


def _product(route: Route, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    outcome = attempt(("product", route, a.shape, b.shape, a.dtype, a.is_cuda), route, matmul, a, b)
    return a @ b if type(outcome) is str else outcome


class _Linear(torch.autograd.Function):
    """Each of its three products is routed on its own. Like PyTorch's, it saves only what a gradient needs."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight if ctx.needs_input_grad[0] else None)
        outcome = _linear(x, weight, bias)
        # A view that is made in here could not be changed in place.
        return functional.linear(x, weight, bias).detach() if type(outcome) is str else outcome

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weight), rows = ctx.saved_tensors, grad.reshape(-1, grad.shape[-1]).contiguous()
        return (
            None if weight is None else _product(EAGER, rows, weight).view(*grad.shape[:-1], -1),
            None if x is None else _product(_OVER_TOKENS, rows.T, x.reshape(len(rows), -1)),
            rows.sum(0) if ctx.needs_input_grad[2] else None,
        )


def fused(x: Any, layers: tuple[Any, ...], epilogue: str | None = "none", residual: Any = None) -> Any:
    """The layers' outputs side by side, from one product, or why not."""
    if epilogue is None:
        return "its activation has a hook, or is not one of the epilogues"
    parameters: list[Any] = []
    for layer in layers:
        if not may_bypass(layer, Linear):
            return NOT_PLAIN
        parameters += _weight_and_bias(layer)
    return repeated(_fused, (x, parameters[0], parameters[1], residual), (epilogue,), parameters[2:])


def _fused(route: Any, x: Any, weight: Any, bias: Any, residual: Any, epilogue: str, *others: Any) -> Any:
    weights, biases = (weight, *others[::2]), (bias, *others[1::2])
    if wants_gradient(x, residual, *weights, *biases):
        return IN_TRAINING
    if reason := _obstacle(x, weights[0]):
        return reason
    key = "fused", x.shape, weights[-1].shape, len(weights), x.dtype, x.is_cuda, epilogue, residual is None
    if reason := remembered.get(key):
        return reason
    if any(type(weight) not in _PLAIN for weight in weights) or len({bias is None for bias in biases}) > 1:
        return NOT_PLAIN
    if epilogue in _GATED.values() and weights[0].shape != weights[1].shape:
        return "its gate is broadcast"
    if not others:
        weight = weight.T
    elif listeners and weights[0].itemsize == 2:  # As they would lie on a GPU. Only their layout is read.
        weight = weights[0].new_empty(sum(map(len, weights)), weights[0].shape[1]).T
        bias = None if biases[0] is None else torch.cat(biases)
    else:
        weight, bias = joined(weights), None if biases[0] is None else joined(biases)
        if weight is None or (bias is None and biases[0] is not None):
            return NOT_JOINED
    return attempt(key, route, matmul, x, weight, bias=bias, epilogue=epilogue, residual=residual)


def epilogue_of(activation: Any) -> str | None:
    if not isinstance(activation, nn.Module):
        return _ACTIVATIONS.get(activation)
    kind = type(activation)
    if activation._forward_hooks or activation._forward_pre_hooks or "forward" in vars(activation):
        return None
    if kind is nn.GELU:
        return "gelu" if activation.approximate == "none" else "gelu_tanh"
    if kind.__module__ == "transformers.activations":
        return _OF_TRANSFORMERS.get(kind.__name__)
    return "silu" if kind is nn.SiLU else "relu" if kind is nn.ReLU else None


def unfused(outcome: str, layer: Any, x: Any) -> Any:
    return type(layer).forward(layer, x) if outcome in IN_HAND else layer(x)


def project(patch: Patch, x: Any, *layers: Any) -> Any:
    if patch.took("qkv", outcome := fused(x, layers)):
        # `split` would forbid changing them in place under autograd.
        return outcome.unsafe_split_with_sizes([_weight_and_bias(layer)[0].shape[0] for layer in layers], -1)
    return [unfused(outcome, layer, x) for layer in layers]


def gated(patch: Patch, activation: Any, gate: Any, up: Any, x: Any) -> Any:
    if patch.took("gate and up", outcome := fused(x, (gate, up), _GATED.get(epilogue_of(activation) or ""))):
        return outcome
    return activation(unfused(outcome, gate, x)) * unfused(outcome, up, x)


def activated(patch: Patch, activation: Any, layer: Any, x: Any) -> Any:
    if patch.took("activation", outcome := fused(x, (layer,), epilogue_of(activation))):
        return outcome
    return activation(unfused(outcome, layer, x))
