"""Shared memory by its addresses, as TMA's boxes and `wgmma`'s matrix descriptors reach it."""

from collections import defaultdict
from types import SimpleNamespace
from typing import NamedTuple

import torch
from support.emulator.values import Barrier

START = 1024  # of a program's shared memory: the driver keeps what comes before
_UNIT = 16  # bytes that a swizzle keeps together
_SWIZZLES = {1: 128, 2: 64, 3: 32}  # by a matrix descriptor's last two bits


class Swizzle(NamedTuple):
    """The layout of a descriptor whose box is set at launch."""

    bytes: int


class Atom(NamedTuple):
    memory: "Atoms"
    address: int

    def reinterpret(self, dtype, shape, layout):
        assert dtype == torch.int64

        def barrier(index):
            assert 0 <= index < shape[0]
            return self.memory.barrier(self.address + 8 * int(index))

        return SimpleNamespace(index=barrier)

    _reinterpret = reinterpret


class Atoms:
    """The buffer that starts shared memory. With all bits set it is NaN in every type."""

    def __init__(self, count, swizzle):
        self._count, self._swizzle, self._barriers = count, swizzle, defaultdict(Barrier)
        self.units = torch.full((count * 8 * swizzle // _UNIT, _UNIT), 255, dtype=torch.uint8)

    def index(self, index):
        assert 0 <= index < self._count, "a stage lies past the end of its buffer"
        return Atom(self, START + int(index) * 8 * self._swizzle)

    def barrier(self, address):
        assert address % 8 == 0
        assert START <= address < START + 8 * self._swizzle, "a barrier lies outside the first atom"
        return self._barriers[address]

    def _places(self, addresses, swizzle):
        """Indexes into `units`. A swizzle permutes the units of each 128 bytes by the address's next bits."""
        places = (addresses ^ (addresses >> 7 & swizzle // _UNIT - 1) << 4) // _UNIT - START // _UNIT
        assert places.min() >= 8 * self._swizzle // _UNIT, "an operand overlaps the barriers"
        assert places.max() < len(self.units), "an operand reaches past the end of its buffer"
        return places

    def box(self, address, size, swizzle):
        assert address % 128 == 0
        return self._places(address + torch.arange(0, size, _UNIT), swizzle)

    def unswizzled(self, address, size):
        return self._places(address + torch.arange(0, size, _UNIT), _UNIT)

    def operand(self, descriptor, rows, transposed, dtype):
        """The places that one `wgmma` reads, and its operand: so many rows by 32 bytes of K."""
        start, leading, stride = ((descriptor >> shift & 0x3FFF) * _UNIT for shift in (0, 16, 32))
        assert descriptor & ~(0x3FFF * (1 + 2**16 + 2**32) | 3 << 62) == 0, "a descriptor's field has overflowed"
        swizzle = _SWIZZLES[descriptor >> 62]
        if transposed:
            lines, across = torch.arange(16)[:, None], torch.arange(0, 2 * rows, _UNIT)
            across = across // swizzle * leading + across % swizzle
        else:
            lines, across = torch.arange(rows)[:, None], torch.arange(0, 32, _UNIT)
        places = self._places(start + lines // 8 * stride + lines % 8 * swizzle + across, swizzle)
        matrix = self.units[places].flatten(1).view(dtype).float()
        return places.flatten(), matrix.T if transposed else matrix
