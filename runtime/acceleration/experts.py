"""transformers' experts: its own `grouped_mm` code sorts the tokens, and the two grouped products are routed."""

import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import nn

from warptune.runtime.acceleration.patch import Patch, wants_gradient
from warptune.runtime.acceleration.routed import EAGER, attempt, obstacle_to_training, without_data
from warptune.runtime.acceleration.source import Rule, rewritten
from warptune.runtime.ops.scaled import grouped_matmul
from warptune.runtime.routing.route import TRACED

_MOE = "transformers.integrations.moe"
_RULES = (Rule(("experts",), r"= _grouped_linear\(", "= _patch.grouped(_grouped_linear, "),)


def is_experts(module: nn.Module) -> bool:
    """Whether its `forward` is the one that dispatches on the config's `_experts_implementation`."""
    code = getattr(type(module).forward, "__code__", None)
    return _MOE in sys.modules and code is not None and code.co_filename == sys.modules[_MOE].__file__


class Experts(Patch):
    parts = ("experts",)

    def run(self, module: Any, /, *arguments: Any, **options: Any) -> Any:
        moe, name = sys.modules[_MOE], module.config._experts_implementation
        if name == "grouped_mm" and (found := rewritten(moe.ALL_EXPERTS_FUNCTIONS[name], _RULES)):
            return found.function(self, module, *arguments, **options)
        self.took("experts", f"the model is set to the implementation {name}")
        return type(module).forward(module, *arguments, **options)

    def grouped(
        self, stock: Any, x: Any, weight: Any, offsets: Any, bias: Any = None, is_transposed: bool = False
    ) -> Any:
        if self.took("experts", outcome := _grouped(x, weight if is_transposed else weight.mT, offsets)):
            return outcome if bias is None else outcome.add_(bias)
        return stock(x, weight, offsets, bias=bias, is_transposed=is_transposed)


def _grouped(x: Any, weight: Any, offsets: Any) -> Any:
    if type(x) is not torch.Tensor or type(weight) not in (torch.Tensor, nn.Parameter):
        return TRACED
    if x.dtype is not weight.dtype or x.itemsize != 2:
        return "its tokens and weights are not of one 16-bit type"
    key = "experts", x.shape, weight.shape, weight.stride(), x.dtype, x.is_cuda
    if not wants_gradient(x, weight):
        return attempt(key, EAGER, grouped_matmul, x, weight, offsets)

    def probes() -> Iterator[Callable[[], object]]:
        rows, matrices, ends = map(without_data, (x, weight, offsets))
        yield partial(grouped_matmul, rows, matrices, ends, config=EAGER.probing(x))
        yield partial(
            grouped_matmul, rows.new_empty(len(x), weight.shape[2]), matrices.mT, ends, config=EAGER.probing(x)
        )

    obstacle = obstacle_to_training(("trained", *key), (x, weight), probes, any)
    return obstacle or _Grouped.apply(x, weight, offsets)  # type: ignore[no-untyped-call]


def _product(x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor) -> Any:
    with torch.no_grad():
        outcome = _grouped(x, weight, offsets)
    return torch._grouped_mm(x, weight, offsets) if type(outcome) is str else outcome


class _Grouped(torch.autograd.Function):
    """The weights' gradient sums over each expert's tokens, for which only PyTorch has a kernel."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, weight: torch.Tensor, offsets: torch.Tensor) -> Any:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight, offsets)
        return _product(x, weight, offsets)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (x, weight, offsets), grad = ctx.saved_tensors, grad.contiguous()
        multiply: Any = torch._grouped_mm if torch.is_grad_enabled() else _product
        grad_x, grad_weight = multiply(grad, weight.mT, offsets) if ctx.needs_input_grad[0] else None, None
        if x is not None:  # In the weights' own layout.
            by_rows = weight.stride(2) == 1
            grad_weight = torch._grouped_mm(x.T, grad, offsets) if by_rows else torch._grouped_mm(grad.T, x, offsets).mT
        return grad_x, grad_weight, None
