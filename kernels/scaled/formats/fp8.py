"""E4M3 values with float32 scale factors, by rows or by blocks, laid out as cuBLAS and PyTorch take them."""

import torch

from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.scaled.formats.elements import E4M3, FLOAT32
from warptune.kernels.scaled.formats.operand import OperandFormat


class Fp8Row(OperandFormat):
    """A scale for each token, or for each output channel."""

    element, scale = E4M3, FLOAT32

    @property
    def scale_shape(self) -> tuple[int, ...]:
        if self.experts:
            return *self.stack, self.rows
        return (1, self.rows) if self.is_weights else (self.rows, 1)

    def to_plain(self, scales: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
        if self.experts:
            return scales[..., None]
        return scales.mT if self.is_weights else scales


class Fp8Block1x128(OperandFormat):
    """For activations. The scales are column-major."""

    element, scale, block_k = E4M3, FLOAT32, 128

    def empty_scales(self, device: torch.device) -> torch.Tensor:
        *stack, rows, columns = self.scale_shape
        strides = *(rows * columns for _ in stack), 1, rows
        return torch.empty_strided(self.scale_shape, strides, dtype=torch.float32, device=device)


class Fp8Block128x128(Fp8Block1x128):
    """For weights. The scales are [k / 128, n / 128]."""

    block_rows = 128

    @property
    def scale_shape(self) -> tuple[int, ...]:
        *stack, along_n, along_k = self.plain_shape
        return *stack, along_k, along_n

    @property
    def cublas_shape(self) -> tuple[int, ...]:
        """Padded to a multiple of four along k."""
        *stack, along_k, along_n = self.scale_shape
        return *stack, ceil_div(along_k, 4) * 4, along_n

    def accepts_scales(self, scales: torch.Tensor) -> bool:
        return scales.shape in (self.scale_shape, self.cublas_shape)

    def to_plain(self, scales: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
        return scales.mT
