"""Loads a strip of an operand's rows and their scales by pointers, in plain Triton."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from warptune.kernels.common.addressing import Access, addressed, kernel_arguments
from warptune.kernels.common.constants import Constants
from warptune.kernels.common.tile_scheduler import blocks_before
from warptune.kernels.core.launching import device_of
from warptune.kernels.core.targets import target_of
from warptune.kernels.scaled.formats.decoding import bits_of
from warptune.kernels.scaled.formats.layouts import Layout
from warptune.kernels.scaled.problem import Product
from warptune.kernels.scaled.tensors import Tensors, routing_of


@dataclass(frozen=True)
class Loading(Constants):
    """What the plan of a kernel that loads strips starts with."""

    lanes: int
    packing: int
    scale_k: int  # values along K that share a scale; 0 for a whole row, or for no scale
    load_k: int  # values along K in one load
    e8m0: bool
    swizzled: bool
    ragged_k: bool
    interpreted: bool


class Scales(NamedTuple):
    """With a row for each of the operand's. Swizzled ones have `rows` in all, and `row_stride` padded columns."""

    base: Any
    expert_stride: Any
    row_stride: Any
    column_stride: Any
    rows: Any


class Strip(NamedTuple):
    """One operand's rows of a tile. `scales` points to each row's first scale."""

    matrix: Any
    height: Any
    rows: Any
    inside: Any
    scales: Any
    scale_stride: Any


@triton.jit
def rows_of_scales(rows, work, routing, lanes, m, PLAN: tl.constexpr):
    """In swizzled scales each expert's rows start a new tile."""
    if routing is not None and PLAN.swizzled:
        rows += blocks_before(work.expert, routing, lanes, m, 128) * 128 - work.start
    return rows


@triton.jit
def strip_of(matrix, height, rows, inside, scales, expert, scale_rows, PLAN: tl.constexpr):
    if scales is None:
        return Strip(matrix, height, rows, inside, 0, 0)
    base, wide = scales.base + tl.cast(expert, tl.int64) * scales.expert_stride, scale_rows.to(tl.int64)
    if PLAN.swizzled:
        first = base + wide // 128 * 128 * scales.row_stride + wide % 32 * 16 + wide % 128 // 32 * 4
        inside &= scale_rows < scales.rows  # only offsets that are out of order lead past the end
    else:
        first = base + wide * scales.row_stride
    return Strip(matrix, height, rows, inside, first, scales.column_stride)


@triton.jit
def values_of(strip, depth, k, ACCESS: tl.constexpr, PLAN: tl.constexpr):
    columns = depth // PLAN.packing + tl.arange(0, PLAN.load_k // PLAN.packing)[None, :]
    pointers, in_height, in_k = addressed(strip.matrix, strip.rows, columns, strip.height, k // PLAN.packing, ACCESS)
    # Transposed rows load as vectors only under a mask that is known to change at whole vectors.
    inside = in_height if ACCESS.transposed else strip.inside
    return tl.load(pointers, inside & in_k if PLAN.ragged_k else inside, 0.0)


@triton.jit
def float_scales_of(strip, depth, k, PLAN: tl.constexpr):
    """A column, or one number if the tile's rows share it."""
    pointers = strip.scales + tl.cast(depth // PLAN.scale_k, tl.int64) * strip.scale_stride
    return tl.load(pointers, strip.inside & (depth < k) if len(pointers.shape) > 0 else depth < k, 0.0)


@triton.jit
def byte_scales_of(strip, depth, k, PLAN: tl.constexpr):
    COUNT: tl.constexpr = PLAN.load_k // PLAN.scale_k
    columns, width = depth // PLAN.load_k * COUNT + tl.arange(0, COUNT)[None, :], tl.cdiv(k, PLAN.scale_k)
    if PLAN.swizzled:
        # Four at a time, with the padding, which may hold NaN.
        pointers = strip.scales + (columns // 4 * 512 + columns % 4)
        codes = tl.load(pointers, strip.inside & (columns < tl.cdiv(width, 4) * 4), 0)
        return tl.where(columns < width, codes, 0) if PLAN.ragged_k else codes
    inside = strip.inside & (columns < width) if PLAN.ragged_k else strip.inside
    return tl.load(strip.scales + columns.to(tl.int64) * strip.scale_stride, inside, 0)


class Operand(NamedTuple):
    """`matrix` has k along its rows. Of stacked weights it is the first expert's."""

    matrix: object
    access: Access
    expert_stride: int
    scales: Scales | None


def operands_of(problem: Product, tensors: Tensors) -> tuple[Operand, Operand]:
    as_bytes = problem.spec.packing == 2 or "fp8" not in target_of(device_of(tensors.a)).features
    rows, weights = (bits_of(operand) if as_bytes else operand for operand in (tensors.a, tensors.b))
    (a,), a_access = kernel_arguments([rows], False)
    (b,), b_access = kernel_arguments([(weights[0] if problem.grouped else weights).T], not problem.b_transposed)
    a_layout, b_layout = problem.layouts
    return (
        Operand(a, a_access, 0, _scales(a_layout, tensors.scale_a)),
        Operand(b, b_access, weights.stride(0) if problem.grouped else 0, _scales(b_layout, tensors.scale_b)),
    )


def loading_of(problem: Product, tensors: Tensors) -> dict[str, Any]:
    """The fields of `Loading` that no tile changes."""
    return {
        "lanes": routing_of(problem, tensors)[1] or 1,
        "packing": problem.spec.packing,
        "scale_k": problem.spec.block_k,
        "e8m0": problem.spec.scale == torch.float8_e8m0fnu,
        "swizzled": problem.layouts[0].tiled,
        "interpreted": target_of(device_of(tensors.a)).backend == "cpu",
    }


def _scales(layout: Layout, scales: torch.Tensor | None) -> Scales | None:
    if scales is None:
        return None
    expert_stride = scales.stride(0) if layout.stack else 0
    if layout.tiled:
        rows, columns = layout.padded_shape
        return Scales(bits_of(scales), expert_stride, columns, 1, scales.numel() // columns if layout.routed else rows)
    row_stride, column_stride = layout.strided(scales).stride()[-2:]
    return Scales(bits_of(scales), expert_stride, row_stride, column_stride, 0)
