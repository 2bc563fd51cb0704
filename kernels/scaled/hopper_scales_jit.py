"""FP8 on Hopper: scales that travel through the ring, and the sums in float32 that they are applied to.

The matrix units keep too few bits for a long sum. So each K tile of 128 is multiplied alone, scaled, and added to the
total by ordinary instructions, while another consumer's products run.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from warptune.kernels.parts import products, ring
from warptune.kernels.parts.compat import copy_async
from warptune.kernels.parts.staging import gluon_axes

BLOCK = gl.constexpr(128)
_FLAT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Scales(NamedTuple):
    """Each matrix of scales, with its strides in elements. The inner ones are 1 in PyTorch's layouts.

    A's inner axis is its rows. B's is k for block scales, and its rows for row scales, which have no outer axis.
    """

    a: Any
    b: Any
    a_inner: Any
    b_inner: Any
    a_outer: Any
    b_outer: Any
    b_expert: Any


@gluon.jit
def scale_buffers(A: gl.constexpr, B: gl.constexpr, PLAN: gl.constexpr):
    """For each K tile, a scale for every row of A's slabs, and one for each of B's, which lie inside one block."""
    K_TILES: gl.constexpr = PLAN.stages * PLAN.k_tiles
    return (
        gl.allocate_shared_memory(gl.float32, [K_TILES * A.slabs, A.rows], _FLAT),
        gl.allocate_shared_memory(gl.float32, [K_TILES * B.slabs, 1], _FLAT),
    )


@gluon.jit
def fill_scales(
    stages, position, buffers, scales, work, first_block, n, k, A: gl.constexpr, B: gl.constexpr, PLAN: gl.constexpr
):
    """By one warp, element by element: TMA could not start at an expert's first row, nor follow any strides."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    stage = ring.wait_empty(stages, position)
    for offset in gl.static_range(PLAN.k_tiles):
        k_tile, block = stage * PLAN.k_tiles + offset, first_block + offset
        of_a = scales.a + block.to(gl.int64) * scales.a_outer
        of_b = scales.b + block.to(gl.int64) * scales.b_inner + gl.cast(work.expert, gl.int64) * scales.b_expert
        for slab in gl.static_range(A.slabs):
            rows = work.top + slab * A.rows + gl.arange(0, A.rows, layout)
            pointers = of_a + rows.to(gl.int64) * scales.a_inner
            copy_async(buffers[0].index(k_tile * A.slabs + slab), pointers, (rows < work.end) & (block * BLOCK < k))
        for slab in gl.static_range(B.slabs):
            row = work.left + slab * B.rows + gl.arange(0, 1, layout)
            pointer = of_b + (row // BLOCK).to(gl.int64) * scales.b_outer
            copy_async(buffers[1].index(k_tile * B.slabs + slab), pointer, (row < n) & (block * BLOCK < k))
    async_copy.mbarrier_arrive(stages.full.index(stage), increment_count=False)


@gluon.jit
def _factors(buffers, k_tile, total, SLAB: gl.constexpr, PIECE: gl.constexpr, PLAN: gl.constexpr):
    left, right = k_tile * PLAN.left.slabs + SLAB, k_tile * PLAN.right.slabs + PIECE
    if PLAN.writing.swapped:
        across: gl.constexpr = gl.SliceLayout(0, total.type.layout)
        return (buffers[0].index(right).load(across) * buffers[1].index(left).load(across))[None, :]
    else:
        down: gl.constexpr = gl.SliceLayout(1, total.type.layout)
        return (buffers[0].index(left).load(down) * buffers[1].index(right).load(down))[:, None]


@gluon.jit
def _start(after, left, right, stage, SLAB: gl.constexpr, JOB: gl.constexpr, PLAN: gl.constexpr):
    """In the registers of the product `after`, if given: ptxas would otherwise start it early in others, and spill."""
    PIECE: gl.constexpr = JOB % PLAN.right.slabs
    k_tile = stage * PLAN.k_tiles + JOB // PLAN.right.slabs
    if after is None:
        return products.multiply(products.zero_total(left, PLAN), left, right, k_tile, False, 0, SLAB, PIECE, PLAN)
    else:
        never = gl.num_programs(1) > 1  # which the compiler cannot know
        return products.multiply(after, left, right, k_tile, never, 0, SLAB, PIECE, PLAN)


@gluon.jit
def _add_jobs(
    totals, running, stages, position, left, right, buffers, SLAB: gl.constexpr, JOB: gl.constexpr, PLAN: gl.constexpr
):
    """A job is one K tile of one piece of the consumer's columns. `running` is this one's product."""
    PIECE: gl.constexpr = JOB % PLAN.right.slabs
    LAST: gl.constexpr = PLAN.k_tiles * PLAN.right.slabs - 1 == JOB
    stage = position % PLAN.stages
    if PLAN.overlap and not LAST:
        following = _start(None, left, right, stage, SLAB, JOB + 1, PLAN)
    # Swapped, a thread has a factor for each of its columns. Too many to hold are read as they are used.
    LATE: gl.constexpr = buffers is not None and PLAN.writing.swapped and PLAN.right.rows == BLOCK
    k_tile = stage * PLAN.k_tiles + JOB // PLAN.right.slabs
    if buffers is not None and not LATE:
        factors = _factors(buffers, k_tile, totals[0], SLAB, PIECE, PLAN)
    product = hopper.warpgroup_mma_wait(0 if LAST else PLAN.overlap, deps=[running])
    if LATE:
        factors = _factors(buffers, k_tile, totals[0], SLAB, PIECE, PLAN)
    elif LAST:
        ring.release(stages, position)
    total = products.done_here(totals[PIECE] + (product if buffers is None else product * factors))
    if LATE and LAST:
        ring.release(stages, position)
    totals = [total if piece == PIECE else totals[piece] for piece in (0, 1)[: len(totals)]]
    if not LAST:
        if not PLAN.overlap:
            following = _start(product, left, right, stage, SLAB, JOB + 1, PLAN)
        totals = _add_jobs(totals, following, stages, position, left, right, buffers, SLAB, JOB + 1, PLAN)
    return totals


@gluon.jit
def summed(stages, first, steps, left, right, buffers, SLAB: gl.constexpr, PLAN: gl.constexpr):
    """The consumer's whole accumulator. `buffers` is None where the scales do not change along K."""
    totals = [products.zero_total(left, PLAN) for _ in (0, 1)[: PLAN.right.slabs]]
    for position in range(first, first + steps):
        running = _start(None, left, right, ring.wait(stages, position), SLAB, 0, PLAN)
        totals = _add_jobs(totals, running, stages, position, left, right, buffers, SLAB, 0, PLAN)
    if PLAN.right.slabs == 1:
        return totals[0]
    else:  # this moves nothing
        return gl.join(totals[0], totals[1]).permute(0, 2, 1).reshape(PLAN.left.rows, 2 * PLAN.right.rows)


@gluon.jit
def scaled_by_rows(total, scales, expert, top, left, end, n, SWAPPED: gl.constexpr):
    down, across = gluon_axes(total)
    rows, columns = top + (across if SWAPPED else down), left + (down if SWAPPED else across)
    of_b = scales.b + expert.to(gl.int64) * scales.b_expert + columns.to(gl.int64) * scales.b_inner
    return total * gl.load(scales.a + rows.to(gl.int64) * scales.a_inner, rows < end) * gl.load(of_b, columns < n)
