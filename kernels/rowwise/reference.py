"""`rms_norm` and `quantise` in PyTorch. The same code, compiled, is their baseline."""

import torch
from torch.nn import functional

from warptune.kernels.rowwise.problem import RowProblem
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
    data, plain, tensor_scale = operand.encode(values.float())
    return Outputs(data, bits_of(operand.from_plain(plain, inputs.offsets)), tensor_scale, summed)


def expected(problem: RowProblem, inputs: Inputs) -> Outputs:
    return outputs_of(problem.fused, problem.operand, inputs)
