"""Random operands whose product has about unit variance. The bits are drawn directly, which is quick at any size."""

from typing import Any

import torch

from warptune.kernels.common.addressing import fill_normal
from warptune.kernels.scaled.formats.elements import E8M0
from warptune.kernels.scaled.formats.operand import OperandFormat
from warptune.kernels.scaled.formats.packed import Int4, PackedWeights
from warptune.kernels.scaled.problem import BaseProblem, ScaledProblem

_BLOCK_SCALE = 16.0  # a typical one, under a tensor scale
_FACTOR_RMS = 1.163  # of 2**x, for x uniform from -1 to 1
_ROWS_THAT_REACH_ALL = 128  # for each expert, on average


def random_inputs(
    problem: BaseProblem, offsets: torch.Tensor | None, device: torch.device
) -> list[torch.Tensor | None]:
    """In the order of `Tensors`, after the output."""
    a, scale_a, tensor_scale_a = _operand(problem.activations, True, offsets, device)
    if problem.is_weight_only:
        b, scale_b, *zero_points = _packed(problem.packed, a.dtype, device)
        return [a, b, None, scale_b, None, None, _bias(problem, device), offsets, *zero_points]
    b, scale_b, tensor_scale_b = _operand(problem.weights, problem.b_transposed, None, device)
    return [a, b.mT, scale_a, scale_b, tensor_scale_a, tensor_scale_b, _bias(problem, device), offsets]


def _bias(problem: BaseProblem, device: torch.device) -> torch.Tensor | None:
    if not isinstance(problem, ScaledProblem) or not problem.bias:
        return None
    return fill_normal(torch.empty(problem.n, dtype=problem.output_dtype, device=device), 0.5)


def uneven_offsets(experts: int, rows: int, device: torch.device) -> torch.Tensor:
    """The most popular expert is up to six times as likely as the least. Drawn on the host, so every GPU gets these."""
    if device.type == "meta":
        return torch.empty(experts, dtype=torch.int32, device=device)
    # Not the job's seed: the routing decides the time, and results of different jobs are compared.
    generator = torch.Generator().manual_seed(0)
    chosen = torch.multinomial(
        torch.rand(experts, generator=generator) + 0.2, rows, replacement=True, generator=generator
    )
    return torch.bincount(chosen, minlength=experts).cumsum(0).to(device, torch.int32)


def busy_experts(experts: int, rows: int) -> int:
    """How many get a row in `uneven_offsets`."""
    if rows >= _ROWS_THAT_REACH_ALL * experts:
        return experts
    return int(uneven_offsets(experts, rows, torch.device("cpu")).diff(prepend=torch.zeros(1)).count_nonzero())


def _operand(
    operand: OperandFormat, k_major: bool, offsets: torch.Tensor | None, device: torch.device
) -> tuple[Any, ...]:
    """Its data as [..., rows, k], its scales and its tensor scale."""
    element, deviation = operand.element, operand.k**-0.25
    shape = operand.rows, operand.k // element.packing
    memory = torch.empty(*operand.stack, *(shape if k_major else shape[::-1]), dtype=element.dtype, device=device)
    data = memory if k_major else memory.mT
    if operand.scale is None:
        fill_normal(memory, deviation)
        return data, None, None
    tensor_scale = torch.empty(operand.stack or 1, device=device) if operand.has_tensor_scale else None
    if memory.is_meta:
        return data, operand.empty_scales(device), tensor_scale
    typical = deviation / element.fill_random(memory)
    if tensor_scale is not None:
        tensor_scale = _factors(tensor_scale.shape, device).sqrt() * (typical / _BLOCK_SCALE)
        typical = _BLOCK_SCALE
    plain = operand.nearest_scales(_factors(operand.plain_shape, device) * typical)
    return data, operand.from_plain(plain, offsets), tensor_scale


def _packed(weights: PackedWeights, dtype: torch.dtype, device: torch.device) -> list[torch.Tensor]:
    """The codes, the scales, and the zero points if there are any."""
    is_int4 = isinstance(weights, Int4)
    data = torch.empty(weights.data_shape, dtype=torch.uint8, device=device)
    zero_points = [data.new_empty(weights.scale_shape)] if weights.has_zero_points else []
    if data.is_meta:
        return [data, data.new_empty(weights.scale_shape, dtype=dtype if is_int4 else E8M0.dtype), *zero_points]
    deviation = 6.52 if zero_points else 4.64 if is_int4 else 2.93  # of uniform codes
    exact = _factors(weights.plain_shape, device) * (weights.k**-0.25 / deviation)
    scales = weights.tiled_groups(exact.to(dtype) if is_int4 else (exact.log2().round() + 127).to(torch.uint8))
    return [data.random_(256), scales if is_int4 else scales.view(E8M0.dtype), *(z.random_(16) for z in zero_points)]


def _factors(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Spread over two octaves, so that a scale from the wrong place shows."""
    return torch.empty(shape, device=device).uniform_(-1, 1).exp2_().div_(_FACTOR_RMS)
