"""The types of single values and scale factors, and their conversions to and from float32 in PyTorch.

Narrow types are handled as bytes, as few of PyTorch's operations take them.
"""

from dataclasses import dataclass

import torch

from warptune.kernels.common.addressing import fill_normal


def bits_of(tensor: torch.Tensor) -> torch.Tensor:
    """A tensor of one-byte elements as bytes, and any other as it is."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


@dataclass(frozen=True)
class Element:
    """By default, a float that PyTorch converts itself."""

    name: str  # as Triton's block-scaled products spell it
    dtype: torch.dtype
    largest: float = torch.inf  # the magnitude that a block's largest value is scaled to
    packing: int = 1  # values in each stored element, along k and the low bits first

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        return values.to(self.dtype)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        return codes.float()

    def fill_random(self, memory: torch.Tensor) -> float:
        """Draws codes that are to be scaled, and returns their standard deviation."""
        deviation = self.largest / 14
        for chunk in torch.split(memory.view(-1), 2**26):
            chunk.copy_(fill_normal(torch.empty_like(chunk, dtype=torch.float32), deviation))
        return deviation


class _E4M3(Element):
    def encode(self, values: torch.Tensor) -> torch.Tensor:
        return bits_of(values.clamp(-self.largest, self.largest).to(self.dtype))

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        # Moved into a float16's fields, the bits mean the same but for the exponent's bias, subnormals included.
        wide = codes.to(torch.int16)
        values = ((wide >> 7 << 15) | (wide & 0x7F) << 7).view(torch.float16).float() * 2.0**8
        return torch.where(codes & 0x7F == 0x7F, torch.nan, values)


class _E2M1(Element):
    def encode(self, values: torch.Tensor) -> torch.Tensor:
        magnitudes, codes = values.abs(), values.signbit().to(torch.uint8) << 3
        for below, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
            codes += magnitudes >= midpoint if below % 2 else magnitudes > midpoint  # ties to even
        return codes[:, 0::2] | codes[:, 1::2] << 4

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        shifts = torch.arange(0, 8, 4, dtype=torch.int16, device=codes.device)
        nibbles = (codes.to(torch.int16)[..., None] >> shifts).flatten(-2)
        return ((nibbles & 8) << 12 | (nibbles & 7) << 9).view(torch.float16).float() * 2.0**14

    def fill_random(self, memory: torch.Tensor) -> float:
        bits_of(memory).random_(256)
        return 2.93


class _E8M0(Element):
    """2 to the power of the byte less 127. Byte 0 is a subnormal float32, and 255 is NaN."""

    def encode(self, values: torch.Tensor) -> torch.Tensor:
        """Rounds up, so that no value of the block is clipped. An infinity becomes NaN."""
        exponents = (values.view(torch.int32) + 0x7FFFFF) >> 23
        return torch.where(values.isfinite(), exponents * (values > 2.0**-127), 255).to(torch.uint8)

    def decode(self, codes: torch.Tensor) -> torch.Tensor:
        powers = (codes.to(torch.int32) << 23).clamp(min=1 << 22).view(torch.float32)
        return torch.where(codes == 255, torch.nan, powers)


FLOAT32 = Element("fp32", torch.float32)
BFLOAT16 = Element("bf16", torch.bfloat16)
FLOAT16 = Element("fp16", torch.float16)
E4M3 = _E4M3("e4m3", torch.float8_e4m3fn, largest=448.0)
E2M1 = _E2M1("e2m1", torch.float4_e2m1fn_x2, largest=6.0, packing=2)
E8M0 = _E8M0("e8m0", torch.float8_e8m0fnu)
