"""The Blackwell kernel's epilogue: from tensor memory to the output, with the scales that the matrix unit cannot take.

A tile is held as strips of columns. All are read before any is written, so that the next tile's products can start.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warptune.kernels.parts import ring
from warptune.kernels.parts.staging import gluon_axes, write_rows
from warptune.kernels.parts.tensor_memory import read_columns, zeros_like_columns
from warptune.kernels.parts.tiles import steps_of_work

PROMOTED_BLOCK = gl.constexpr(128)


class Factors(NamedTuple):
    """One operand's float32 scales, and their strides: by expert, by row of A or column of B, and along K."""

    base: Any
    by_expert: Any
    by_place: Any
    by_depth: Any


@gluon.jit
def _factor(factors, expert, place, depth, inside):
    first = factors.base + gl.cast(expert, gl.int64) * factors.by_expert + gl.cast(depth, gl.int64) * factors.by_depth
    return gl.load(first + gl.cast(place, gl.int64) * factors.by_place, inside, 0.0)


@gluon.jit
def _block_factors(factors, work, rows, block, n, k, PLAN: gl.constexpr):
    """A's for each row, and B's for each 128 columns. Past the end of either they are zero, and nothing is read."""
    BLOCKS: gl.constexpr = (PLAN.tiling.block_n + PROMOTED_BLOCK - 1) // PROMOTED_BLOCK
    in_k, first = block < gl.cdiv(k, PROMOTED_BLOCK), work.left // PROMOTED_BLOCK
    return _factor(factors[0], work.expert, rows, block, (rows < work.end) & in_k), [
        _factor(factors[1], work.expert, first + each, block, ((first + each) * PROMOTED_BLOCK < n) & in_k)
        for each in (0, 1)[:BLOCKS]
    ]


@gluon.jit
def _promoted(index, work, accumulators, sums, factors, n, k, PLAN: gl.constexpr):
    WIDTH: gl.constexpr = PLAN.tiling.block_n // PLAN.strips
    zeros = zeros_like_columns(sums.index(0), WIDTH)
    rows, blocks = work.top + gluon_axes(zeros)[0], steps_of_work(k, PLAN.tiling) * PLAN.k_tiles
    strips = [zeros for _ in (0, 1, 2, 3, 4, 5, 6, 7)[: PLAN.strips]]
    of_rows, of_columns = _block_factors(factors, work, rows, 0, n, k, PLAN)
    for block in range(blocks):
        # A block ahead, as a load takes longer than a block's products.
        coming = _block_factors(factors, work, rows, block + 1, n, k, PLAN)
        part = sums.index(ring.wait(accumulators, index * blocks + block))
        strips = [
            strips[each]
            + read_columns(part, each * WIDTH, WIDTH) * (of_rows * of_columns[each * WIDTH // PROMOTED_BLOCK])
            for each in (0, 1, 2, 3, 4, 5, 6, 7)[: PLAN.strips]
        ]
        ring.release(accumulators, index * blocks + block)
        of_rows, of_columns = coming
    return strips


@gluon.jit
def _scaled(strip, left, work, factors, n, PLAN: gl.constexpr):
    rows, columns = gluon_axes(strip)
    of_rows = _factor(factors[0], work.expert, work.top + rows, 0, work.top + rows < work.end)
    if PLAN.by_channel:
        scaled = strip * of_rows * _factor(factors[1], work.expert, left + columns, 0, left + columns < n)
    else:
        scaled = strip * (of_rows * _factor(factors[1], work.expert, 0, 0, True))
    return scaled


@gluon.jit
def finish_tile(index, work, accumulators, sums, factors, output, n, k, PLAN: gl.constexpr):
    """`index` counts this program's tiles."""
    out, edge, finishing, staging = output
    WIDTH: gl.constexpr = PLAN.tiling.block_n // PLAN.strips
    if PLAN.promotes:
        strips = _promoted(index, work, accumulators, sums, factors, n, k, PLAN)
    else:
        whole = sums.index(ring.wait(accumulators, index))
        strips = [read_columns(whole, each * WIDTH, WIDTH) for each in (0, 1, 2, 3, 4, 5, 6, 7)[: PLAN.strips]]
        ring.release(accumulators, index)
    for each in gl.static_range(len(strips)):
        strip, left = strips[each], work.left + each * WIDTH
        if factors is not None and not PLAN.promotes:
            strip = _scaled(strip, left, work, factors, n, PLAN)
        place = work.top, left, work.end, n, 0, 0
        write_rows((strip,), place, out, edge, finishing, (staging, 0, 1), PLAN.writing, PLAN.edge_writing)
