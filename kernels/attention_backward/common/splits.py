"""dK and dV from several programs for one tile of keys, where there are too few tiles to fill the GPU.

Each takes a share of the group's heads and writes float32 sums of its own. They are added in a fixed order.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from warptune.kernels.attention.common.strided import Strided, row_pointers, strided
from warptune.kernels.attention_backward.common.sequences import rows_of
from warptune.kernels.attention_backward.tensors import Gradients
from warptune.kernels.common.dependent_launch import let_later_start, overlapping, wait_for_earlier
from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.core.launching import device_of

_BLOCK = tl.constexpr(1024)


class Destination(NamedTuple):
    """A gradient, or its first split's sums and the stride to the next one's, in the units of `Strided`."""

    rows: Strided
    split_stride: Any


@triton.jit
def store_rows(destination, values, indices, columns, span, head, split, DIM: tl.constexpr):
    """`indices` are a column, and count as `rows_of` does. Rows that are padding must hold zeros."""
    pointers = row_pointers(destination.rows, span.batch, head, rows_of(span, indices))
    if destination.split_stride is not None:
        pointers += 8 * tl.cast(split, tl.int64) * (destination.split_stride >> 4)
    tl.store(pointers + columns, values, (indices < span.room) & (columns < DIM))


@triton.jit(do_not_specialize=["vectors", "splits"])
def attention_sum_splits(out, sums, vectors, splits):
    let_later_start()
    wait_for_earlier()
    size = 8 * tl.cast(vectors, tl.int64)
    at = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    total = tl.zeros([_BLOCK], tl.float32)
    for split in range(splits):
        total += tl.load(sums + split * size + at, at < size)
    tl.store(out + at, total, at < size)


@contextmanager
def key_destinations(gradients: Gradients, splits: int) -> Iterator[list[Destination]]:
    """Where a kernel that is launched inside writes dK and dV."""
    outputs = gradients.k, gradients.v
    if splits == 1:
        yield [Destination(strided(out), None) for out in outputs]
        return
    pairs = [(out, out.new_empty(splits * out.numel(), dtype=torch.float32)) for out in outputs]
    yield [Destination(strided(out)._replace(base=sums), 2 * out.numel()) for out, sums in pairs]
    for out, sums in pairs:
        programs = ceil_div(out.numel(), _BLOCK.value)
        attention_sum_splits[(programs,)](
            out, sums, out.numel() // 8, splits, num_warps=4, **overlapping(device_of(out))
        )
