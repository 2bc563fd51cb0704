"""Loads and decodes a K tile of packed 4-bit weights, in plain Triton."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from warptune.kernels.common.constants import Constants
from warptune.kernels.scaled.common.loads import Operand
from warptune.kernels.scaled.common.upcast import apply_scales, e2m1, e8m0
from warptune.kernels.scaled.formats import packed
from warptune.kernels.scaled.formats.elements import bits_of
from warptune.kernels.scaled.tensors import Tensors, packed_weights

_K_TILE, _ROW_GRAIN, _MIDDLE = tl.constexpr(packed.K_TILE), tl.constexpr(packed.ROW_GRAIN), tl.constexpr(packed.MIDDLE)
_HALF_WORDS = tl.constexpr(packed.ROW_BYTES // 2)


@dataclass(frozen=True)
class PackedPlan(Constants):
    groups: int  # in a K tile
    zero_points: bool
    interpreted: bool


class PackedTile(NamedTuple):
    """The weights' rows of an output tile. `first` is their expert's first K tile, among those of all."""

    parts: Any
    n: Any
    rows: Any
    first: Any


def packed_operand(tensors: Tensors, interpreted: bool) -> Operand:
    data, scale, zero_points = packed_weights(tensors)
    parts = data.view(torch.int16), bits_of(scale), *([] if zero_points is None else [zero_points])
    return Operand(parts, 0, None, PackedPlan(scale.shape[-1], zero_points is not None, interpreted))


@triton.jit
def make_packed_tile(parts, n, k, rows, expert):
    return PackedTile(parts, n, rows, tl.cast(expert, tl.int64) * tl.cdiv(k, _K_TILE))


@triton.jit
def _rounded(values, TYPE: tl.constexpr, LOAD: tl.constexpr):
    """To `TYPE`. The interpreter has no bfloat16 arithmetic, and goes on in float32."""
    if not LOAD.interpreted:
        return values.to(TYPE) if values.dtype == TYPE else values.to(tl.float32).to(TYPE)
    elif TYPE == tl.float16:
        return values.to(tl.float16).to(tl.float32)
    else:
        bits = values.to(tl.uint32, bitcast=True)
        nearest = ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16 << 16).to(tl.float32, bitcast=True)
        return tl.where(values == values, nearest, values)


@triton.jit
def _small_integers(codes, REAL: tl.constexpr):
    """Plus a power of two whose mantissa they fit in, which is quicker than a conversion."""
    if REAL == tl.float32:
        return codes.to(tl.float32)
    else:
        return (codes.to(tl.int16) | (0x6400 if REAL == tl.float16 else 0x4300)).to(REAL, bitcast=True)


@triton.jit
def load_packed(tile, depth, k, TYPE: tl.constexpr, LOAD: tl.constexpr):
    """As [rows, 128], in the activations' `TYPE`."""
    ROWS: tl.constexpr = tile.rows.shape[0]
    WIDE: tl.constexpr = tl.float32 if LOAD.interpreted else tl.bfloat16
    REAL: tl.constexpr = tl.float32 if LOAD.interpreted else TYPE
    k_tile, mask = tile.first + depth // _K_TILE, tl.where(depth < k, tile.rows < tile.n, False)
    halves = tl.load(
        tile.parts[0] + (k_tile * tile.n + tile.rows) * _HALF_WORDS + tl.arange(0, _HALF_WORDS)[None, :], mask, 0
    )
    # From (row, thread, word, half, pair).
    nibbles = tl.join(tl.join(halves, halves >> 8), tl.join(halves >> 4, halves >> 12)) & 15
    codes = nibbles.reshape(ROWS, 4, 4, 2, 4).permute(0, 2, 4, 1, 3).reshape(ROWS, _K_TILE)
    groups = (k_tile * (tl.cdiv(tile.n, _ROW_GRAIN) * _ROW_GRAIN) + tile.rows) * LOAD.groups
    groups += tl.arange(0, LOAD.groups)[None, :]
    scales = tl.load(tile.parts[1] + groups, mask, 0)
    if scales.dtype == tl.uint8:
        values, scales = _rounded(e2m1(codes, False, WIDE), TYPE, LOAD), e8m0(scales, WIDE)
    else:
        if LOAD.zero_points:
            zero_points = tl.load(tile.parts[2] + groups, mask, 0)
        else:
            zero_points = tl.full((ROWS, LOAD.groups), _MIDDLE, tl.int16)
        by_group = _small_integers(codes, REAL).reshape(ROWS, LOAD.groups, _K_TILE // LOAD.groups)
        values = (by_group - _small_integers(zero_points, REAL)[:, :, None]).reshape(ROWS, _K_TILE)
        if LOAD.interpreted:
            scales = widened(scales)
    return _rounded(apply_scales(values, _rounded(scales, TYPE, LOAD)), TYPE, LOAD)


@triton.jit
def widened(values):
    """To float32 by the bits, as the interpreter's own conversion gets bfloat16's subnormals wrong."""
    if values.dtype == tl.bfloat16:
        return (values.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return values.to(tl.float32)
