"""The tensors of `rms_norm` and `quantise`."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from warptune.kernels.core.dtypes import torch_dtype
from warptune.kernels.rowwise.problem import RowProblem
from warptune.kernels.scaled.formats.elements import bits_of


class Inputs(NamedTuple):
    """The matrices have contiguous rows, at any distance. What the problem does not have is None."""

    x: torch.Tensor
    residual: torch.Tensor | None
    weight: torch.Tensor | None
    offsets: torch.Tensor | None
    eps: float
    weight_offset: float


class Outputs(NamedTuple):
    """All are dense, and one-byte types are bytes. A kernel's `output` lists those that its problem has."""

    values: torch.Tensor
    scale: torch.Tensor | None
    tensor_scale: torch.Tensor | None
    summed: torch.Tensor | None

    def listed(self) -> tuple[torch.Tensor, ...]:
        return tuple(each for each in self if each is not None)


def named_outputs(problem: RowProblem, listed: Sequence[torch.Tensor]) -> Outputs:
    operand, (values, *others) = problem.operand, listed
    present = operand is not None, operand is not None and operand.has_tensor_scale, problem.residual
    return Outputs(values, *(others.pop(0) if has else None for has in present))


def empty_outputs(problem: RowProblem, device: torch.device) -> Outputs:
    def rows() -> torch.Tensor:
        return torch.empty(problem.m, problem.k, dtype=torch_dtype(problem.dtype), device=device)

    summed = rows() if problem.residual else None
    if (operand := problem.operand) is None:
        return Outputs(rows(), None, None, summed)
    data = torch.empty(problem.m, operand.row_bytes(problem.k), dtype=torch.uint8, device=device)
    tensor_scale = torch.empty(1, device=device) if operand.has_tensor_scale else None
    return Outputs(data, bits_of(operand.empty_scales(device)), tensor_scale, summed)
