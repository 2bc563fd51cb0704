"""Where a sequence lies, read on the device. Whatever the tables hold, what comes out is inside the tensors."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Tables(NamedTuple):
    """Each may be None."""

    q_lengths: Any
    kv_lengths: Any
    kv_starts: Any
    q_offsets: Any
    kv_offsets: Any
    pages: Any


@triton.jit
def clamped(table, index, most):
    return tl.minimum(tl.maximum(tl.load(table + index), 0), most)


@triton.jit
def packed_span(offsets, sequence, batch, tokens):
    """A packed sequence's first token and its length. -1 and `batch` are the tokens before and after all of them."""
    first = tl.where(sequence < 0, 0, clamped(offsets, tl.maximum(sequence, 0), tokens))
    end = tl.where(sequence >= batch, tokens, clamped(offsets, tl.minimum(sequence + 1, batch), tokens))
    return first, tl.maximum(end - first, 0)


def packed_slots(batch: int, rows: int, block: int) -> int:
    """Enough for the tiles of any offsets. At most one for each sequence stays empty."""
    return rows // block + batch + 2


@triton.jit
def packed_tile(offsets, slot, batch, tokens, ROWS_OF_TOKEN: tl.constexpr, BLOCK: tl.constexpr):
    """The sequence, from -1 to `batch`, and which of its tiles a slot has. That may lie past its end.

    Sequence s begins at the slot `first row // BLOCK + s + 1`, so a bisection finds it with no prefix sum.
    """
    low, high, begins = slot * 0 - 1, slot * 0 + batch, slot * 0
    while low < high:
        middle = (low + high + 1) // 2
        at = clamped(offsets, middle, tokens) * ROWS_OF_TOKEN // BLOCK + middle + 1
        reached = at <= slot
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
        begins = tl.where(reached, at, begins)
    return low, slot - begins
