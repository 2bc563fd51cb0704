"""Random matrices as vLLM holds them: contiguous along k, in 16 bits or in FP8 with a float32 scale for each block."""

from typing import NamedTuple, Protocol

import torch

from warptune.kernels import Tolerance

FP8 = torch.float8_e4m3fn
SCALE_BLOCK = 128
_CODE_DEVIATION = 32.0  # FP8's largest value is 14 deviations out
_DRAWN_AT_ONCE = 2**26


class GemmProblem(Protocol):
    """What the adapters' problems have in common."""

    @property
    def dtype(self) -> torch.dtype: ...

    @property
    def scale_block(self) -> int:
        """The side of the square of weights that one scale covers; 0 without scales."""

    @property
    def rows_per_matrix(self) -> float:
        """How many share one matrix of weights, on average."""


class Operand(NamedTuple):
    data: torch.Tensor
    scales: torch.Tensor | None

    def values(self, block: int, index: torch.Tensor | slice | int = slice(None)) -> torch.Tensor:
        """In float32: some rows of a matrix, or one of a stack. Activations scale each row, and weights each block."""
        if self.scales is None:
            return self.data[index].float()
        values, scales = self.data.view(torch.uint8)[index].view(FP8).float(), self.scales[index]
        if len(scales) != len(values):
            scales = scales.repeat_interleave(block, 0)[: len(values)]
        return values.mul_(scales.repeat_interleave(block, 1)[:, : values.shape[1]])


def random_operand(shape: tuple[int, ...], problem: GemmProblem, device: torch.device, *, weights: bool) -> Operand:
    """The product of activations and weights has about unit variance."""
    *stack, rows, k = shape
    dtype, block = problem.dtype, problem.scale_block
    data, scales, deviation = torch.empty(shape, dtype=dtype, device=device), None, k**-0.25
    if dtype == FP8:
        blocks = -(-rows // block) if weights else rows, -(-k // block)
        scales = torch.empty(*stack, *blocks, device=device)
    if data.is_meta:  # arithmetic on meta tensors is slow
        return Operand(data, scales)
    if scales is None:
        return Operand(data.normal_(0, deviation), None)
    for piece in torch.split(data.view(-1), _DRAWN_AT_ONCE):
        piece.copy_(torch.empty_like(piece, dtype=torch.float32).normal_(0, _CODE_DEVIATION))
    # They differ, so that a scale from the wrong place shows.
    return Operand(data, scales.uniform_(0.5, 1.5).mul_(deviation / _CODE_DEVIATION))


def product_tolerance(dtype: torch.dtype, out_dtype: torch.dtype, k: int) -> Tolerance:
    """One rounding of the output, and the error of a sum of k products. Hopper sums FP8 in about 14 bits."""
    floor = 2**-7 if dtype == FP8 else 2**-12
    return Tolerance(relative=torch.finfo(out_dtype).eps, absolute=max(floor, k * 2**-24))
