"""A matrix's elements by their coordinates, in plain Triton and in Gluon alike."""

from dataclasses import dataclass

import triton
import triton.language as tl

from warptune.kernels.parts.constants import Constants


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
