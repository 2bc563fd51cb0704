"""RMS norms, alone or with the residual before them, and the rotary embedding with the heads' norms before it."""

from functools import lru_cache, partial
from typing import Any

import torch
from torch import nn

from warptune.kernels.rotary.kernel import rotated
from warptune.kernels.rowwise.backward.kernel import LONGEST_ROW
from warptune.kernels.rowwise.reference import gradients
from warptune.runtime.acceleration.linear import NOT_PLAIN
from warptune.runtime.acceleration.listing import note_turned
from warptune.runtime.acceleration.patch import IN_TRAINING, Patch, may_bypass, patch_of, wants_gradient
from warptune.runtime.acceleration.routed import FUSED, IN_HAND, attempt, obstacle_to_training, repeated, without_data
from warptune.runtime.acceleration.source import body_of, is_as_imported
from warptune.runtime.ops.op import OPS
from warptune.runtime.ops.rms_norm import rms_norm
from warptune.runtime.ops.rotary import rotary
from warptune.runtime.routing.route import TRACED

_WIDENED = """input_dtype = hidden_states.dtype
hidden_states = hidden_states.to(torch.float32)
variance = hidden_states.pow(2).mean(-1, keepdim=True)
hidden_states = hidden_states * torch.rsqrt(variance + self.variance_epsilon)
"""
_GEMMA = """output = self._norm(x.float())
output = output * (1.0 + self.weight.float())
return output.type_as(x)
return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)
"""
# By the text of `forward` and of `_norm`: the attribute that holds epsilon, and what is added to the weight.
_FORMS = {
    _WIDENED + "return self.weight * hidden_states.to(input_dtype)\n": ("variance_epsilon", 0.0),
    _WIDENED + "return (self.weight * hidden_states).to(input_dtype)\n": ("variance_epsilon", 0.0),
    _GEMMA: ("eps", 1.0),
}


@lru_cache(maxsize=1024)
def form_of(forward: object, helper: object) -> tuple[str, float] | None:
    form = _FORMS.get(body_of(forward) + body_of(helper))
    return form if form and all(is_as_imported(each) for each in (forward, helper) if body_of(each)) else None


class Norm(Patch):
    parts = ("norm",)

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.eps, self.weight_offset = form_of(type(module).forward, getattr(type(module), "_norm", None)) or ("", 0.0)

    def run(self, module: Any, /, *arguments: Any, **options: Any) -> Any:
        if len(arguments) == 1 and not options and self.took("norm", outcome := self.normed(module, arguments[0])):
            return outcome
        return type(module).forward(module, *arguments, **options)

    def normed(self, module: Any, x: Any, residual: Any = None) -> Any:
        return repeated(_norm, (x, residual, module.weight), (getattr(module, self.eps), self.weight_offset))


def _norm(route: Any, x: Any, residual: Any, weight: Any, eps: float, weight_offset: float) -> Any:
    numbers = eps, weight_offset
    if type(x) is not torch.Tensor or type(weight) is not nn.Parameter or x.is_nested:
        return TRACED
    if x.dtype is not weight.dtype or x.shape[-1:] != weight.shape:
        return "its weight is not of its input's type and width"
    if not wants_gradient(x, weight, residual):
        return _normed(route, x, residual, weight, numbers)
    if x.numel() == 0 or x.shape[-1] > LONGEST_ROW:
        return "it has no rows, or such long ones that there is no kernel for their gradient"
    if residual is not None and (residual.shape, residual.dtype) != (x.shape, x.dtype):
        return "its residual is of another shape or type"

    def probes() -> list[Any]:
        (rows, added, factors), probe = map(without_data, (x, residual, weight)), FUSED.probing(x)
        return [
            partial(OPS["rms_norm"], (rows, added, factors), numbers, probe),
            partial(OPS["rms_norm_backward"], (rows, rows, added, factors), (*numbers, weight.requires_grad), probe),
        ]

    key = "trained norm", x.shape, x.dtype, x.is_cuda, residual is None, weight.requires_grad
    obstacle = obstacle_to_training(key, (x, weight, residual), probes, all)
    return obstacle or _Norm.apply(x, residual, weight, numbers)  # type: ignore[no-untyped-call]


def _normed(route: Any, x: Any, residual: Any, weight: Any, numbers: tuple[float, float]) -> Any:
    key = "norm", x.shape, x.stride(), x.dtype, x.is_cuda, residual is None
    return attempt(key, route, rms_norm, x, weight, numbers[0], residual=residual, weight_offset=numbers[1])


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Any, residual: Any, weight: Any, numbers: tuple[float, float]) -> Any:
        if type(outcome := _normed(FUSED, x, residual, weight, numbers)) is str:
            rows = x if residual is None else x + residual
            out = torch.rms_norm(rows.float(), weight.shape, weight.float() + numbers[1], numbers[0]).to(x.dtype)
            outcome = out if residual is None else (out, rows)
        ctx.save_for_backward(x if residual is None else outcome[1], weight)
        ctx.options = *numbers, ctx.needs_input_grad[2]
        return outcome

    @staticmethod
    def backward(ctx: Any, grad_out: torch.Tensor, grad_sum: torch.Tensor | None = None) -> Any:
        rows, weight = ctx.saved_tensors
        tensors, layouts = (rows, grad_out, grad_sum, weight), (rows.stride(), grad_out.stride(), grad_sum is None)
        key = "norm's gradient", rows.shape, rows.dtype, rows.is_cuda, *layouts
        outcome = attempt(key, FUSED, OPS["rms_norm_backward"], tensors, ctx.options)
        grad, *others = gradients(*tensors, *ctx.options) if type(outcome) is str else outcome
        return grad, None if grad_sum is None else grad, others[0] if ctx.options[2] else None, None


def add_and_norm(patch: Patch, norm: Any, x: Any, residual: Any) -> Any:
    """The normalised sum, and the sum."""
    is_plain = may_bypass(norm, Norm) and type(residual) is torch.Tensor
    outcome = patch_of(norm).normed(norm, x, residual) if is_plain else NOT_PLAIN
    if patch.took("residual and norm", outcome):
        return outcome
    total = residual + x
    return type(norm).forward(norm, total) if outcome in IN_HAND else norm(total), total


def turn(patch: Patch, stock: Any, q: Any, k: Any, cos: Any, sin: Any) -> Any:
    outcome = repeated(_turned, (q, k, cos, sin, None, None), (stock,))
    return outcome if patch.took("rotary", outcome) else note_turned(outcome, stock(q, k, cos, sin))


def norm_and_turn(patch: Patch, stock: Any, q: Any, k: Any, cos: Any, sin: Any, *norms: Any, by_token: bool) -> Any:
    """`by_token` says that the model gives its norms the heads before it transposes them."""
    outcome: Any = NOT_PLAIN
    if may_bypass(norms[0], Norm) and may_bypass(norms[1], Norm) and type(norms[0]) is type(norms[1]):
        form, weights = patch_of(norms[0]), (norms[0].weight, norms[1].weight)
        if wants_gradient(q, k, *weights):
            outcome = IN_TRAINING
        elif (eps := getattr(norms[0], form.eps)) == getattr(norms[1], form.eps):
            outcome = repeated(_turned, (q, k, cos, sin, *weights), (stock, eps, form.weight_offset))
    if patch.took("norms and rotary", outcome):
        return outcome
    is_in_hand = outcome in IN_HAND
    calls = [partial(type(norm).forward, norm) if is_in_hand else norm for norm in norms]
    q, k = (
        call(x.transpose(1, 2)).transpose(1, 2) if by_token else call(x) for call, x in zip(calls, (q, k), strict=True)
    )
    return note_turned(outcome, stock(q, k, cos, sin)) if is_in_hand else turn(patch, stock, q, k, cos, sin)


def _turned(
    route: Any, q: Any, k: Any, cos: Any, sin: Any, q_weight: Any, k_weight: Any, stock: Any, *numbers: float
) -> Any:
    norm = (q_weight, k_weight, *numbers) if numbers else None
    if not type(q) is type(k) is type(cos) is type(sin) is torch.Tensor:
        return TRACED
    if q.dim() != 4 or cos.dim() != 3 or not _is_the_usual_rotation(stock, q.shape[-1], cos.shape[-1]):
        return "its rotation is of another kind"
    if not wants_gradient(q, k, cos, sin):
        key = "rotary", q.shape, k.shape, cos.shape, q.dtype, cos.dtype, q.is_cuda, norm is None
        return attempt(key, route, rotary, q, k, cos, sin, norm=norm)
    if cos.requires_grad or sin.requires_grad:
        return "its angles need a gradient"

    def probes() -> list[Any]:
        tensors = [without_data(each) for each in (q, k, cos, sin)]
        return [partial(rotary, *tensors, inverse=inverse, config=FUSED.probing(q)) for inverse in (False, True)]

    if not q.dtype == k.dtype == cos.dtype == sin.dtype:
        return "its angles are not of its heads' type"
    trained = "trained rotary", q.shape, k.shape, cos.shape, q.dtype, q.is_cuda
    return obstacle_to_training(trained, (q, k, cos, sin), probes, all) or _Rotary.apply(q, k, cos, sin, False)  # type: ignore[no-untyped-call]


@lru_cache(maxsize=256)
def _is_the_usual_rotation(stock: Any, head_dim: int, angles: int) -> bool:
    """Models give many maps this one name, so it is tried on a few numbers."""
    if head_dim % 2 or head_dim not in (angles, 2 * angles):
        return False
    with torch.device("cpu"), torch.autocast("cpu", enabled=False):
        draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
        q, k = draw(2, 3, 5, head_dim), draw(2, 1, 5, head_dim)
        cos, sin = draw(2, 2, 5, angles)
        try:
            pairs = zip(stock(q, k, cos, sin), (rotated(x, cos, sin) for x in (q, k)), strict=True)
            return all(theirs.shape == ours.shape and torch.allclose(theirs, ours, atol=1e-5) for theirs, ours in pairs)
        except Exception:
            return False


class _Rotary(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, cos: Any, sin: Any, inverse: bool) -> Any:
        ctx.save_for_backward(cos, sin)
        ctx.inverse = inverse
        key = "rotary gradient", q.shape, q.stride(), k.stride(), cos.shape, q.dtype, q.is_cuda, inverse
        outcome = attempt(key, FUSED, rotary, q, k, cos, sin, inverse=inverse)
        return tuple(rotated(x, cos, sin, inverse) for x in (q, k)) if type(outcome) is str else outcome

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        return *_Rotary.apply(*gradients, *ctx.saved_tensors, not ctx.inverse), None, None, None  # type: ignore[no-untyped-call]
