"""MX and NVFP4: one-byte scale factors for short blocks, row-major or swizzled into the tensor cores' 128×4 tiles."""

import math

import torch
from torch.nn.functional import pad

from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.scaled.formats.elements import E2M1, E4M3, E8M0
from warptune.kernels.scaled.formats.operand import SMALLEST_SCALE, OperandFormat

TILE_ROWS, TILE_COLUMNS = 128, 4


class Microscaled(OperandFormat):
    is_microscaled = True

    @property
    def tiled(self) -> bool:
        return self.swizzled

    @property
    def routed(self) -> bool:
        """Whether the scales' places depend on the offsets: each expert's rows start a new tile."""
        return self.tiled and self.experts > 0 and not self.is_weights

    @property
    def padded_shape(self) -> tuple[int, int]:
        """Of one matrix of tiled scales, whatever the routing. Rows past the last offset count as one more expert's."""
        busy = min(self.experts + 1, self.rows) if self.routed else 1
        tiles = busy + (self.rows - busy) // TILE_ROWS
        return tiles * TILE_ROWS, ceil_div(self.plain_shape[-1], TILE_COLUMNS) * TILE_COLUMNS

    @property
    def scale_shape(self) -> tuple[int, ...]:
        if not self.tiled:
            return self.plain_shape
        return self.padded_shape if self.routed else (*self.stack, math.prod(self.padded_shape))

    def accepts_scales(self, scales: torch.Tensor) -> bool:
        """Tiled ones in any shape, as PyTorch does. How many tiles routed ones need is known only on the device."""
        if self.routed:
            return scales.numel() % (TILE_ROWS * self.padded_shape[1]) == 0 and scales.numel() > 0
        return scales.numel() == math.prod(self.scale_shape) if self.tiled else scales.shape == self.scale_shape

    def to_plain(self, scales: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
        if not self.tiled:
            return scales
        columns = self.padded_shape[1]
        tiles = scales.reshape(-1, columns // TILE_COLUMNS, 32, 4, TILE_COLUMNS).transpose(1, 3)
        padded = tiles.reshape(*self.stack, -1, columns)[..., : self.plain_shape[-1]]
        if self.routed:  # scales that were made for one routing may stop after its last tile
            return padded[self._padded_rows(offsets).clamp(max=len(padded) - 1)]
        return padded[..., : self.rows, :]

    def from_plain(self, plain: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
        """The padding is zero."""
        if not self.tiled:
            return super().from_plain(plain)
        scales, (rows, columns) = self.empty_scales(plain.device), self.padded_shape
        padded = pad(plain, (0, columns - plain.shape[-1], 0, rows - self.rows))
        if self.routed:
            padded = torch.zeros_like(padded).index_copy_(0, self._padded_rows(offsets), padded[: self.rows])
        tiles = padded.reshape(-1, 4, 32, columns // TILE_COLUMNS, TILE_COLUMNS).transpose(1, 3)
        scales.view(plain.dtype).view(tiles.shape).copy_(tiles)
        return scales

    def _padded_rows(self, offsets: torch.Tensor | None) -> torch.Tensor:
        if offsets is None:
            raise TypeError("these scales' places depend on the experts' offsets")
        rows = torch.arange(self.rows, device=offsets.device)
        starts = pad(offsets.long(), (1, 0))
        padding = pad((-starts.diff() % TILE_ROWS).cumsum(0), (1, 0))
        return rows + padding[torch.searchsorted(offsets.long(), rows, right=True)]


class Mx(Microscaled):
    scale, block_k = E8M0, 32

    def encode_scales(self, exact: torch.Tensor) -> tuple[torch.Tensor, None]:
        return E8M0.encode(exact), None

    def nearest_scales(self, exact: torch.Tensor) -> torch.Tensor:
        return (exact.log2().round() + 127).to(torch.uint8)


class Mxfp8(Mx):
    element = E4M3


class Mxfp4(Mx):
    element = E2M1


class Nvfp4(Microscaled):
    """The tensor scale brings the blocks' scales into E4M3's range."""

    element, scale, block_k, has_tensor_scale = E2M1, E4M3, 16, True

    def encode_scales(self, exact: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A block with NaN or an infinity gets the scale NaN, and is left out of the tensor's, which all rows share."""
        is_finite = exact.isfinite()
        tensor_scale = (exact.where(is_finite, 0).max() / E4M3.largest).clamp(min=SMALLEST_SCALE).reshape(1)
        # E4M3's smallest value, as zero could not divide.
        return E4M3.encode((exact / tensor_scale).clamp(min=2**-9).where(is_finite, torch.nan)), tensor_scale
