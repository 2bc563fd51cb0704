"""How the portable attention reads a block of keys or values. Nothing past a sequence's end is ever read."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from warptune.kernels.attention.portable_rows_jit import row_pointers
from warptune.kernels.parts.constants import Constants


@dataclass(frozen=True)
class Reading(Constants):
    block_n: int
    dim: int
    strip: int  # the columns of one load
    strips: int
    page_size: int
    tma: bool
    ragged: bool  # a sequence may end inside a block
    upcast: bool  # the interpreter's bfloat16 dot is wrong


class Sequence(NamedTuple):
    """`table` points to its pages, if it has any."""

    index: Any
    head: Any
    keys: Any
    table: Any


@triton.jit
def first_key(sequence, start, READING: tl.constexpr):
    """Of the block that is read for the keys from `start`.

    TMA cannot clamp single rows, so the last block moves back to end with the sequence. It reads zeros before row 0.
    """
    return tl.minimum(start, sequence.keys - READING.block_n) if READING.tma and READING.ragged else start


@triton.jit
def pages_of(sequence, start, READING: tl.constexpr):
    """The block's index on the cache's first axis: one for each key if it spans pages. `start` may be past the end."""
    if READING.page_size == 0:
        return sequence.index
    elif READING.page_size % READING.block_n == 0:
        return tl.load(sequence.table + start // READING.page_size, start < sequence.keys, 0)
    else:
        keys = tl.minimum(start + tl.arange(0, READING.block_n), sequence.keys - 1)
        return tl.load(sequence.table + keys.to(tl.uint32) // READING.page_size, keys >= 0, 0)


@triton.jit
def load_strip(cache, sequence, pages, start, left, READING: tl.constexpr):
    """[block_n, strip], with zeros past the last column."""
    if READING.tma:
        row = first_key(sequence, start, READING)
        if READING.page_size > 0:
            row -= start // READING.page_size * READING.page_size
        strip = cache.load([pages, sequence.head, row, left]).reshape(READING.block_n, READING.strip)
    else:
        rows = start + tl.arange(0, READING.block_n)
        if READING.ragged:
            rows = tl.minimum(rows, sequence.keys - 1)
        if READING.page_size > 0:
            rows = rows.to(tl.uint32) % READING.page_size
        columns = left + tl.arange(0, READING.strip)[None, :]
        pointers = row_pointers(cache, pages, sequence.head, rows)[:, None] + columns
        strip = tl.load(pointers, columns < READING.dim, 0.0) if READING.dim % READING.strip else tl.load(pointers)
    return strip.to(tl.float32) if READING.upcast else strip
