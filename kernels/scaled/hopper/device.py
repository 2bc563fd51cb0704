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

from warptune.kernels.common import pipeline, tile_scheduler, wgmma
from warptune.kernels.common.compat import copy_async
from warptune.kernels.common.epilogue import EpiloguePlan, gluon_axes, staging_buffers, store_rows
from warptune.kernels.common.tile_scheduler import on_tile_edge, steps_of_work
from warptune.kernels.common.wgmma import PRODUCER_REGISTERS, RingPlan
from warptune.kernels.scaled.common.upcast import load_tensor_scale

BLOCK = gl.constexpr(128)
_UNSWIZZLED = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@dataclass(frozen=True)
class Plan(RingPlan):
    epilogue: EpiloguePlan
    edge_epilogue: EpiloguePlan | None  # for a tile that overhangs its expert's rows, if TMA stores the others
    scaling: str  # in 16 bits "none" or "tensor", in FP8 "row" or "block"
    lanes: int
    registers: int
    store_buffers: int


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
def _allocate_scales(A: gl.constexpr, B: gl.constexpr, PLAN: gl.constexpr):
    """For each K tile, a scale for every row of A's slabs, and one for each of B's, which lie inside one block."""
    K_TILES: gl.constexpr = PLAN.stages * PLAN.k_tiles
    return (
        gl.allocate_shared_memory(gl.float32, [K_TILES * A.slabs, A.rows], _UNSWIZZLED),
        gl.allocate_shared_memory(gl.float32, [K_TILES * B.slabs, 1], _UNSWIZZLED),
    )


@gluon.jit
def _load_scales(
    stages, position, buffers, scales, work, first_block, n, k, A: gl.constexpr, B: gl.constexpr, PLAN: gl.constexpr
):
    """By one warp, element by element: TMA could not start at an expert's first row, nor follow any strides."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    stage = pipeline.wait_empty(stages, position)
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
def _read_scales(buffers, k_tile, acc, SLAB: gl.constexpr, PIECE: gl.constexpr, PLAN: gl.constexpr):
    left, right = k_tile * PLAN.left.slabs + SLAB, k_tile * PLAN.right.slabs + PIECE
    if PLAN.epilogue.swapped:
        across: gl.constexpr = gl.SliceLayout(0, acc.type.layout)
        return (buffers[0].index(right).load(across) * buffers[1].index(left).load(across))[None, :]
    else:
        down: gl.constexpr = gl.SliceLayout(1, acc.type.layout)
        return (buffers[0].index(left).load(down) * buffers[1].index(right).load(down))[:, None]


@gluon.jit
def _issue_mma(after, left, right, stage, SLAB: gl.constexpr, MMA: gl.constexpr, PLAN: gl.constexpr):
    """In the registers of `after`, if given: ptxas would otherwise issue it early into others, and spill."""
    PIECE: gl.constexpr = MMA % PLAN.right.slabs
    k_tile = stage * PLAN.k_tiles + MMA // PLAN.right.slabs
    if after is None:
        return wgmma.multiply(wgmma.zero_accumulator(left, PLAN), left, right, k_tile, False, 0, SLAB, PIECE, PLAN)
    else:
        never = gl.num_programs(1) > 1  # which the compiler cannot know
        return wgmma.multiply(after, left, right, k_tile, never, 0, SLAB, PIECE, PLAN)


@gluon.jit
def _promote(
    accs, in_flight, stages, position, left, right, buffers, SLAB: gl.constexpr, MMA: gl.constexpr, PLAN: gl.constexpr
):
    """Promotes a stage's partial sums from `MMA` on: one for each K tile and piece of the consumer's columns."""
    PIECE: gl.constexpr = MMA % PLAN.right.slabs
    LAST: gl.constexpr = PLAN.k_tiles * PLAN.right.slabs - 1 == MMA
    stage = position % PLAN.stages
    if PLAN.overlap and not LAST:
        following = _issue_mma(None, left, right, stage, SLAB, MMA + 1, PLAN)
    # Swapped, a thread has a scale for each of its columns. Too many to hold are read as they are used.
    LATE: gl.constexpr = buffers is not None and PLAN.epilogue.swapped and PLAN.right.rows == BLOCK
    k_tile = stage * PLAN.k_tiles + MMA // PLAN.right.slabs
    if buffers is not None and not LATE:
        factors = _read_scales(buffers, k_tile, accs[0], SLAB, PIECE, PLAN)
    partial = hopper.warpgroup_mma_wait(0 if LAST else PLAN.overlap, deps=[in_flight])
    if LATE:
        factors = _read_scales(buffers, k_tile, accs[0], SLAB, PIECE, PLAN)
    elif LAST:
        pipeline.release(stages, position)
    acc = wgmma.pinned(accs[PIECE] + (partial if buffers is None else partial * factors))
    if LATE and LAST:
        pipeline.release(stages, position)
    accs = [acc if piece == PIECE else accs[piece] for piece in (0, 1)[: len(accs)]]
    if not LAST:
        if not PLAN.overlap:
            following = _issue_mma(partial, left, right, stage, SLAB, MMA + 1, PLAN)
        accs = _promote(accs, following, stages, position, left, right, buffers, SLAB, MMA + 1, PLAN)
    return accs


@gluon.jit
def _promoting_mainloop(stages, first, steps, left, right, buffers, SLAB: gl.constexpr, PLAN: gl.constexpr):
    """The consumer's whole accumulator. `buffers` is None where the scales do not change along K."""
    accs = [wgmma.zero_accumulator(left, PLAN) for _ in (0, 1)[: PLAN.right.slabs]]
    for position in range(first, first + steps):
        in_flight = _issue_mma(None, left, right, pipeline.wait(stages, position), SLAB, 0, PLAN)
        accs = _promote(accs, in_flight, stages, position, left, right, buffers, SLAB, 0, PLAN)
    if PLAN.right.slabs == 1:
        return accs[0]
    else:  # this moves nothing
        return gl.join(accs[0], accs[1]).permute(0, 2, 1).reshape(PLAN.left.rows, 2 * PLAN.right.rows)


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
def _produce(stages, tile_info, left, right, routing, sizes, PLAN: gl.constexpr):
    m, n, k, group = sizes
    BYTES: gl.constexpr = PLAN.k_tiles * (
        PLAN.left.slabs * left.matrices[0].block_type.nbytes + PLAN.right.slabs * right.matrices[0].block_type.nbytes
    )
    B: gl.constexpr = PLAN.left if PLAN.epilogue.swapped else PLAN.right
    A: gl.constexpr = PLAN.right if PLAN.epilogue.swapped else PLAN.left
    a, b = (right, left) if PLAN.epilogue.swapped else (left, right)
    tiles, position = tile_scheduler.tile_count(routing, _lanes(PLAN), m, n, PLAN.tiling), 0
    for index in range(gl.program_id(0), tiles * PLAN.tiling.splits, gl.num_programs(0)):
        work = tile_scheduler.work_at(index, tiles, routing, _lanes(PLAN), m, n, k, group, PLAN.tiling)
        place = work.top, work.left, work.end, work.tile, work.split, work.expert
        pipeline.write_tile_info(tile_info, pipeline.wait_empty(stages, position), place)
        b_top, b_depth = (work.left, work.expert * k) if B.transposed else (work.expert * n + work.left, 0)
        for step in range(steps_of_work(k, PLAN.tiling)):
            stage, barrier = pipeline.acquire(stages, position, BYTES)
            depth = work.depth + step * PLAN.tiling.step_k
            wgmma.fill(b, stage, barrier, b_top, b_depth + depth, B, PLAN)
            wgmma.fill(a, stage, barrier, work.top, depth, A, PLAN)
            position += 1


@gluon.jit
def _produce_scales(stages, buffers, scales, routing, sizes, PLAN: gl.constexpr):
    m, n, k, group = sizes
    B: gl.constexpr = PLAN.left if PLAN.epilogue.swapped else PLAN.right
    A: gl.constexpr = PLAN.right if PLAN.epilogue.swapped else PLAN.left
    tiles, position = tile_scheduler.tile_count(routing, _lanes(PLAN), m, n, PLAN.tiling), 0
    for index in range(gl.program_id(0), tiles * PLAN.tiling.splits, gl.num_programs(0)):
        work = tile_scheduler.work_at(index, tiles, routing, _lanes(PLAN), m, n, k, group, PLAN.tiling)
        for step in range(steps_of_work(k, PLAN.tiling)):
            block = work.depth // BLOCK + step * PLAN.k_tiles
            _load_scales(stages, position, buffers, scales, work, block, n, k, A, B, PLAN)
            position += 1


@gluon.jit
def _mainloop(stages, first, steps, left, right, buffers, SLAB: gl.constexpr, PLAN: gl.constexpr):
    if PLAN.scaling == "none" or PLAN.scaling == "tensor":
        pending = wgmma.first_step(stages, first, left, right, SLAB, PLAN)
        for position in range(first + 1, first + steps):
            pending = wgmma.step(pending, stages, position, left, right, SLAB, False, PLAN)
        return wgmma.drain(pending, stages, first + steps - 1, PLAN)[0]
    else:
        return _promoting_mainloop(
            stages, first, steps, left, right, buffers if PLAN.scaling == "block" else None, SLAB, PLAN
        )


@gluon.jit
def _consume(SLAB: gl.constexpr, shared, left, right, scales, routing, out, edge, epi_args, sizes, PLAN: gl.constexpr):
    stages, tile_info, buffers, staging = shared
    m, n, k, _ = sizes
    SWAPPED: gl.constexpr = PLAN.epilogue.swapped
    steps = steps_of_work(k, PLAN.tiling)
    gl.assume(steps > 0)
    works = tile_scheduler.tile_count(routing, _lanes(PLAN), m, n, PLAN.tiling) * PLAN.tiling.splits
    for index in range(gl.cdiv(works - gl.program_id(0), gl.num_programs(0))):
        stage = pipeline.wait(stages, index * steps)
        top, column, end, tile, split, expert = pipeline.read_tile_info(tile_info, stage, 6)
        top, column = top + SLAB * PLAN.left.rows * (1 - SWAPPED), column + SLAB * PLAN.left.rows * SWAPPED
        # Also where none of these rows is the expert's: skipping those gained nothing clear on an H100.
        acc = _mainloop(stages, index * steps, steps, left, right, buffers, SLAB, PLAN)
        if PLAN.scaling == "row":
            acc = _apply_row_scales(acc, scales, expert, top, column, end, n, SWAPPED)
        elif PLAN.scaling == "tensor":
            acc *= load_tensor_scale(scales, expert)
        place = top, on_tile_edge(column), end, n, tile * PLAN.left.slabs + SLAB, split
        store_rows(
            (acc,), place, out, edge, epi_args, (staging, SLAB, PLAN.store_buffers), PLAN.epilogue, PLAN.edge_epilogue
        )
    if PLAN.store_buffers > 0:
        hopper.tma.store_wait(0)


@gluon.jit
def _run_role(ROLE: gl.constexpr, shared, left, right, scales, routing, out, edge, epi_args, sizes, PLAN: gl.constexpr):
    if ROLE < PLAN.left.slabs:
        _consume(ROLE, shared, left, right, scales, routing, out, edge, epi_args, sizes, PLAN)
    elif ROLE == PLAN.left.slabs:
        _produce(shared[0], shared[1], left, right, routing, sizes, PLAN)
    else:
        _produce_scales(shared[0], shared[2], scales, routing, sizes, PLAN)


@gluon.jit(do_not_specialize=["m", "n", "k", "group", "a_outer", "b_outer", "b_expert"])
def hopper_scaled_matmul(
    a, b, out, edge, scales, a_outer, b_outer, b_expert, routing, epi_args, m, n, k, group, PLAN: gl.constexpr
):
    SWAPPED: gl.constexpr = PLAN.epilogue.swapped
    CONSUMERS: gl.constexpr = PLAN.left.slabs
    BLOCKS: gl.constexpr = 1 if PLAN.scaling == "block" else 0
    left = wgmma.allocate((b,) if SWAPPED else (a,), PLAN.left, PLAN)
    right = wgmma.allocate((a,) if SWAPPED else (b,), PLAN.right, PLAN)
    staging = staging_buffers(out, CONSUMERS * PLAN.store_buffers)
    buffers = ()
    if BLOCKS:
        buffers = _allocate_scales(PLAN.right if SWAPPED else PLAN.left, PLAN.left if SWAPPED else PLAN.right, PLAN)
    # Each lane of the scales' warp arrives once its own copies have landed.
    shared = (
        pipeline.make_ring(PLAN.stages, 1 + 32 * BLOCKS, CONSUMERS),
        pipeline.make_tile_info(PLAN.stages),
        buffers,
        staging,
    )
    hopper.fence_async_shared()  # TMA must see the barriers initialised
    sizes = m, n, k, group
    factors = () if scales is None else scales
    if PLAN.scaling == "row" or PLAN.scaling == "block":
        factors = Scales(scales[0], scales[1], scales[2], scales[3], a_outer, b_outer, b_expert)
    # One expression, as an assignment would turn the constants in the list into run-time values.
    gl.warp_specialize(
        [
            (_run_role, (role, shared, left, right, factors, routing, out, edge, epi_args, sizes, PLAN))
            for role in (0, 1, 2, 3, 4)[: CONSUMERS + 1 + BLOCKS]
        ],
        (4,) * (CONSUMERS - 1) + (1,) * (1 + BLOCKS),
        (PLAN.registers,) * (CONSUMERS - 1) + (PRODUCER_REGISTERS,) * (1 + BLOCKS),
    )
