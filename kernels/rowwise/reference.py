"""`rms_norm` and `quantise` in PyTorch. The same code, compiled, is their baseline."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from warptune.kernels.rowwise.tensors import Inputs, Outputs
from warptune.kernels.scaled.formats.elements import bits_of
from warptune.kernels.scaled.formats.operand import OperandFormat


def normalised(rows: torch.Tensor, weight: torch.Tensor | None, eps: float, weight_offset: float) -> torch.Tensor:
    """In float32, or float64 for such rows."""
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
    wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return wide if weight is None else wide * (weight.to(wide.dtype) + weight_offset)


def swiglu(rows: torch.Tensor) -> torch.Tensor:
    """Likewise."""
    gate, partner = rows.to(torch.promote_types(rows.dtype, torch.float32)).tensor_split(2, -1)
    return functional.silu(gate) * partner


def outputs_of(fused: str, operand: OperandFormat | None, inputs: Inputs) -> Outputs:
    summed = None if inputs.residual is None else inputs.x + inputs.residual
    values = inputs.x if summed is None else summed
    if fused == "rms_norm":
        values = normalised(values, inputs.weight, inputs.eps, inputs.weight_offset)
    elif fused == "swiglu":
        values = swiglu(values)
    values = values.to(inputs.x.dtype)
    if operand is None:
        return Outputs(values, None, None, summed)
    data, plain, tensor_scale = operand.encode(values.float(), inputs.offsets)
    return Outputs(data, bits_of(operand.from_plain(plain, inputs.offsets)), tensor_scale, summed)


def gradients(
    rows: torch.Tensor,
    grad_out: torch.Tensor,
    grad_sum: torch.Tensor | None,
    weight: torch.Tensor | None,
    eps: float,
    weight_offset: float,
    trains_weight: bool,
) -> list[torch.Tensor]:
    """Of the rows that were normalised, and of the weight if it is trained."""
    wide, grad_out = rows.float(), grad_out.float()
    inverse_rms = torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    unit = wide * inverse_rms
    grad_unit = grad_out if weight is None else grad_out * (weight.float() + weight_offset)
    grad = (grad_unit - unit * (grad_unit * unit).mean(-1, keepdim=True)) * inverse_rms
    found = [(grad if grad_sum is None else grad + grad_sum).to(rows.dtype)]
    if trains_weight and weight is not None:
        found.append((grad_out * unit).sum_to_size(weight.shape).to(weight.dtype))
    return found


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Afresh, so that no limit on recompiling is ever reached."""
    torch.compiler.reset()
    return torch.compile(function, dynamic=False, options={"compile_threads": 1})
