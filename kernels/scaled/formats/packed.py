"""Four-bit weights for 16-bit activations, packed once into the order in which the matrix units take them.

Everything is cut into K tiles of 128 values, which are the outer axis: the codes are [K tiles, n, 64 bytes], and the
scales and zero points [K tiles, n rounded up to 16, groups in a K tile]. So any columns of one K tile are one run of
memory, and programs that work at about the same depth read next to each other. What pads k or n decodes to zero.

A row's 64 bytes are 16 words. An MMA's left fragment gives each of a row's four threads two neighbouring values in
every 8, so `k = 32 * word + 8 * pair + 2 * thread + half` is nibble `pair + 4 * half` of word `4 * thread + word`.
A thread then reads its share of a row in one 16-byte load, and one mask gives it a register's two values.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from warptune.errors import InvalidInput
from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.scaled.formats.elements import BFLOAT16, E2M1, E8M0, Element, bits_of
from warptune.kernels.scaled.formats.microscaled import Mxfp4
from warptune.kernels.scaled.formats.operand import OperandFormat

K_TILE, ROW_BYTES = 128, 64
ROW_GRAIN = 16  # a bulk copy moves whole 16 bytes, and a row may have one byte of zero points
GROUP_SIZES = 32, 64, 128
MIDDLE, LARGEST_CODE = 8, 15  # the first is the zero point of int4 that has none of its own
UINT4 = Element("u4", torch.uint8, packing=2)


class Packed(NamedTuple):
    data: torch.Tensor
    scale: torch.Tensor
    zero_points: torch.Tensor | None


class Plain(NamedTuple):
    """One matrix: a byte for each code as [n, k], and the scales' bits and the zero points as [n, groups]."""

    codes: torch.Tensor
    scales: torch.Tensor
    zero_points: torch.Tensor | None = None


def nibbles_of(pairs: torch.Tensor) -> torch.Tensor:
    """A byte for each half of a byte, the low one first."""
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)


@dataclass(frozen=True)
class PackedWeights(OperandFormat, ABC):
    group_size: int = 32
    has_zero_points: bool = False

    element = UINT4

    @property
    def k_tiles(self) -> int:
        return ceil_div(self.k, K_TILE)

    @property
    def data_shape(self) -> tuple[int, ...]:
        return *self.stack, self.k_tiles, self.rows, ROW_BYTES

    @property
    def scale_shape(self) -> tuple[int, ...]:
        """Of the zero points too."""
        return *self.stack, self.k_tiles, ceil_div(self.rows, ROW_GRAIN) * ROW_GRAIN, K_TILE // self.group_size

    @property
    def plain_shape(self) -> tuple[int, ...]:
        return *self.stack, self.rows, ceil_div(self.k, self.group_size)

    @property
    def scale_bytes(self) -> int:
        """With its zero point."""
        return super().scale_bytes + self.has_zero_points

    def pack(self, plain: Plain) -> Packed:
        codes = pad(plain.codes, (0, -plain.codes.shape[1] % K_TILE)).reshape(self.rows, self.k_tiles, 4, 2, 2, 4, 2)
        # From (row, tile, word, pair // 2, pair % 2, thread, half).
        low, high = codes.permute(4, 1, 0, 5, 2, 6, 3)
        data = (low | high << 4).reshape(self.data_shape[-3:]).contiguous()
        zero_points = None if plain.zero_points is None else self.tiled_groups(plain.zero_points)
        return Packed(data, self.tiled_groups(plain.scales), zero_points)

    def tiled_groups(self, plain: torch.Tensor) -> torch.Tensor:
        """From [..., n, groups]."""
        tiles, rows, groups = self.scale_shape[-3:]
        padded = pad(plain, (0, tiles * groups - plain.shape[-1], 0, rows - self.rows))
        return padded.reshape(*padded.shape[:-1], tiles, groups).transpose(-2, -3).contiguous()

    def unpack(self, packed: Packed) -> Plain:
        def plain(tiled: torch.Tensor) -> torch.Tensor:
            return bits_of(tiled).transpose(0, 1).flatten(1)[: self.rows, : self.plain_shape[-1]]

        nibbles = nibbles_of(packed.data).reshape(self.k_tiles, self.rows, 4, 4, 2, 4)
        codes = nibbles.permute(1, 0, 3, 5, 2, 4).flatten(1)[:, : self.k]
        return Plain(codes, plain(packed.scale), None if packed.zero_points is None else plain(packed.zero_points))

    def values(self, packed: Packed, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """One matrix as [n, k], in the arithmetic of `dtype`: a scale is converted to it, and the product rounded."""
        plain = self.unpack(packed)
        scales = E8M0.decode(plain.scales) if self.scale is E8M0 else plain.scales
        return self._unscaled(plain).to(dtype) * self._spread(scales.to(dtype))

    def _spread(self, of_groups: torch.Tensor) -> torch.Tensor:
        return of_groups.repeat_interleave(self.group_size, -1)[..., : self.k]

    @abstractmethod
    def _unscaled(self, plain: Plain) -> torch.Tensor: ...

    @abstractmethod
    def quantised(self, values: torch.Tensor) -> Plain:
        """From one [n, k] matrix, by rounding to the nearest."""


class Int4(PackedWeights):
    """(code - zero point) * scale. The scales are bfloat16 or float16."""

    scale = BFLOAT16

    def pack(self, plain: Plain) -> Packed:
        """A short group is filled with its zero point. Another code may overflow, and that times zero is NaN."""
        codes = pad(plain.codes, (0, -self.k % self.group_size), value=MIDDLE)
        if plain.zero_points is not None:
            codes[:, self.k :] = plain.zero_points[:, -1:]
        return super().pack(plain._replace(codes=codes))

    def _unscaled(self, plain: Plain) -> torch.Tensor:
        zero_points = MIDDLE if plain.zero_points is None else self._spread(plain.zero_points)
        return plain.codes.to(torch.int16) - zero_points

    def quantised(self, values: torch.Tensor) -> Plain:
        """A group's range always holds zero. One with NaN or an infinity gets a scale of NaN."""
        dtype = torch.float16 if values.dtype == torch.float16 else torch.bfloat16
        groups = pad(values.float(), (0, -self.k % self.group_size)).reshape(*self.plain_shape[-2:], self.group_size)
        low, high = groups.amin(-1).clamp(max=0), groups.amax(-1).clamp(min=0)
        if self.has_zero_points:
            exact = high / LARGEST_CODE - low / LARGEST_CODE
        else:
            exact = torch.maximum(high / (LARGEST_CODE - MIDDLE), low / -MIDDLE)
        nearest = torch.where(exact.isfinite(), exact, torch.nan).to(dtype)
        # Rounded up: among the subnormals the nearest scale may be far too small, or zero.
        scales = (nearest.view(torch.int16) + (nearest.float() < exact)).view(dtype)
        steps = scales.float()
        zero_points = (-low / steps).nan_to_num(0).round().clamp(0, LARGEST_CODE) if self.has_zero_points else None
        # No further from zero than `dtype` can hold, which only the ends of its range come near.
        most = (torch.finfo(dtype).max / steps).floor()[..., None]
        levels = (groups / steps[..., None]).round().clamp(-most, most).nan_to_num(0, 0, 0)
        codes = (levels + (MIDDLE if zero_points is None else zero_points[..., None])).clamp(0, LARGEST_CODE)
        codes = codes.flatten(1)[:, : self.k].to(torch.uint8)
        return Plain(codes, scales, None if zero_points is None else zero_points.to(torch.uint8))


class Mxfp4Weights(PackedWeights):
    """MXFP4's E2M1 values and E8M0 scales, in this layout."""

    scale = E8M0

    def _unscaled(self, plain: Plain) -> torch.Tensor:
        return E2M1.decode(plain.codes)[:, ::2]

    def quantised(self, values: torch.Tensor) -> Plain:
        # The next value up is a power of two that the weights' own type cannot hold.
        most = 1.5 * 2.0 ** (15 if values.dtype == torch.float16 else 127)
        even = pad(values.float(), (0, self.k % 2))
        even = even.where(even.isinf(), even.clamp(-most, most))
        pairs, scales, _ = Mxfp4(self.rows, even.shape[1], True).encode(even)
        return Plain(nibbles_of(pairs)[:, : self.k], scales)


def layout_for(weights: PackedWeights, group_size: object, zero_points: bool) -> PackedWeights:
    """The same with a caller's options, which only int4 has."""
    if not isinstance(weights, Int4):
        return weights
    size = GROUP_SIZES[-1] if group_size is None else group_size
    if not isinstance(size, int) or size not in GROUP_SIZES:
        raise InvalidInput(f"int4's group_size must be 32, 64 or 128, not {size!r}", "group_size")
    return replace(weights, group_size=size, has_zero_points=bool(zero_points))


def checked_layout(name: str, kind: type[OperandFormat], packed: Packed, k: int | None) -> PackedWeights:
    """Of a caller's tensors, which are to hold weights of this `k` in the format of this name."""
    data, scale, zero_points = packed
    is_int4 = kind is Int4
    if not isinstance(data, torch.Tensor) or data.dtype != torch.uint8 or data.dim() not in (3, 4) or k is None:
        raise InvalidInput(
            f"{name} weights are packed: make them with `quantise` or a converter, such as `from_awq`", "b"
        )
    dtypes = (torch.bfloat16, torch.float16) if is_int4 else (E8M0.dtype,)
    if not isinstance(scale, torch.Tensor) or scale.dtype not in dtypes or scale.dim() != data.dim():
        wanted = " or ".join(map(str, dtypes))
        raise InvalidInput(f"{name}'s scale must be a tensor of {wanted}, with as many axes as its data", "scale")
    if zero_points is not None and not (is_int4 and getattr(zero_points, "dtype", None) == torch.uint8):
        raise InvalidInput("only int4 has zero_points, and they are torch.uint8", "zero_points")
    size = next((size for size in GROUP_SIZES if is_int4 and size * scale.shape[-1] == K_TILE), GROUP_SIZES[0])
    experts = data.shape[0] if data.dim() == 4 else 0
    layout = (Int4 if is_int4 else Mxfp4Weights)(data.shape[-2], k, True, experts, True, size, zero_points is not None)
    shapes = layout.data_shape, layout.scale_shape, layout.scale_shape
    for field, tensor, shape in zip(Packed._fields, packed, shapes, strict=True):
        if tensor is not None and tensor.shape != (*data.shape[:-3], *shape[-3:]):
            raise InvalidInput(
                f"with k = {k}, {name}'s {field} has the shape {list(shape)}, not {list(tensor.shape)}", field
            )
    return layout
