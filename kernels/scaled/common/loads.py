"""Loads a tile of one operand, and its scale factors, by pointers in plain Triton."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from warptune.kernels.common.addressing import Access, addressed, kernel_arguments, only_if
from warptune.kernels.common.constants import Constants
from warptune.kernels.common.tile_scheduler import blocks_before
from warptune.kernels.core.launching import device_of
from warptune.kernels.core.targets import target_of
from warptune.kernels.scaled.formats.elements import E8M0, bits_of
from warptune.kernels.scaled.formats.microscaled import Microscaled
from warptune.kernels.scaled.formats.operand import OperandFormat
from warptune.kernels.scaled.problem import BaseProblem
from warptune.kernels.scaled.tensors import Tensors


@dataclass(frozen=True)
class LoadPlan(Constants):
    """How one operand is loaded, and what device code needs of its format."""

    access: Access
    load_k: int  # values along K in one load
    ragged_k: bool
    packing: int
    block_rows: int
    block_k: int
    e8m0: bool
    swizzled: bool
    microscaled: bool
    interpreted: bool


class Scales(NamedTuple):
    """With a row for each of the operand's. Swizzled ones have `rows` in all, and `row_stride` padded columns."""

    base: Any
    expert_stride: Any
    row_stride: Any
    column_stride: Any
    rows: Any


class Operand(NamedTuple):
    """A kernel's arguments for one operand. `matrix` has k along its rows, and is the first expert's."""

    matrix: object
    expert_stride: int
    scales: Scales | None
    plan: Any


def operands_of(problem: BaseProblem, tensors: Tensors, load_k: int, ragged_k: bool) -> tuple[Operand, Operand]:
    return (
        operand_of(problem.activations, tensors.a, False, tensors.scale_a, load_k, ragged_k),
        operand_of(problem.weights, tensors.b.mT, not problem.b_transposed, tensors.scale_b, load_k, ragged_k),
    )


def operand_of(
    format: OperandFormat,
    rows: torch.Tensor,
    transposed: bool,
    scales: torch.Tensor | None,
    load_k: int,
    ragged_k: bool,
) -> Operand:
    target, packing = target_of(device_of(rows)), format.element.packing
    rows = rows if "fp8" in target.features and packing == 1 else bits_of(rows)
    (matrix,), access = kernel_arguments([rows[0] if format.stack else rows], transposed)
    scaling = format.block_rows, format.block_k, format.scale is E8M0, format.tiled, format.is_microscaled
    plan = LoadPlan(access, load_k, ragged_k, packing, *scaling, target.backend == "cpu")
    return Operand(matrix, rows.stride(0) if format.stack else 0, _scales(format, scales), plan)


def _scales(format: OperandFormat, scales: torch.Tensor | None) -> Scales | None:
    if scales is None:
        return None
    expert_stride = scales.stride(0) if format.stack else 0
    if isinstance(format, Microscaled) and format.tiled:
        rows, columns = format.padded_shape
        return Scales(bits_of(scales), expert_stride, columns, 1, scales.numel() // columns if format.routed else rows)
    row_stride, column_stride = format.to_plain(scales).stride()[-2:]
    return Scales(bits_of(scales), expert_stride, row_stride, column_stride, 0)


class Tile(NamedTuple):
    """One operand's rows of an output tile. `scales` points to each row's first scale."""

    matrix: Any
    height: Any
    rows: Any
    mask: Any
    scales: Any
    scale_stride: Any


@triton.jit
def rows_of_scales(rows, work, routing, lanes, m, LOAD: tl.constexpr):
    """In swizzled scales each expert's rows start a new tile."""
    if routing is not None and LOAD.swizzled:
        rows += blocks_before(work.expert, routing, lanes, m, 128) * 128 - work.start
    return rows


@triton.jit
def make_tile(matrix, height, rows, mask, scales, expert, scale_rows, LOAD: tl.constexpr):
    if scales is None:
        return Tile(matrix, height, rows, mask, 0, 0)
    else:
        base, wide = scales.base + tl.cast(expert, tl.int64) * scales.expert_stride, scale_rows.to(tl.int64)
        if LOAD.swizzled:
            first = base + wide // 128 * 128 * scales.row_stride + wide % 32 * 16 + wide % 128 // 32 * 4
            mask &= scale_rows < scales.rows  # only offsets that are out of order lead past the end
        else:
            first = base + wide * scales.row_stride
        return Tile(matrix, height, rows, mask, first, scales.column_stride)


@triton.jit
def load_values(tile, depth, k, LOAD: tl.constexpr):
    columns, width = depth // LOAD.packing + tl.arange(0, LOAD.load_k // LOAD.packing)[None, :], k // LOAD.packing
    pointers, in_height, in_k = addressed(tile.matrix, tile.rows, columns, tile.height, width, LOAD.access)
    # Transposed rows load as vectors only under a mask that is known to change at whole vectors.
    mask = in_height if LOAD.access.transposed else tile.mask
    return tl.load(pointers, mask & in_k if LOAD.ragged_k else mask, 0.0)


@triton.jit
def load_scales(tile, depth, k, LOAD: tl.constexpr):
    """Bytes for each block of the load. Float scales are a column, or one number if the tile's rows share it."""
    if not LOAD.microscaled:
        pointers = tile.scales + tl.cast(depth // LOAD.block_k, tl.int64) * tile.scale_stride
        return tl.load(pointers, only_if(depth < k, tile.mask) if len(pointers.shape) > 0 else depth < k, 0.0)
    else:
        COUNT: tl.constexpr = LOAD.load_k // LOAD.block_k
        columns, width = depth // LOAD.load_k * COUNT + tl.arange(0, COUNT)[None, :], tl.cdiv(k, LOAD.block_k)
        if LOAD.swizzled:
            # Four at a time, with the padding, which may hold NaN.
            pointers = tile.scales + (columns // 4 * 512 + columns % 4)
            codes = tl.load(pointers, tile.mask & (columns < tl.cdiv(width, 4) * 4), 0)
            return tl.where(columns < width, codes, 0) if LOAD.ragged_k else codes
        else:
            mask = tile.mask & (columns < width) if LOAD.ragged_k else tile.mask
            return tl.load(tile.scales + columns.to(tl.int64) * tile.scale_stride, mask, 0)
