"""Random operands whose product has about unit variance. The bits are drawn directly, which is quick at any size."""

from typing import NamedTuple

import torch

from warptune.kernels.common.addressing import fill_normal
from warptune.kernels.scaled.formats.decoding import bits_of
from warptune.kernels.scaled.formats.layouts import Layout
from warptune.kernels.scaled.problem import Product, ScaledProblem

_E4M3_DEVIATION = 32.0  # the largest value is 14 deviations out
_E2M1_DEVIATION = 2.93  # of its sixteen values
_NVFP4_BLOCK_SCALE = 16.0
_FACTOR_RMS = 1.163  # of 2**x, for x uniform from -1 to 1
_DRAWN_AT_ONCE = 2**26
_ROWS_THAT_REACH_ALL = 128  # for each expert, on average


class _Operand(NamedTuple):
    data: torch.Tensor
    scales: torch.Tensor | None = None
    tensor_scale: torch.Tensor | None = None


def random_inputs(problem: Product, offsets: torch.Tensor | None, device: torch.device) -> list[torch.Tensor | None]:
    """In the order of `Tensors`, after the output."""
    a_layout, b_layout = problem.layouts
    a, b = _operand(a_layout, True, offsets, device), _operand(b_layout, problem.b_transposed, None, device)
    bias = None
    if isinstance(problem, ScaledProblem) and problem.bias:
        bias = fill_normal(torch.empty(problem.n, dtype=problem.output_dtype, device=device), 0.5)
    return [a.data, b.data.mT, a.scales, b.scales, a.tensor_scale, b.tensor_scale, bias, offsets]


def uneven_offsets(experts: int, rows: int, device: torch.device) -> torch.Tensor:
    """The most popular expert is up to six times as likely as the least. Drawn on the host, so every GPU gets these."""
    if device.type == "meta":
        return torch.empty(experts, dtype=torch.int32, device=device)
    # Not the job's seed: the routing decides the time, and results of different jobs are compared.
    chance = torch.Generator().manual_seed(0)
    chosen = torch.multinomial(torch.rand(experts, generator=chance) + 0.2, rows, replacement=True, generator=chance)
    return torch.bincount(chosen, minlength=experts).cumsum(0).to(device, torch.int32)


def busy_experts(experts: int, rows: int) -> int:
    """How many get a row in `uneven_offsets`."""
    if rows >= _ROWS_THAT_REACH_ALL * experts:
        return experts
    return int(uneven_offsets(experts, rows, torch.device("cpu")).diff(prepend=torch.zeros(1)).count_nonzero())


def _operand(layout: Layout, k_contiguous: bool, offsets: torch.Tensor | None, device: torch.device) -> _Operand:
    """Its data is [..., rows, k]."""
    spec, deviation = layout.spec, layout.k**-0.25
    shape = layout.rows, layout.k // spec.packing
    memory = torch.empty(*layout.stack, *(shape if k_contiguous else shape[::-1]), dtype=spec.data, device=device)
    data = memory if k_contiguous else memory.mT
    if spec.scale is None:
        fill_normal(memory, deviation)
        return _Operand(data)
    tensor_scale = torch.empty(layout.stack or 1, device=device) if spec.has_tensor_scale else None
    if memory.is_meta:
        return _Operand(data, layout.empty(device), tensor_scale)
    typical = deviation / _fill_with_codes(memory)
    if tensor_scale is not None:
        tensor_scale = _factors(tensor_scale.shape, device).sqrt() * (typical / _NVFP4_BLOCK_SCALE)
        typical = _NVFP4_BLOCK_SCALE
    plain = _factors(layout.plain_shape, device) * typical
    if spec.scale == torch.float8_e8m0fnu:
        plain = (plain.log2().round() + 127).to(torch.uint8)
    else:
        plain = bits_of(plain.to(spec.scale))
    return _Operand(data, layout.stored(plain, offsets), tensor_scale)


def _fill_with_codes(memory: torch.Tensor) -> float:
    """Returns their deviation."""
    if memory.dtype == torch.float4_e2m1fn_x2:
        bits_of(memory).random_(256)
        return _E2M1_DEVIATION
    for piece in torch.split(memory.view(-1), _DRAWN_AT_ONCE):
        piece.copy_(fill_normal(torch.empty_like(piece, dtype=torch.float32), _E4M3_DEVIATION))
    return _E4M3_DEVIATION


def _factors(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """Spread over two octaves, so that a scale from the wrong place shows."""
    return torch.empty(shape, device=device).uniform_(-1, 1).exp2_().div_(_FACTOR_RMS)
