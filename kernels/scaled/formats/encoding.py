"""From real values to the bits of a scaled format, in PyTorch."""

import torch
from torch.nn.functional import pad

from warptune.kernels.scaled.formats.decoding import bits_of, scale_values, spread
from warptune.kernels.scaled.formats.layouts import Layout

_LARGEST_E4M3, _LARGEST_E2M1 = 448.0, 6.0
_SMALLEST_SCALE = torch.finfo(torch.float32).tiny
# Halfway between neighbouring E2M1 magnitudes.
_E2M1_TIES = 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0


def encoded(layout: Layout, rows: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    """The bytes of one [rows, k] matrix, the bits of its plain scales, and its own scale if the format has one."""
    spec, values, tensor_scale = layout.spec, rows.float(), None
    largest = _LARGEST_E2M1 if spec.packing == 2 else _LARGEST_E4M3
    needed = _block_peaks(layout, values) / largest
    if spec.has_tensor_scale:
        tensor_scale = (needed.max() / _LARGEST_E4M3).clamp(min=_SMALLEST_SCALE).reshape(1)
        values = values / tensor_scale
        plain = _e4m3((needed / tensor_scale).clamp(min=2**-9))  # its smallest value: zero could not divide
    else:
        plain = _e8m0_at_least(needed) if spec.is_microscaled else needed.clamp(min=_SMALLEST_SCALE)
    values = values / spread(layout, scale_values(layout, plain))
    return _e2m1(values) if spec.packing == 2 else _e4m3(values), plain, tensor_scale


def _block_peaks(layout: Layout, values: torch.Tensor) -> torch.Tensor:
    (height, depth), (down, across) = layout.block, layout.plain_shape[-2:]
    whole_blocks = pad(values.abs(), (0, across * depth - layout.k, 0, down * height - layout.rows))
    return whole_blocks.reshape(down, height, across, depth).amax((1, 3))


def _e8m0_at_least(values: torch.Tensor) -> torch.Tensor:
    """Rounded up, so that no value of the block is clipped. An infinity becomes NaN."""
    exponents = (values.view(torch.int32) + 0x7FFFFF) >> 23
    return torch.where(values.isfinite(), exponents * (values > 2.0**-127), 255).to(torch.uint8)


def _e4m3(values: torch.Tensor) -> torch.Tensor:
    return bits_of(values.clamp(-_LARGEST_E4M3, _LARGEST_E4M3).to(torch.float8_e4m3fn))


def _e2m1(values: torch.Tensor) -> torch.Tensor:
    magnitudes, codes = values.abs(), values.signbit().to(torch.uint8) << 3
    for below, tie in enumerate(_E2M1_TIES):
        codes += magnitudes >= tie if below % 2 else magnitudes > tie  # a tie goes to the even code
    return codes[:, 0::2] | codes[:, 1::2] << 4
