"""How the portable attention reads blocks of keys and values: contiguous or paged, in 16 bits or FP8.

An FP8 cache is read as pairs of 16 bits, which reach the matrix units' layouts as quickly as any other 16-bit matrix.
There each strip is taken apart into two planes of float16: its even columns and its odd ones.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from warptune.kernels.attention.common.strided import row_pointers
from warptune.kernels.common.constants import Constants
from warptune.kernels.core.targets import Target

# PTX that turns two pairs of E4M3 into their two even numbers and their two odd ones.
_BY_CONVERSION = (
    "{ .reg .b32 sorted; .reg .b16 even, odd; prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {even, odd}, sorted; "
    "cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd; }"
)
# As `_from_e4m3`, which NVIDIA's compiler would run on one number at a time.
_HIGH_BYTES = (
    "and.b32 size, {source}, 0x7F007F00; add.u32 nan, size, 0x01000100; lop3.b32 size, nan, 0x80008000, size, 0xEA; "
    "shr.u32 size, size, 1; lop3.b32 size, {source}, 0x80008000, size, 0xEA; mul.f16x2 {result}, size, times; "
)
_BY_BITS = (
    "{ .reg .b32 low, high, size, nan, times; mov.b32 times, 0x5C005C00; mov.b32 high, $2; shl.b32 low, high, 8; "
    f"{_HIGH_BYTES.format(source='low', result='$0')}{_HIGH_BYTES.format(source='high', result='$1')}}}"
)


def e4m3_widening(target: Target) -> str:
    """Empty where there is no PTX."""
    return "" if target.backend != "cuda" else _BY_CONVERSION if "fp8" in target.features else _BY_BITS


@dataclass(frozen=True)
class Reading(Constants):
    block_n: int
    dim: int
    strip: int  # the columns of one load
    strips: int
    planes: int  # 2 for FP8
    e4m3: bool
    widening: str  # from `e4m3_widening`
    page_size: int
    tma: bool
    upcast: bool  # the interpreter's bfloat16 dot is wrong


class Sequence(NamedTuple):
    """Its keys are those from `first` to `keys`, counted from the row `origin` of the cache's entry `index`.

    If it has pages, `table` points to them and `last_page` is the cache's.
    """

    index: Any
    head: Any
    origin: Any
    first: Any
    keys: Any
    table: Any
    last_page: Any


@triton.jit
def first_key(sequence, start, READING: tl.constexpr):
    """Of the block that is read for the keys from `start`.

    TMA cannot clamp single rows, so the last block moves back to end with the sequence. It reads zeros before row 0.
    """
    return tl.minimum(start, sequence.keys - READING.block_n) if READING.tma else start


@triton.jit
def _own_keys(sequence, start, READING: tl.constexpr):
    """A block's keys, with the sequence's nearest in place of those outside it."""
    return tl.minimum(tl.maximum(start + tl.arange(0, READING.block_n), sequence.first), sequence.keys - 1)


@triton.jit
def pages_of(sequence, start, READING: tl.constexpr):
    """The block's index on the cache's first axis: one for each key if it spans pages. `start` may be past the end."""
    if READING.page_size == 0:
        return sequence.index
    elif READING.page_size % READING.block_n == 0:
        return tl.load(sequence.table + start // READING.page_size, start < sequence.keys, 0)
    else:
        keys = _own_keys(sequence, start, READING)
        return tl.load(sequence.table + keys.to(tl.uint32) // READING.page_size, keys >= 0, 0)


@triton.jit
def _from_e4m3(high):
    """Of each high byte. Its bits make the float16 that is 256 times smaller."""
    size = high & 0x7F00
    is_nan = (size >> 1) + 0x80 & 0x4000
    bits = size >> 1 | is_nan | high >> 15 << 15
    return bits.to(tl.int16).to(tl.float16, bitcast=True) * 256.0


@triton.jit
def _planes(pairs, READING: tl.constexpr):
    if not READING.e4m3:  # E5M2 is the high byte of a float16
        return (pairs << 8).to(tl.float16, bitcast=True), (pairs >> 8 << 8).to(tl.float16, bitcast=True)
    elif READING.widening != "":
        return tl.inline_asm_elementwise(READING.widening, "=r,=r,r", [pairs], (tl.float16, tl.float16), True, 2)
    else:
        return _from_e4m3(pairs << 8), _from_e4m3(pairs)


@triton.jit
def load_strip(cache, sequence, pages, start, left, READING: tl.constexpr):
    """Its planes, each [block_n, strip / planes], with zeros past the last column."""
    WIDTH: tl.constexpr = READING.strip // READING.planes
    if READING.page_size > 0:
        pages = tl.minimum(tl.maximum(pages, 0), sequence.last_page)
    if READING.tma:
        row = first_key(sequence, start, READING)
        if READING.page_size > 0:
            row -= start // READING.page_size * READING.page_size
        strip = cache.load([pages, sequence.head, row, left // READING.planes]).reshape(READING.block_n, WIDTH)
    else:
        rows = _own_keys(sequence, start, READING)
        rows = rows.to(tl.uint32) % READING.page_size if READING.page_size > 0 else sequence.origin + rows
        columns = left // READING.planes + tl.arange(0, WIDTH)[None, :]
        pointers = row_pointers(cache, pages, sequence.head, rows)[:, None] + columns
        if READING.dim % READING.strip:
            strip = tl.load(pointers, columns < READING.dim // READING.planes, 0)
        else:
            strip = tl.load(pointers)
    if READING.planes == 2:
        return _planes(strip, READING)
    else:
        return (strip.to(tl.float32) if READING.upcast else strip,)
