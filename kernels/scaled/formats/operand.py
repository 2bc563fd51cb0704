"""The base class of an operand's format: symmetric absmax quantisation in blocks, with row-major scale factors."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch.nn.functional import pad

from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.scaled.formats.elements import Element

SMALLEST_SCALE = torch.finfo(torch.float32).tiny


@dataclass(frozen=True)
class OperandFormat:
    """A subclass is a format, and an instance is one operand of `rows` by `k` values in it.

    The weights' rows are the output's columns, and grouped weights have the experts as a first axis. Every layout of
    scales converts to and from the plain one, [..., row blocks, blocks along k]. Nothing reads values on the host.
    """

    rows: int
    k: int
    is_weights: bool
    experts: int = 0  # 0 in a dense product
    swizzled: bool = True  # asked for; `tiled` says whether it applies

    element: ClassVar[Element]
    scale: ClassVar[Element | None] = None
    # The rows and the values along k that share a scale. `block_k` is 0 for a whole row, or for no scale.
    block_rows: ClassVar[int] = 1
    block_k: ClassVar[int] = 0
    has_tensor_scale: ClassVar[bool] = False
    is_microscaled: ClassVar[bool] = False

    @classmethod
    def dtypes(cls) -> tuple[torch.dtype, torch.dtype | None, torch.dtype | None]:
        """Of the data, the scales and the tensor scale."""
        scale = cls.scale.dtype if cls.scale else None
        return cls.element.dtype, scale, torch.float32 if cls.has_tensor_scale else None

    @property
    def stack(self) -> tuple[int, ...]:
        return (self.experts,) if self.is_weights and self.experts else ()

    def row_bytes(self, k: int) -> int:
        return k * self.element.dtype.itemsize // self.element.packing

    @property
    def scale_bytes(self) -> int:
        """Of one scale."""
        return self.scale.dtype.itemsize if self.scale else 0

    def encode(
        self, values: torch.Tensor, offsets: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """From one float32 [rows, k] matrix: the bits of its data and of its plain scales, and its tensor scale."""
        if self.has_tensor_scale and offsets is not None:
            # Rows past the last offset may hold anything, and would share the tensor scale.
            values = values.where(torch.arange(self.rows, device=values.device)[:, None] < offsets[-1], 0.0)
        (down, across), height, width = self.plain_shape[-2:], self.block_rows, self.block_k or self.k
        whole_blocks = pad(values.abs(), (0, across * width - self.k, 0, down * height - self.rows))
        amax = whole_blocks.reshape(down, height, across, width).amax((1, 3))
        scales, tensor_scale = self.encode_scales(amax / self.element.largest)
        if tensor_scale is not None:
            values = values / tensor_scale
        return self.element.encode(values / self._for_each_value(scales)), scales, tensor_scale

    def encode_scales(self, exact: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The bits of the blocks' scales, and the tensor scale."""
        return self.nearest_scales(exact.clamp(min=SMALLEST_SCALE)), None

    def nearest_scales(self, exact: torch.Tensor) -> torch.Tensor:
        return self.scale.encode(exact) if self.scale else exact

    def decode(self, data: torch.Tensor, plain: torch.Tensor | None) -> torch.Tensor:
        """To float32, from the bits of [..., rows, k] and of its plain scales. The tensor scale is left out."""
        values = self.element.decode(data)
        return values if plain is None else values * self._for_each_value(plain)

    def _for_each_value(self, plain: torch.Tensor) -> torch.Tensor:
        scales = self.scale.decode(plain) if self.scale else plain
        if self.block_rows > 1:
            scales = scales.repeat_interleave(self.block_rows, -2)[..., : self.rows, :]
        return scales.repeat_interleave(self.block_k, -1)[..., : self.k] if self.block_k else scales

    @property
    def plain_shape(self) -> tuple[int, ...]:
        return *self.stack, ceil_div(self.rows, self.block_rows), ceil_div(self.k, self.block_k or self.k)

    @property
    def scale_shape(self) -> tuple[int, ...]:
        """As the scales are stored."""
        return self.plain_shape

    @property
    def tiled(self) -> bool:
        """Otherwise the scales may have any strides, and `to_plain` is a view."""
        return False

    def accepts_scales(self, scales: torch.Tensor) -> bool:
        return scales.shape == self.scale_shape

    def empty_scales(self, device: torch.device) -> torch.Tensor:
        return torch.empty(self.scale_shape, dtype=self.dtypes()[1], device=device)

    def to_plain(self, scales: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
        return scales

    def from_plain(self, plain: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
        scales = self.empty_scales(plain.device)
        self.to_plain(scales.view(plain.dtype)).copy_(plain)
        return scales
