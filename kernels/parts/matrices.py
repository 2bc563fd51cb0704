"""What a matrix's address and strides allow, worked out on the host."""

import math
from typing import NamedTuple

import torch

VECTOR_BYTES = 16  # the widest load of one thread, and what TMA needs of bases and strides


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


def tma_view(matrix: torch.Tensor, storage: Storage) -> tuple[list[int], list[int]] | None:
    """The shape and strides for a descriptor, contiguous axis last, or None if TMA cannot address the matrix.

    Rows must also end on 16 bytes, since a TMA store writes on to that boundary.
    """
    if storage.vector * matrix.element_size() != VECTOR_BYTES:
        return None
    rows = matrix.T if storage.transposed else matrix
    return list(rows.shape), [rows.stride(0) if rows.shape[0] > 1 else rows.shape[1], 1]


def needs_wide_offsets(*tensors: torch.Tensor) -> bool:
    """Whether some element lies too far from its tensor's first for a 32-bit offset."""
    spans = (sum((size - 1) * step for size, step in zip(t.shape, t.stride(), strict=True)) for t in tensors)
    return max(spans) >= 2**31


def empty_matrix(
    rows: int, columns: int, dtype: torch.dtype, device: torch.device, *, transposed: bool = False, aligned: bool = True
) -> torch.Tensor:
    """Dense, or else with the least alignment there can be: an odd base and an odd leading stride."""
    outer, inner = (columns, rows) if transposed else (rows, columns)
    offset, leading = (0, inner) if aligned else (1, inner + 1 + inner % 2)
    memory = torch.empty(offset + outer * leading, dtype=dtype, device=device)
    return memory.as_strided((rows, columns), (1, leading) if transposed else (leading, 1), offset)


def filled_normally(tensor: torch.Tensor, deviation: float = 1.0) -> torch.Tensor:
    # Any arithmetic on a meta tensor first imports torch's compiler, which takes seconds.
    return tensor if tensor.is_meta else tensor.normal_(0.0, deviation)
