"""The scaled and grouped matmul's device code for Hopper.

It is warp-specialised. One producer warp runs the tile scheduler and fills the pipeline by TMA; with block scales a
second one adds those to each stage. Consumer warpgroups run `wgmma` and the epilogue, each on its own rows of the left
operand.

FP8 `wgmma` keeps too few bits for a long sum. So each K tile's partial sum is promoted: scaled and added to the float32
accumulator on the CUDA cores, while another consumer's `wgmma` runs.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from warptune.kernels.common import mainloop, pipeline, tile_scheduler, wgmma
from warptune.kernels.common.compat import copy_async
from warptune.kernels.common.epilogue import gluon_axes, staging_buffers, store_by_tma, store_tile
from warptune.kernels.common.mainloop import MainloopPlan
from warptune.kernels.common.tile_scheduler import Axis, on_tile_edge, steps_of_work
from warptune.kernels.common.tma import jit_with_boxes, prefetch_descriptors
from warptune.kernels.common.wgmma import ATOM_ROWS, PRODUCER_REGISTERS, Mma
from warptune.kernels.scaled.common.upcast import load_tensor_scale

BLOCK = gl.constexpr(128)
_UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@dataclass(frozen=True)
class Plan(MainloopPlan):
    second_mma: Mma  # of the second piece
    scaling: str  # in 16 bits "none" or "tensor", in FP8 "row" or "block"
    lanes: int
    scale_stages: int
    straddles: bool  # a piece's columns may lie in two of B's blocks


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


@gluon.constexpr_function
def _pieces(widest):
    return 2 if widest > 128 else 1


@gluon.jit
def _allocate_scales(PLAN: gl.constexpr):
    """For each K tile, a scale for every row of A's slabs or pieces, and for each block that B's touch."""
    K_TILES: gl.constexpr = PLAN.scale_stages * PLAN.k_tiles
    PIECES: gl.constexpr = _pieces(PLAN.epilogue.widest)
    SWAPPED: gl.constexpr = PLAN.epilogue.swapped
    A_ROWS: gl.constexpr = wgmma.padded(PLAN.mma.widest) if SWAPPED else PLAN.mma.rows
    return (
        gl.allocate_shared_memory(gl.float32, [K_TILES * (PIECES if SWAPPED else PLAN.slabs), A_ROWS], _UNSWIZZLED),
        gl.allocate_shared_memory(
            gl.float32, [K_TILES * (PLAN.slabs if SWAPPED else PIECES + PLAN.straddles), 1], _UNSWIZZLED
        ),
    )


@gluon.jit
def _load_scales(stages, position, buffers, scales, work, first_block, n, k, PLAN: gl.constexpr):
    """By one warp, element by element: TMA could not start at an expert's first row, nor follow any strides."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    A_COUNT: gl.constexpr = buffers[0].shape[0] // (PLAN.scale_stages * PLAN.k_tiles)
    B_COUNT: gl.constexpr = buffers[1].shape[0] // (PLAN.scale_stages * PLAN.k_tiles)
    A_ROWS: gl.constexpr = buffers[0].shape[1]
    B_ROWS: gl.constexpr = PLAN.mma.rows if PLAN.epilogue.swapped else BLOCK
    mainloop.wait_empty(position)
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
def _read_scales(buffers, k_tile, acc, left, SLAB: gl.constexpr, PIECE: gl.constexpr, PLAN: gl.constexpr):
    PIECES: gl.constexpr = _pieces(PLAN.epilogue.widest)
    if PLAN.epilogue.swapped:
        across: gl.constexpr = gl.SliceLayout(0, acc.type.layout)
        of_a, of_b = buffers[0].index(k_tile * PIECES + PIECE), buffers[1].index(k_tile * PLAN.slabs + SLAB)
        return (of_a.load(across) * of_b.load(across))[None, :]
    else:
        down: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
        of_a = buffers[0].index(k_tile * PLAN.slabs + SLAB).load(down)
        first = k_tile * (PIECES + PLAN.straddles) + PIECE
        factors = (of_a * buffers[1].index(first).load(down))[:, None]
        if PLAN.straddles:
            later = (of_a * buffers[1].index(first + 1).load(down))[:, None]
            return gl.where(gluon_axes(acc)[1] // 8 * 8 < BLOCK - left % BLOCK, factors, later)
        else:
            return factors


@gluon.jit
def _issue_mma(partials, stages, position, width, SLAB: gl.constexpr, MMA: gl.constexpr, PLAN: gl.constexpr):
    """The partial sums take turns, so that one is promoted while the next is under way."""
    PIECES: gl.constexpr = _pieces(PLAN.epilogue.widest)
    left, right = mainloop.operands_at(stages, position, PLAN)
    left += MMA // PIECES * PLAN.mma.left_atoms + SLAB * PLAN.mma.rows // ATOM_ROWS
    right += MMA // PIECES * stages.right_atoms + MMA % PIECES * BLOCK // ATOM_ROWS
    OWN: gl.constexpr = PLAN.second_mma if MMA % PIECES else PLAN.mma
    own = gl.minimum(width - MMA % PIECES * BLOCK, OWN.widest)
    started = wgmma.multiply((partials[MMA % len(partials)],), left, right, 0, own, 1, False, OWN)[0]
    return _with(partials, MMA % len(partials), started)


@gluon.jit
def _with(items, INDEX: gl.constexpr, item):
    return [item if index == INDEX else items[index] for index in (0, 1)[: len(items)]]


@gluon.jit
def _promote(
    accs, partials, stages, position, buffers, left, width, SLAB: gl.constexpr, MMA: gl.constexpr, PLAN: gl.constexpr
):
    """Promotes a stage's partial sums from `MMA` on: one for each K tile and piece of the consumer's columns."""
    PIECE: gl.constexpr = MMA % len(accs)
    LAST: gl.constexpr = PLAN.k_tiles * len(accs) - 1 == MMA
    if PLAN.overlap and not LAST:
        partials = _issue_mma(partials, stages, position, width, SLAB, MMA + 1, PLAN)
    # Swapped, a thread has a scale for each of its columns. Too many to hold are read as they are used.
    LATE: gl.constexpr = buffers is not None and PLAN.epilogue.swapped and PLAN.mma.widest > 64
    k_tile = mainloop.slot(position) * PLAN.k_tiles + MMA // len(accs)
    if buffers is not None and not LATE:
        factors = _read_scales(buffers, k_tile, accs[0], left, SLAB, PIECE, PLAN)
    partial = wgmma.wait((partials[MMA % len(partials)],), 0 if LAST else PLAN.overlap)[0]
    if LATE:
        factors = _read_scales(buffers, k_tile, accs[0], left, SLAB, PIECE, PLAN)
    elif LAST:
        mainloop.release(position, True)
    accs = _with(accs, PIECE, wgmma.pinned(accs[PIECE] + (partial if buffers is None else partial * factors)))
    partials = _with(partials, MMA % len(partials), partial)
    if LATE and LAST:
        mainloop.release(position, True)
    if not LAST:
        if not PLAN.overlap:
            partials = _issue_mma(partials, stages, position, width, SLAB, MMA + 1, PLAN)
        accs, partials = _promote(accs, partials, stages, position, buffers, left, width, SLAB, MMA + 1, PLAN)
    return accs, partials


@gluon.jit
def _promoting_mainloop(stages, position, steps, buffers, left, width, SLAB: gl.constexpr, PLAN: gl.constexpr):
    """The consumer's whole accumulator, and the next position. `buffers` is None where scales do not change along K."""
    PIECES: gl.constexpr = _pieces(PLAN.epilogue.widest)
    PARTIALS: gl.constexpr = 2 if PLAN.overlap and PIECES * PLAN.k_tiles > 1 else 1
    accs = [wgmma.zero_accumulator(PLAN.mma) for _ in (0, 1)[:PIECES]]
    partials = [wgmma.zero_accumulator(PLAN.mma) for _ in (0, 1)[:PARTIALS]]
    for _ in range(steps):
        mainloop.wait_full(position)
        partials = _issue_mma(partials, stages, position, width, SLAB, 0, PLAN)
        accs, partials = _promote(accs, partials, stages, position, buffers, left, width, SLAB, 0, PLAN)
        position = mainloop.advanced(stages, position)
    if PIECES == 1:
        return accs[0], position
    else:  # this moves nothing
        return gl.join(accs[0], accs[1]).permute(0, 2, 1).reshape(PLAN.mma.rows, 2 * BLOCK), position


@gluon.jit
def _apply_row_scales(acc, scales, expert, top, left, end, n, SWAPPED: gl.constexpr):
    down, across = gluon_axes(acc)
    rows, columns = top + (across if SWAPPED else down), left + (down if SWAPPED else across)
    of_b = scales.b + expert.to(gl.int64) * scales.b_expert + columns.to(gl.int64) * scales.b_inner
    return acc * gl.load(scales.a + rows.to(gl.int64) * scales.a_inner, rows < end) * gl.load(of_b, columns < n)


@gluon.jit
def _lanes(PLAN: gl.constexpr):
    """Each warp holds all of them, so that no sum over the experts crosses warps."""
    COUNT: gl.constexpr = max(32, PLAN.lanes)
    return gl.arange(0, COUNT, gl.BlockedLayout([COUNT // 32], [32], [gl.num_warps()], [0]))


@gluon.jit
def _produce(stages, a, b, routing, sizes, PLAN: gl.constexpr):
    m, n, k, group, axes = sizes
    SWAPPED: gl.constexpr = PLAN.epilogue.swapped
    B_TRANSPOSED: gl.constexpr = PLAN.mma.left_transposed or PLAN.mma.right_transposed
    tiles, position = tile_scheduler.tile_count(routing, _lanes(PLAN), m, n, PLAN.tiling, axes), 0
    for index in range(gl.program_id(0), tiles * PLAN.tiling.splits, gl.num_programs(0)):
        work = tile_scheduler.work_at(index, tiles, routing, _lanes(PLAN), m, n, k, group, PLAN.tiling, axes)
        mainloop.wait_empty(position)
        info = work.top, work.left, work.bottom, work.right, work.tile, work.split, work.expert
        pipeline.write_tile_info(stages.info, mainloop.slot(position), info)
        b_top, b_depth = (work.left, work.expert * k) if B_TRANSPOSED else (work.expert * n + work.left, 0)
        loaded = mainloop.loaded_rows(stages, work.bottom - work.top if SWAPPED else work.right - work.left, PLAN)
        depth = work.depth
        for _ in range(steps_of_work(k, PLAN.tiling)):
            mainloop.wait_empty(position)
            a_at, b_at = (work.top, depth), (b_top, b_depth + depth)
            if SWAPPED:
                mainloop.fill(stages, position, (b,), (a,), b_at, a_at, loaded, True, True, PLAN)
            else:
                mainloop.fill(stages, position, (a,), (b,), a_at, b_at, loaded, True, True, PLAN)
            depth += PLAN.tiling.step_k
            position = mainloop.advanced(stages, position)


@gluon.jit
def _produce_scales(stages, buffers, scales, routing, sizes, PLAN: gl.constexpr):
    m, n, k, group, axes = sizes
    tiles, position = tile_scheduler.tile_count(routing, _lanes(PLAN), m, n, PLAN.tiling, axes), 0
    for index in range(gl.program_id(0), tiles * PLAN.tiling.splits, gl.num_programs(0)):
        work = tile_scheduler.work_at(index, tiles, routing, _lanes(PLAN), m, n, k, group, PLAN.tiling, axes)
        for step in range(steps_of_work(k, PLAN.tiling)):
            block = work.depth // BLOCK + step * PLAN.k_tiles
            _load_scales(stages, position, buffers, scales, work, block, n, k, PLAN)
            position = mainloop.advanced(stages, position)


@gluon.jit
def _consume(SLAB: gl.constexpr, shared, scales, routing, out, epi_args, sizes, PLAN: gl.constexpr):
    stages, buffers, staging = shared
    m, n, k, _, axes = sizes
    SWAPPED: gl.constexpr = PLAN.epilogue.swapped
    steps, position = steps_of_work(k, PLAN.tiling), 0
    gl.assume(steps > 0)
    works = tile_scheduler.tile_count(routing, _lanes(PLAN), m, n, PLAN.tiling, axes) * PLAN.tiling.splits
    for _index in range(gl.cdiv(works - gl.program_id(0), gl.num_programs(0))):
        mainloop.wait_full(position)
        top, left, bottom, right, tile, split, expert = pipeline.read_tile_info(stages.info, mainloop.slot(position), 7)
        width = bottom - top if SWAPPED else right - left
        top, left = top + SLAB * PLAN.mma.rows * (1 - SWAPPED), left + SLAB * PLAN.mma.rows * SWAPPED
        if PLAN.scaling == "none" or PLAN.scaling == "tensor":
            accs, last = mainloop.accumulate(stages, position, steps, width, SLAB, PLAN)
            position = mainloop.advanced(stages, last)
            acc = mainloop.drain(accs, last, PLAN)[0]
        else:
            acc, position = _promoting_mainloop(
                stages, position, steps, buffers if PLAN.scaling == "block" else None, left, width, SLAB, PLAN
            )
        if PLAN.scaling == "row":
            acc = _apply_row_scales(acc, scales, expert, top, left, bottom, right, SWAPPED)
        elif PLAN.scaling == "tensor":
            acc *= load_tensor_scale(scales, expert)
        coords = top, on_tile_edge(left), bottom, right, tile * PLAN.slabs + SLAB, split
        store_tile(
            (acc,), coords, out, epi_args, (staging, SLAB, PLAN.store_buffers), gluon_axes, store_by_tma, PLAN.epilogue
        )
    if PLAN.store_buffers > 0:
        hopper.tma.store_wait(0)


@gluon.jit
def _run_role(ROLE: gl.constexpr, shared, a, b, scales, routing, out, epi_args, sizes, PLAN: gl.constexpr):
    if ROLE < PLAN.slabs:
        _consume(ROLE, shared, scales, routing, out, epi_args, sizes, PLAN)
    elif ROLE == PLAN.slabs:
        _produce(shared[0], a, b, routing, sizes, PLAN)
    else:
        _produce_scales(shared[0], shared[1], scales, routing, sizes, PLAN)


@jit_with_boxes
def hopper_scaled_matmul(
    a, b, out, scales, routing, epi_args, m, n, k, group, a_outer, b_outer, b_expert,
    rows, row_step, larger_rows, row_grain, columns, column_step, larger_columns, column_grain,
    stage_count, left_box, right_box, right_atoms, PLAN: gl.constexpr, BOXES: gl.constexpr,
):  # fmt: skip
    prefetch_descriptors("hopper_scaled_matmul", 2 + (PLAN.store_buffers > 0))
    BLOCKS: gl.constexpr = 1 if PLAN.scaling == "block" else 0
    # Each lane of the scales' warp arrives once its own copies have landed.
    stages = mainloop.make_stages(a, stage_count, left_box, right_box, right_atoms, 1 + 32 * BLOCKS, PLAN)
    shared = stages, _allocate_scales(PLAN) if BLOCKS else (), staging_buffers(out, PLAN.slabs * PLAN.store_buffers)
    hopper.fence_async_shared()  # TMA must see the barriers initialised
    axes = Axis(rows, row_step, larger_rows, row_grain), Axis(columns, column_step, larger_columns, column_grain)
    sizes = m, n, k, group, axes
    factors = () if scales is None else scales
    if PLAN.scaling == "row" or PLAN.scaling == "block":
        factors = Scales(scales[0], scales[1], scales[2], scales[3], a_outer, b_outer, b_expert)
    # One expression, as an assignment would turn the constants in the list into run-time values.
    gl.warp_specialize(
        [
            (_run_role, (role, shared, a, b, factors, routing, out, epi_args, sizes, PLAN))
            for role in (0, 1, 2, 3, 4)[: PLAN.slabs + 1 + BLOCKS]
        ],
        (4,) * (PLAN.slabs - 1) + (1,) * (1 + BLOCKS),
        (PLAN.registers,) * (PLAN.slabs - 1) + (PRODUCER_REGISTERS,) * (1 + BLOCKS),
    )
