"""FP8 on Hopper: scales that travel through the pipeline, and the promotion of partial sums.

FP8 `wgmma` keeps too few bits for a long sum. So each K tile's partial sum is promoted: scaled and added to the float32
accumulator on the CUDA cores, while another `wgmma` runs. A wide tile has no registers for a second copy of itself, so
its columns are multiplied in pieces.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from warptune.kernels.common import mainloop, wgmma
from warptune.kernels.common.compat import copy_async
from warptune.kernels.common.epilogue import gluon_axes
from warptune.kernels.common.wgmma import ATOM_ROWS

BLOCK = gl.constexpr(128)
_UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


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
def allocate_scales(PLAN: gl.constexpr):
    """For each K tile, a scale for every row of A's slabs or pieces, and for each block that B's touch."""
    K_TILES: gl.constexpr = PLAN.scale_stages * PLAN.k_tiles
    SWAPPED: gl.constexpr = PLAN.epilogue.swapped
    A_ROWS: gl.constexpr = wgmma.padded(PLAN.mma.widest) if SWAPPED else PLAN.mma.rows
    B_COUNT: gl.constexpr = PLAN.slabs if SWAPPED else PLAN.pieces + (PLAN.straddle > 0)
    return (
        gl.allocate_shared_memory(
            gl.float32, [K_TILES * (PLAN.pieces if SWAPPED else PLAN.slabs), A_ROWS], _UNSWIZZLED
        ),
        gl.allocate_shared_memory(gl.float32, [K_TILES * B_COUNT, 1], _UNSWIZZLED),
    )


@gluon.jit
def load_scales(stages, position, buffers, scales, work, first_block, n, k, PLAN: gl.constexpr):
    """By one warp, element by element: TMA could not start at an expert's first row, nor follow any strides."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    A_COUNT: gl.constexpr = buffers[0].shape[0] // (PLAN.scale_stages * PLAN.k_tiles)
    B_COUNT: gl.constexpr = buffers[1].shape[0] // (PLAN.scale_stages * PLAN.k_tiles)
    A_ROWS: gl.constexpr = buffers[0].shape[1]
    B_ROWS: gl.constexpr = PLAN.mma.rows if PLAN.epilogue.swapped else BLOCK
    mainloop.wait_empty(position, PLAN)
    for offset in gl.static_range(PLAN.k_tiles):
        k_tile, block = mainloop.slot(position) * PLAN.k_tiles + offset, first_block + offset
        of_a = scales.a + block.to(gl.int64) * scales.a_outer
        of_b = scales.b + block.to(gl.int64) * scales.b_inner + gl.cast(work.expert, gl.int64) * scales.b_expert
        for index in gl.static_range(A_COUNT):
            rows = work.top + index * A_ROWS + gl.arange(0, A_ROWS, layout)
            pointers = of_a + rows.to(gl.int64) * scales.a_inner
            copy_async(buffers[0].index(k_tile * A_COUNT + index), pointers, (rows < work.bottom) & (block * BLOCK < k))
        for index in gl.static_range(B_COUNT):
            row = (work.left + index * B_ROWS) // BLOCK + gl.arange(0, 1, layout)
            pointer = of_b + row.to(gl.int64) * scales.b_outer
            copy_async(buffers[1].index(k_tile * B_COUNT + index), pointer, (row * BLOCK < n) & (block * BLOCK < k))
    async_copy.mbarrier_arrive(mainloop.full_barrier(stages, position), increment_count=False)


@gluon.jit
def _swapped_factors(buffers, k_tile, acc, SLAB: gl.constexpr, PIECE: gl.constexpr, PLAN: gl.constexpr):
    across: gl.constexpr = gl.SliceLayout(0, acc.type.layout)
    of_a, of_b = buffers[0].index(k_tile * PLAN.pieces + PIECE), buffers[1].index(k_tile * PLAN.slabs + SLAB)
    return (of_a.load(across) * of_b.load(across))[None, :]


@gluon.jit
def _upright_factors(buffers, k_tile, acc, left, SLAB: gl.constexpr, PIECE: gl.constexpr, PLAN: gl.constexpr):
    down: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
    of_a = buffers[0].index(k_tile * PLAN.slabs + SLAB).load(down)
    first = k_tile * (PLAN.pieces + (PLAN.straddle > 0)) + PIECE
    factors = (of_a * buffers[1].index(first).load(down))[:, None]
    if PLAN.straddle > 0:
        later = (of_a * buffers[1].index(first + 1).load(down))[:, None]
        earlier = gluon_axes(acc)[1] // PLAN.straddle * PLAN.straddle <= BLOCK - 1 - (left & (BLOCK - 1))
        return gl.where(earlier, factors, later)
    else:
        return factors


@gluon.jit
def _with(items, INDEX: gl.constexpr, item):
    return [item if index == INDEX else items[index] for index in (0, 1)[: len(items)]]


@gluon.jit
def _issue(partials, stages, operands, width, SLAB: gl.constexpr, GROUP: gl.constexpr, PLAN: gl.constexpr):
    """A stage has a group of `wgmma`s for each K tile and piece. The partial sums take turns in them."""
    K_TILE: gl.constexpr = GROUP // PLAN.pieces
    PIECE: gl.constexpr = GROUP % PLAN.pieces
    OWN: gl.constexpr = PLAN.second_mma if PIECE else PLAN.mma
    left = operands[0] + K_TILE * PLAN.mma.left_atoms + SLAB * PLAN.mma.rows // ATOM_ROWS
    right = operands[1] + K_TILE * stages.right_atoms + PIECE * BLOCK // ATOM_ROWS
    own = gl.minimum(width - PIECE * BLOCK, OWN.widest)
    started = wgmma.multiply((partials[GROUP % len(partials)],), left, right, 0, own, 1, False, OWN)[0]
    return _with(partials, GROUP % len(partials), started)


@gluon.jit
def _promote_stage(
    accs, partials, stages, position, operands, buffers, left, width, SLAB: gl.constexpr, PLAN: gl.constexpr
):
    GROUPS: gl.constexpr = PLAN.k_tiles * PLAN.pieces
    SWAPPED: gl.constexpr = PLAN.epilogue.swapped
    # Swapped, a thread has a scale for each of its columns. Too many to hold are read as they are used.
    LATE: gl.constexpr = buffers is not None and SWAPPED and PLAN.mma.widest > 64
    for group in gl.static_range(GROUPS):
        k_tile = operands[2] + group // PLAN.pieces
        # The scales are asked for first, as ptxas waits for them between two `wgmma`s.
        if buffers is not None and not SWAPPED and group % PLAN.pieces == 0:
            factors = [_upright_factors(buffers, k_tile, accs[0], left, SLAB, i, PLAN) for i in (0, 1)[: PLAN.pieces]]
        if group == 0 or not PLAN.overlap:
            partials = _issue(partials, stages, operands, width, SLAB, group, PLAN)
        if PLAN.overlap and group + 1 < GROUPS:
            partials = _issue(partials, stages, operands, width, SLAB, group + 1, PLAN)
        if buffers is not None and SWAPPED and not LATE:
            factors = (_swapped_factors(buffers, k_tile, accs[0], SLAB, 0, PLAN),)
        partial = wgmma.wait((partials[group % len(partials)],), PLAN.overlap if group + 1 < GROUPS else 0)[0]
        partials = _with(partials, group % len(partials), partial)
        if LATE:
            partial *= _swapped_factors(buffers, k_tile, accs[0], SLAB, group % PLAN.pieces, PLAN)
        else:
            if group + 1 == GROUPS:
                mainloop.release(position, True, PLAN)
            if buffers is not None:
                partial *= factors[group % PLAN.pieces]
        accs = _with(accs, group % PLAN.pieces, wgmma.pinned(accs[group % PLAN.pieces] + partial))
    if LATE:
        mainloop.release(position, True, PLAN)
    return accs, partials


@gluon.jit
def _places(stages, position, PLAN: gl.constexpr):
    """Of a stage's operands and its first K tile's scales. Unpinned, LLVM works them out just before the `wgmma`s."""
    left, right = mainloop.operands_at(stages, position, PLAN)
    places = left, right, mainloop.slot(position) * PLAN.k_tiles
    return [gl.inline_asm_elementwise("", "=r,0", [each], gl.int32, is_pure=False, pack=1) for each in places]


@gluon.jit
def _unpadded(acc, MMA: gl.constexpr):
    """With zeros past the widest `wgmma`, so that the loop need not promote what a store chunk has of those columns."""
    return gl.where(gluon_axes(acc)[1] // 8 * 8 < MMA.widest, acc, 0.0)


@gluon.jit
def accumulate(stages, position, steps, buffers, left, width, SLAB: gl.constexpr, PLAN: gl.constexpr):
    """Each piece's accumulator, and the next position. The first stage is full already.

    `buffers` is None where the scales do not change along K.
    """
    PARTIALS: gl.constexpr = 2 if PLAN.overlap and PLAN.pieces * PLAN.k_tiles > 1 else 1
    accs = [wgmma.zero_accumulator(PLAN.mma) for _ in (0, 1)[: PLAN.pieces]]
    partials = [wgmma.zero_accumulator(PLAN.mma) for _ in (0, 1)[:PARTIALS]]
    operands = _places(stages, position, PLAN)
    for step in range(steps):
        accs, partials = _promote_stage(accs, partials, stages, position, operands, buffers, left, width, SLAB, PLAN)
        # The matrix units wait for whatever comes between a promotion and the next `wgmma`. Here ptxas can move the
        # next stage's addresses and barrier in among the promotion's instructions.
        position = mainloop.advanced(stages, position)
        operands = _places(stages, position, PLAN)
        mainloop.wait_full_if(step + 1 < steps, position, PLAN)
    return [_unpadded(accs[i], PLAN.second_mma if i else PLAN.mma) for i in (0, 1)[: PLAN.pieces]], position


@gluon.jit
def joined(accs):
    """The pieces side by side. This moves nothing."""
    if len(accs) == 1:
        return accs[0]
    else:
        whole = gl.join(accs[0], accs[1]).permute(0, 2, 1).reshape(accs[0].shape[0], 2 * BLOCK)
        return gl.convert_layout(whole, wgmma.accumulator_layout(2 * BLOCK))


@gluon.jit
def _by_row_scales(acc, scales, expert, top, left, end, n, SWAPPED: gl.constexpr):
    down, across = gluon_axes(acc)
    rows, columns = (across, down) if SWAPPED else (down, across)
    # From the tile's corner, so that the addresses differ by constants and need no registers.
    of_a = scales.a + top.to(gl.int64) * scales.a_inner + rows.to(gl.int64) * scales.a_inner
    of_b = scales.b + expert.to(gl.int64) * scales.b_expert + left.to(gl.int64) * scales.b_inner
    factors = gl.load(of_b + columns.to(gl.int64) * scales.b_inner, columns < n - left)
    return wgmma.pinned(acc * gl.load(of_a, rows < end - top) * factors)


@gluon.jit
def by_row_scales(accs, scales, expert, top, left, end, n, PLAN: gl.constexpr):
    SWAPPED: gl.constexpr = PLAN.epilogue.swapped
    for piece in gl.static_range(PLAN.pieces):
        down, across = top + piece * BLOCK * SWAPPED, left + piece * BLOCK * (1 - SWAPPED)
        # Under a branch, or ptxas would load all pieces' scales at once, and spill.
        if piece == 0 or (down < end if SWAPPED else across < n):
            accs = _with(accs, piece, _by_row_scales(accs[piece], scales, expert, down, across, end, n, SWAPPED))
    return accs
