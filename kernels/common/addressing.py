"""A matrix's elements by their coordinates, and what its address and strides allow: vector loads or TMA."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from warptune.kernels.common.constants import Constants


@dataclass(frozen=True)
class Access(Constants):
    """How a kernel reaches one matrix: by a TMA descriptor, or by (pointer, row stride, column stride)."""

    tma: bool
    transposed: bool
    vector: int
    wide: bool


@triton.jit
def _multiple(value, OF: tl.constexpr):
    """The same value, in a form that tells the compiler what divides it, so that it can vectorise."""
    return value // OF * OF


@triton.jit
def addressed(matrix, rows, columns, height, width, ACCESS: tl.constexpr):
    """The pointers at a column of `rows` and a row of `columns`, and which of each lie inside the matrix."""
    base, row_stride, column_stride = matrix
    if ACCESS.vector > 0 and ACCESS.transposed:
        height = _multiple(height, ACCESS.vector)
    elif ACCESS.vector > 0:
        width = _multiple(width, ACCESS.vector)
    rows_inside, columns_inside = rows < height, columns < width
    if ACCESS.wide:
        rows, columns = rows.to(tl.int64), columns.to(tl.int64)
    if ACCESS.vector == 0:
        pointers = base + rows * row_stride + columns * column_stride
    elif ACCESS.transposed:
        pointers = base + rows + columns * _multiple(column_stride, ACCESS.vector)
    else:
        pointers = base + rows * _multiple(row_stride, ACCESS.vector) + columns
    return pointers, rows_inside, columns_inside


VECTOR_BYTES = 16  # the widest load of one thread, and what TMA needs of bases and strides

# Makes a TMA descriptor from a tensor, its shape and strides and a block's shape, each with the contiguous axis last.
Describe = Callable[[torch.Tensor, list[int], list[int], list[int]], object]


class Storage(NamedTuple):
    """How a matrix lies in memory."""

    # The first axis is the contiguous one.
    transposed: bool
    # How many elements divide the base, the leading stride and the contiguous extent; 0 if no axis is contiguous.
    vector: int


def storage_of(matrix: torch.Tensor, transposed: bool) -> Storage:
    """`transposed` is what the problem declares. It decides where an axis of one element leaves the matter open."""
    for flipped in (transposed, not transposed):
        outer, inner = (1, 0) if flipped else (0, 1)
        if matrix.stride(inner) == 1 or matrix.shape[inner] == 1:
            size = matrix.element_size()
            leading = matrix.stride(outer) if matrix.shape[outer] > 1 else 0
            vector_bytes = math.gcd(VECTOR_BYTES, matrix.data_ptr(), leading * size, matrix.shape[inner] * size)
            return Storage(flipped, vector_bytes // size)
    return Storage(transposed, 0)


def kernel_arguments(
    matrices: Sequence[torch.Tensor], transposed: bool, block: Sequence[int] = (), describe: Describe | None = None
) -> tuple[tuple[object, ...], Access]:
    """Matrices of one shape and strides, as a kernel takes them: descriptors if asked for and possible, else pointers.

    TMA is used only if the rows also end on 16 bytes, since a TMA store writes on to that boundary, and do not
    overlap, as those of a broadcast do: a descriptor's stride must cover a row.
    """
    first = matrices[0]
    flipped, vector = min(storage_of(matrix, transposed) for matrix in matrices)
    order = slice(None, None, -1 if flipped else 1)
    shape = list(first.shape[order])
    leading = first.stride()[order][0] if shape[0] > 1 else shape[1]
    if describe is None or vector * first.element_size() != VECTOR_BYTES or leading < shape[1]:
        span = sum((size - 1) * step for size, step in zip(first.shape, first.stride(), strict=True))
        return tuple((matrix, *matrix.stride()) for matrix in matrices), Access(False, flipped, vector, span >= 2**31)
    descriptors = tuple(describe(matrix, shape, [leading, 1], list(block[order])) for matrix in matrices)
    return descriptors, Access(True, flipped, vector, False)


def empty_matrix(
    rows: int, columns: int, dtype: torch.dtype, device: torch.device, *, transposed: bool = False, aligned: bool = True
) -> torch.Tensor:
    """Dense, or else with the least alignment there can be: an odd base and an odd leading stride."""
    outer, inner = (columns, rows) if transposed else (rows, columns)
    offset, leading = (0, inner) if aligned else (1, inner + 1 + inner % 2)
    memory = torch.empty(offset + outer * leading, dtype=dtype, device=device)
    return memory.as_strided((rows, columns), (1, leading) if transposed else (leading, 1), offset)


def fill_normal(tensor: torch.Tensor, deviation: float = 1.0) -> torch.Tensor:
    # Any arithmetic on a meta tensor first imports torch's compiler, which takes seconds.
    return tensor if tensor.is_meta else tensor.normal_(0.0, deviation)


@triton.jit
def only_if(condition, mask):
    """Not `&`: Triton 3.9's interpreter broadcasts a comparison of scalars as integers, which no mask may be."""
    return tl.where(condition, mask, False)
