"""The number formats: how elements are stored, and which of them share a scale."""

from typing import NamedTuple

import torch


class Format(NamedTuple):
    name: str
    data: torch.dtype
    scale: torch.dtype | None = None
    # Elements along K that share a scale. 0 for a whole row, or for no scale.
    block_k: int = 0
    # Rows of the weights that share one.
    block_n: int = 1
    has_tensor_scale: bool = False

    @property
    def packing(self) -> int:
        """Values in each stored element. Of two, the low four bits come first along K."""
        return 2 if self.data == torch.float4_e2m1fn_x2 else 1

    @property
    def is_microscaled(self) -> bool:
        """Whether its scales are single bytes, which block-scaled matrix units take."""
        return self.scale is not None and self.scale.itemsize == 1

    def row_bytes(self, k: int) -> int:
        return k * self.data.itemsize // self.packing


FORMATS = {
    each.name: each
    for each in (
        Format("bfloat16", torch.bfloat16),
        Format("float16", torch.float16),
        Format("fp8_block", torch.float8_e4m3fn, torch.float32, block_k=128, block_n=128),
        Format("fp8_row", torch.float8_e4m3fn, torch.float32),
        Format("mxfp8", torch.float8_e4m3fn, torch.float8_e8m0fnu, block_k=32),
        Format("mxfp4", torch.float4_e2m1fn_x2, torch.float8_e8m0fnu, block_k=32),
        Format("nvfp4", torch.float4_e2m1fn_x2, torch.float8_e4m3fn, block_k=16, has_tensor_scale=True),
    )
}
