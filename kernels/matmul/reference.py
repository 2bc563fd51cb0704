"""What follows the product, in PyTorch."""

from typing import Any

import torch

from warptune.kernels.matmul.problem import MatmulProblem
from warptune.kernels.matmul.tensors import Tensors


def finished(problem: MatmulProblem, product: torch.Tensor, tensors: Tensors) -> Any:
    if tensors.scale is not None:
        product = product * tensors.scale.reshape(())
    if tensors.bias is not None:
        product = product + tensors.bias
    return activated(problem, product, tensors)


def activated(problem: MatmulProblem, values: torch.Tensor, tensors: Tensors) -> Any:
    """The epilogue and the residual."""
    if problem.fused is not None and problem.gated:
        gate, partner = values.chunk(2, dim=1)
        values = problem.fused.reference(problem, gate, *tensors.extras) * partner
    elif problem.fused is not None:
        values = problem.fused.reference(problem, values, *tensors.extras)
    return values if tensors.residual is None else values + tensors.residual
