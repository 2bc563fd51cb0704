"""What stored bits mean, in PyTorch. It works on bytes, as few of PyTorch's operations take the narrow types."""

import torch

from warptune.kernels.scaled.formats.layouts import Layout


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of one-byte elements as bytes, and any other as it is."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def e4m3(codes: torch.Tensor) -> torch.Tensor:
    # Moved into a float16's fields, the bits mean the same but for the exponent's bias. That holds for subnormals too.
    wide = codes.to(torch.int16)
    values = ((wide >> 7 << 15) | (wide & 0x7F) << 7).view(torch.float16).float() * 2.0**8
    return torch.where(codes & 0x7F == 0x7F, torch.nan, values)


def e2m1(pairs: torch.Tensor) -> torch.Tensor:
    """Two values for each byte along the last axis, the low four bits first."""
    shifts = torch.arange(0, 8, 4, dtype=torch.int16, device=pairs.device)
    codes = (pairs.to(torch.int16)[..., None] >> shifts).flatten(-2)
    return ((codes & 8) << 12 | (codes & 7) << 9).view(torch.float16).float() * 2.0**14


def e8m0(codes: torch.Tensor) -> torch.Tensor:
    """2 to the power of the byte less 127. Byte 0 is a subnormal float32, and 255 is NaN."""
    powers = (codes.to(torch.int32) << 23).clamp(min=1 << 22).view(torch.float32)
    return torch.where(codes == 255, torch.nan, powers)


def scale_values(layout: Layout, plain: torch.Tensor) -> torch.Tensor:
    if not layout.spec.is_microscaled:
        return plain
    return e8m0(plain) if layout.spec.scale == torch.float8_e8m0fnu else e4m3(plain)


def spread(layout: Layout, scales: torch.Tensor) -> torch.Tensor:
    """Each value's scale, from the plain form."""
    rows, depth = layout.block
    if rows > 1:
        scales = scales.repeat_interleave(rows, -2)[..., : layout.rows, :]
    return scales.repeat_interleave(depth, -1)[..., : layout.k] if layout.spec.block_k else scales


def decoded(layout: Layout, rows: torch.Tensor, plain: torch.Tensor | None) -> torch.Tensor:
    """In float32, from the bits of [..., rows, k] and of its plain scales. A tensor's own scale is left out."""
    if plain is None:
        return rows.float()
    values = e2m1(rows) if layout.spec.packing == 2 else e4m3(rows)
    return values * spread(layout, scale_values(layout, plain))
