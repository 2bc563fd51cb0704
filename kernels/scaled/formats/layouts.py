"""Where an operand's scales lie, as PyTorch has them.

The plain form, which all layouts convert to and from, is [row blocks, blocks along k]. The weights' rows are the
output's columns, and stacked weights have the experts as a first axis. Nothing here reads values on the host.
"""

import math
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.scaled.formats import Format

TILE_ROWS, TILE_COLUMNS = 128, 4


class Layout(NamedTuple):
    """One operand of `rows` by `k` values. `experts` is 0 in a dense product."""

    spec: Format
    rows: int
    k: int
    weights: bool
    experts: int = 0
    swizzled: bool = True

    @property
    def stack(self) -> tuple[int, ...]:
        return (self.experts,) if self.weights and self.experts else ()

    @property
    def block(self) -> tuple[int, int]:
        """The rows and the values along k that share a scale."""
        return self.spec.block_n if self.weights else 1, self.spec.block_k or self.k

    @property
    def plain_shape(self) -> tuple[int, ...]:
        return *self.stack, ceil_div(self.rows, self.block[0]), ceil_div(self.k, self.block[1])

    @property
    def tiled(self) -> bool:
        return self.swizzled and self.spec.is_microscaled

    @property
    def routed(self) -> bool:
        """Whether the scales' places depend on the offsets: each expert's rows start a new tile."""
        return self.tiled and self.experts > 0 and not self.weights

    @property
    def padded_shape(self) -> tuple[int, int]:
        """Of one matrix of tiled scales, whatever the routing. Rows past the last offset count as one more expert's."""
        busy = min(self.experts + 1, self.rows) if self.routed else 1
        tiles = busy + (self.rows - busy) // TILE_ROWS
        return tiles * TILE_ROWS, ceil_div(self.plain_shape[-1], TILE_COLUMNS) * TILE_COLUMNS

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the scales as they are stored."""
        if self.tiled:
            return self.padded_shape if self.routed else (*self.stack, math.prod(self.padded_shape))
        *stack, rows, columns = self.plain_shape
        if not self.spec.block_k and self.experts:
            return *stack, rows
        return (*stack, columns, rows) if self._k_first else self.plain_shape

    @property
    def cublas_shape(self) -> tuple[int, ...]:
        """`shape`, but for `fp8_block`'s weights: cuBLAS has their scales padded to a multiple of four along k."""
        if self.block[0] == 1:
            return self.shape
        *stack, depth, columns = self.shape
        return *stack, ceil_div(depth, 4) * 4, columns

    @property
    def _k_first(self) -> bool:
        return self.weights and not self.spec.is_microscaled

    def empty(self, device: torch.device) -> torch.Tensor:
        if self.spec.block_n > 1:  # cuBLAS wants both of fp8_block's matrices of scales in column-major order
            *stack, rows, columns = self.shape
            return torch.empty(*stack, columns, rows, dtype=self.spec.scale, device=device).mT
        return torch.empty(self.shape, dtype=self.spec.scale, device=device)

    def strided(self, scales: torch.Tensor) -> torch.Tensor:
        """The plain form of scales that are not tiled, as a view."""
        if not self.spec.block_k and self.experts:
            return scales[..., None]
        return scales.mT if self._k_first else scales

    def stored(self, plain: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
        """`plain` holds float32 scales, or the bytes of narrow ones. Padding is zero."""
        scales = self.empty(plain.device)
        if not self.tiled:
            self.strided(scales.view(plain.dtype)).copy_(plain)
            return scales
        rows, columns = self.padded_shape
        padded = pad(plain, (0, columns - plain.shape[-1], 0, rows - self.rows))
        if self.routed:
            padded = torch.zeros_like(padded).index_copy_(0, self._padded_rows(offsets), padded[: self.rows])
        tiles = padded.reshape(-1, 4, 32, columns // TILE_COLUMNS, TILE_COLUMNS).transpose(1, 3)
        scales.view(plain.dtype).view(tiles.shape).copy_(tiles)
        return scales

    def plain(self, scales: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
        if not self.tiled:
            return self.strided(scales)
        columns = self.padded_shape[1]
        tiles = scales.reshape(-1, columns // TILE_COLUMNS, 32, 4, TILE_COLUMNS).transpose(1, 3)
        padded = tiles.reshape(*self.stack, -1, columns)[..., : self.plain_shape[-1]]
        if self.routed:  # scales that were made for one routing may stop after its last tile
            return padded[self._padded_rows(offsets).clamp(max=len(padded) - 1)]
        return padded[..., : self.rows, :]

    def _padded_rows(self, offsets: torch.Tensor | None) -> torch.Tensor:
        if offsets is None:
            raise TypeError("these scales' places depend on the experts' offsets")
        rows = torch.arange(self.rows, device=offsets.device)
        starts = pad(offsets.long(), (1, 0))
        padding = pad((-starts.diff() % TILE_ROWS).cumsum(0), (1, 0))
        return rows + padding[torch.searchsorted(offsets.long(), rows, right=True)]
