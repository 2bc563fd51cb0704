"""Random inputs.

Quantised outputs are verified bit for bit. One last place of a fused value can double an E8M0 scale, and with it all
the block's codes, so the inputs put no fused value close to where its rounding to 16 bits is decided.
"""

import torch

from warptune.kernels.core.dtypes import torch_dtype
from warptune.kernels.rowwise.problem import RowProblem
from warptune.kernels.rowwise.reference import swiglu
from warptune.kernels.rowwise.tensors import Inputs
from warptune.kernels.scaled.inputs import uneven_offsets

_EPS, _WEIGHT_OFFSET = 1e-6, 1.0
_MARGIN = 2**-16  # far more than two correct float32 results differ by


def random_inputs(problem: RowProblem, device: torch.device) -> Inputs:
    dtype, operand = torch_dtype(problem.dtype), problem.operand
    x = torch.empty(problem.m, problem.k * (2 if problem.fused == "swiglu" else 1), dtype=dtype, device=device)
    residual = torch.empty_like(x) if problem.residual else None
    weight = None if problem.weight == "none" else x.new_empty(problem.k, dtype=torch_dtype(problem.weight))
    offsets = uneven_offsets(operand.experts, problem.m, device) if operand and operand.experts else None
    inputs = Inputs(x, residual, weight, offsets, _EPS, 0.0 if weight is None else _WEIGHT_OFFSET)
    if not x.is_meta:
        (_draw_exact_norm if operand and problem.fused == "rms_norm" else _draw)(problem, inputs)
    return inputs


def _powers_of_two(rows: torch.Tensor) -> torch.Tensor:
    """One for each row, so that another row's statistic shows."""
    return (1 << torch.randint(3, (len(rows), 1), device=rows.device)).to(rows.dtype)


def _draw(problem: RowProblem, inputs: Inputs) -> None:
    x = inputs.x.normal_().mul_(_powers_of_two(inputs.x))
    if inputs.residual is not None:
        inputs.residual.normal_()
    if inputs.weight is not None:
        inputs.weight.normal_(0.0, 0.3)
    if problem.fused == "swiglu":
        values = swiglu(x)
        is_close = (values * (1 - _MARGIN)).to(x.dtype) != (values * (1 + _MARGIN)).to(x.dtype)
        x[:, problem.k :].masked_fill_(is_close, 0)


def _draw_exact_norm(problem: RowProblem, inputs: Inputs) -> None:
    """Rows whose RMS is a power of two. Values and weights have four bits each, so their products fit in 16.

    The first column makes up what the others lack of that RMS.
    """
    rows = torch.randn(inputs.x.shape, device=inputs.x.device)
    rest = rows[:, 1:]
    rest *= (0.8 * problem.k) ** 0.5 / rest.norm(dim=1, keepdim=True)
    mantissas, exponents = torch.frexp((rest * 64).trunc() / 64)
    rest.copy_((mantissas * 16).round() / 16 * exponents.float().exp2())
    rows[:, 0] = (problem.k - rest.square().sum(1)).sqrt()
    x = inputs.x.copy_(rows).mul_(_powers_of_two(inputs.x))
    if inputs.residual is not None:  # in parts that add up exactly
        x -= inputs.residual.copy_(x * torch.tensor([-1, 0.5, 2], device=x.device)[torch.randint_like(rows, 3).long()])
    if inputs.weight is not None:
        inputs.weight.random_(4, 16).div_(8)
        inputs.weight[0] = 1  # as that column has all its bits
        inputs.weight.sub_(inputs.weight_offset)
