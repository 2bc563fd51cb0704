"""The tile scheduler: which output tile, and which share of K, a piece of work is."""

from dataclasses import dataclass

import triton
import triton.language as tl

from warptune.kernels.parts.constants import Constants


@dataclass(frozen=True)
class Tiling(Constants):
    block_m: int
    block_n: int
    step_k: int
    splits: int


@triton.jit
def grouped_tile(tile, tile_rows, tile_columns, group):
    """Walks down bands of `group` tile rows, so that the tiles in flight share operands in L2."""
    band_tiles = group * tile_columns
    top = tile // band_tiles * group
    height = tl.minimum(tile_rows - top, group)
    inside = tile % band_tiles
    return top + inside % height, inside // height


@triton.jit
def work_count(m, n, TILING: tl.constexpr):
    return tl.cdiv(m, TILING.block_m) * tl.cdiv(n, TILING.block_n) * TILING.splits


@triton.jit
def steps_of_work(k, TILING: tl.constexpr):
    """The same for every split. Steps past the end of K read zeros."""
    return tl.cdiv(k, TILING.step_k * TILING.splits)


@triton.jit
def tile_and_split(work, m, n, TILING: tl.constexpr):
    """Neighbouring programs get the same split: SMs side by side that ask for the same lines load them faster."""
    if TILING.splits == 1:
        return work, 0
    else:
        tiles = tl.cdiv(m, TILING.block_m) * tl.cdiv(n, TILING.block_n)
        return work % tiles, work // tiles


@triton.jit
def corner_of_work(work, m, n, k, group, TILING: tl.constexpr):
    """Its first row, column and depth."""
    tile, split = tile_and_split(work, m, n, TILING)
    row, column = grouped_tile(tile, tl.cdiv(m, TILING.block_m), tl.cdiv(n, TILING.block_n), group)
    return row * TILING.block_m, column * TILING.block_n, split * steps_of_work(k, TILING) * TILING.step_k


@triton.jit
def computed_here(value):
    """The same 32-bit integer. The compiler would otherwise put its arithmetic off until it is used. NVIDIA only."""
    return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value], tl.int32, is_pure=False, pack=1)


@triton.jit
def on_tile_edge(column):
    """The same column. Where the compiler has lost sight of what divides it, it would access one element at a time."""
    return column // 16 * 16
