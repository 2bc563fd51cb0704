"""Copies matrices so that their rows start on cache lines. TMA loads other rows slowly, or not at all."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from warptune.kernels.common.addressing import addressed, kernel_arguments, storage_of
from warptune.kernels.common.compat import FP_FUSION
from warptune.kernels.common.sizes import ceil_div

LINE_BYTES = 128
_TILE = 8, 256


def on_cache_lines(matrices: Sequence[torch.Tensor], transposed: bool) -> Sequence[torch.Tensor]:
    """The matrices themselves if they are so already. A copy's contiguous axis is padded with zeros."""
    flipped = storage_of(matrices[0], transposed).transposed
    by_rows = [matrix.T if flipped else matrix for matrix in matrices]
    if all(map(_is_on_lines, by_rows)):
        return matrices
    return [_copied(rows).T if flipped else _copied(rows) for rows in by_rows]


def _is_on_lines(rows: torch.Tensor) -> bool:
    size, (leading, inner) = rows.element_size(), rows.stride()
    offsets = rows.data_ptr(), leading * size, rows.shape[1] * size
    return inner == 1 and leading >= rows.shape[1] and not any(offset % LINE_BYTES for offset in offsets)


def _copied(rows: torch.Tensor) -> torch.Tensor:
    (height, width), line = rows.shape, LINE_BYTES // rows.element_size()
    lines = ceil_div(width, line)
    copy = torch.empty((height, lines * line), dtype=rows.dtype, device=rows.device)
    (source,), access = kernel_arguments([rows], False)
    programs = ceil_div(height, _TILE[0]) * ceil_div(lines * line, _TILE[1])
    repack[(programs,)](source, copy, height, width, lines, access, line, *_TILE, **FP_FUSION)
    return copy


@triton.jit(do_not_specialize=["height", "width", "lines"])
def repack(
    source,
    copy,
    height,
    width,
    lines,
    ACCESS: tl.constexpr,
    LINE: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    across = tl.cdiv(lines * LINE, COLUMNS)
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    pointers, in_height, in_width = addressed(source, rows, columns, height, width, ACCESS)
    values = tl.load(pointers, in_height & in_width, 0.0)
    tl.store(copy + rows.to(tl.int64) * (lines * LINE) + columns, values, in_height & (columns < lines * LINE))
