"""The op `rms_norm`, and its gradient."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, overload

import torch

from warptune.errors import InvalidInput
from warptune.kernels.rowwise.tensors import Inputs
from warptune.records import Scalar
from warptune.runtime.ops.op import LaunchArguments, Op
from warptune.runtime.ops.operands import check, copied, dtype_name

DTYPES = torch.bfloat16, torch.float16, torch.float32
_Config = Mapping[str, Scalar] | None


@overload
def rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None = ...,
    eps: float = ...,
    *,
    residual: None = ...,
    weight_offset: float = ...,
    config: _Config = ...,
) -> torch.Tensor: ...
@overload
def rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None = ...,
    eps: float = ...,
    *,
    residual: torch.Tensor,
    weight_offset: float = ...,
    config: _Config = ...,
) -> tuple[torch.Tensor, torch.Tensor]: ...
def rms_norm(
    x: torch.Tensor,
    weight: torch.Tensor | None = None,
    eps: float = 1e-6,
    *,
    residual: torch.Tensor | None = None,
    weight_offset: float = 0.0,
    config: _Config = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """`x / sqrt(mean(x²) + eps) * (weight + weight_offset)` along the last axis, with the best known config.

    With `residual` it normalises `x + residual`, and returns that sum too. Gemma's norm has a `weight_offset` of 1.
    """
    check_numbers(eps, weight_offset)
    if not isinstance(x, torch.Tensor):
        _OP.check_types((x, residual, weight))
    outputs = _OP((x, residual, weight), (eps, weight_offset), config)
    return outputs[0] if residual is None else (outputs[0], outputs[1])


def check_numbers(eps: object, weight_offset: object) -> None:
    if not isinstance(eps, float | int) or not isinstance(weight_offset, float | int):
        kinds = f"{type(eps).__name__} and {type(weight_offset).__name__}"
        raise InvalidInput(f"eps and weight_offset must be Python numbers, not {kinds}")


def check_norm(x: Any, residual: Any, weight: Any, eps: float, weight_offset: float) -> None:
    if x.dim() == 0 or x.dtype not in DTYPES:
        raise InvalidInput(f"x must be [..., n] of bfloat16, float16 or float32, not {list(x.shape)} of {x.dtype}", "x")
    check("residual", residual, x.shape, x.dtype)
    if weight is not None and (weight.dtype not in DTYPES or weight.shape != x.shape[-1:]):
        found = f"{list(weight.shape)} of {weight.dtype}"
        raise InvalidInput(f"the weight must be [{x.shape[-1]}] of bfloat16, float16 or float32, not {found}", "weight")
    if weight is None and weight_offset:
        raise InvalidInput("weight_offset is added to the weight, and there is none", "weight_offset")
    if not 0 <= eps < math.inf:
        raise InvalidInput(f"eps must be finite and not negative, not {eps}", "eps")


def norm_fields(x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor | None) -> dict[str, Scalar]:
    kind = "none" if weight is None else dtype_name(weight.dtype)
    return {"dtype": dtype_name(x.dtype), "weight": kind, "residual": residual is not None}


def with_contiguous_rows(tensor: Any) -> Any:
    return tensor if tensor is None or tensor.shape[-1] == 1 or tensor.stride(-1) == 1 else copied(tensor)


def _axes(x: torch.Tensor) -> list[int]:
    """In the order of memory, with the last one last. So heads that were moved before the tokens need no copy."""
    strides = x.stride()
    return [*sorted(range(x.dim() - 1), key=lambda axis: -strides[axis]), x.dim() - 1]


def _empty_like(x: torch.Tensor) -> torch.Tensor:
    if x.is_contiguous():
        return x.new_empty(x.shape)
    strides, step = [0] * x.dim(), 1
    for axis in reversed(_axes(x)):
        strides[axis], step = step, step * x.shape[axis]
    return x.new_empty_strided(x.shape, strides)


def _as_rows(tensor: Any, axes: list[int]) -> Any:
    return None if tensor is None else with_contiguous_rows(tensor.permute(axes).reshape(-1, tensor.shape[-1]))


def _outputs(tensors: Sequence[Any], eps: float, weight_offset: float) -> list[torch.Tensor]:
    x, residual, weight = tensors
    check_norm(x, residual, weight, eps, weight_offset)
    return [_empty_like(x) for _ in range(1 if residual is None else 2)]


def _arrange(
    outputs: list[torch.Tensor], tensors: Sequence[Any], eps: float, weight_offset: float
) -> LaunchArguments | None:
    if outputs[0].numel() == 0:
        return None
    axes, weight = _axes(outputs[0]), with_contiguous_rows(tensors[2])
    x, residual, *written = (_as_rows(each, axes) for each in (*tensors[:2], *outputs))
    fields = {"m": len(x), "n": x.shape[1], **norm_fields(x, residual, weight)}
    return LaunchArguments(fields, written, Inputs(x, residual, weight, None, float(eps), float(weight_offset)))


def _setup_context(ctx: Any, inputs: Sequence[Any], output: list[torch.Tensor]) -> None:
    x, residual, weight, ctx.eps, ctx.weight_offset, _ = inputs
    ctx.save_for_backward(x if residual is None else output[1], weight)


def _backward(context: Any, gradients: list[torch.Tensor]) -> tuple[torch.Tensor | None, ...]:
    (rows, weight), (wants_x, wants_residual, wants_weight) = context.saved_tensors, context.needs_input_grad[:3]
    wide, grad_out = rows.float(), gradients[0].float()
    inverse_rms = torch.rsqrt(wide.square().mean(-1, keepdim=True) + context.eps)
    unit = wide * inverse_rms
    grad_unit = grad_out if weight is None else grad_out * (weight.float() + context.weight_offset)
    grad = (grad_unit - unit * (grad_unit * unit).mean(-1, keepdim=True)) * inverse_rms
    grad = (grad if len(gradients) == 1 else grad + gradients[1]).to(rows.dtype)
    grad_weight = (grad_out * unit).sum_to_size(weight.shape).to(weight.dtype) if wants_weight else None
    return grad if wants_x else None, grad if wants_residual else None, grad_weight, None, None, None


_OP = Op("rms_norm", "Tensor x, Tensor? residual, Tensor? weight, float eps, float weight_offset", _outputs, _arrange)
torch.library.register_autograd(_OP.full_name, _backward, setup_context=_setup_context)
