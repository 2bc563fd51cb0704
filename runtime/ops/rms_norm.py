"""The op `rms_norm`, and its gradient."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, overload

import torch

from warptune.errors import InvalidInput
from warptune.kernels.rowwise.backward.kernel import LONGEST_ROW
from warptune.kernels.rowwise.reference import gradients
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


def _backward(context: Any, given: list[torch.Tensor]) -> tuple[torch.Tensor | None, ...]:
    (rows, weight), (wants_x, wants_residual, wants_weight) = context.saved_tensors, context.needs_input_grad[:3]
    tensors = rows, given[0], given[1] if len(given) > 1 else None, weight
    options = context.eps, context.weight_offset, wants_weight
    # PyTorch's formula has a gradient of its own, for a backward pass with `create_graph`.
    has_kernel = rows.numel() > 0 and rows.shape[-1] <= LONGEST_ROW and not torch.is_grad_enabled()
    grad, *others = _BACKWARD(tensors, options, None) if has_kernel else gradients(*tensors, *options)
    wanted = grad if wants_x else None, grad if wants_residual else None, others[0] if wants_weight else None
    return *wanted, None, None, None


def _backward_outputs(
    tensors: Sequence[Any], eps: float, weight_offset: float, trains_weight: bool
) -> list[torch.Tensor]:
    rows, *_, weight = tensors
    return [_empty_like(rows), *([weight.new_empty(weight.shape)] if trains_weight else [])]


def _arrange_backward(
    outputs: list[torch.Tensor], tensors: Sequence[Any], eps: float, weight_offset: float, trains_weight: bool
) -> LaunchArguments:
    axes, weight = _axes(outputs[0]), with_contiguous_rows(tensors[3])
    grad_x, *matrices = (_as_rows(each, axes) for each in (outputs[0], *tensors[:3]))
    rows, grad_out, grad_sum = (None if each is None else each.contiguous() for each in matrices)
    fields = {"m": len(grad_x), "n": grad_x.shape[1], **norm_fields(grad_x, grad_sum, weight)}
    fields["frozen_weight"] = weight is not None and not trains_weight
    inputs = rows, grad_out, grad_sum, weight, float(eps), float(weight_offset)
    return LaunchArguments(fields, (grad_x, *outputs[1:]), inputs)


_NUMBERS = "float eps, float weight_offset"
_OP = Op("rms_norm", f"Tensor x, Tensor? residual, Tensor? weight, {_NUMBERS}", _outputs, _arrange)
_BACKWARD = Op(
    "rms_norm_backward",
    f"Tensor rows, Tensor grad_out, Tensor? grad_sum, Tensor? weight, {_NUMBERS}, bool trains_weight",
    _backward_outputs,
    _arrange_backward,
)
torch.library.register_autograd(_OP.full_name, _backward, setup_context=_setup_context)
