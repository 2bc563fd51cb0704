"""The scaled and grouped matmul's device code for Hopper.

It is warp-specialised. One producer warp runs the tile scheduler and fills the pipeline by TMA; with block scales a
second one adds those to each stage. Consumer warpgroups run `wgmma` and the epilogue, each on its own rows of the left
operand.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from warptune.kernels.common import mainloop, pipeline, tile_scheduler
from warptune.kernels.common.boxes import jit_with_boxes
from warptune.kernels.common.dependent_launch import let_later_start, wait_for_earlier
from warptune.kernels.common.epilogue import gluon_axes, staging_buffers, store_by_tma, store_tile
from warptune.kernels.common.mainloop import MainloopPlan
from warptune.kernels.common.tile_scheduler import Axis, on_tile_edge, steps_of_work
from warptune.kernels.common.tma import prefetch_descriptors
from warptune.kernels.common.wgmma import PRODUCER_REGISTERS, Mma
from warptune.kernels.scaled.common.upcast import load_tensor_scale
from warptune.kernels.scaled.hopper import promotion
from warptune.kernels.scaled.hopper.promotion import BLOCK, Scales


@dataclass(frozen=True)
class Plan(MainloopPlan):
    second_mma: Mma  # of the second piece
    scaling: str  # in 16 bits "none" or "tensor", in FP8 "row" or "block"
    reassembled: bool
    lanes: int
    scale_stages: int
    pieces: int  # of the tile's columns, each with a partial sum of its own
    straddle: int  # if a tile may start inside a block, what divides its first column; else 0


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
        b_top, b_depth = (work.left, work.expert * k) if B_TRANSPOSED else (work.expert * n + work.left, 0)
        loaded = mainloop.loaded_rows(stages, work.bottom - work.top if SWAPPED else work.right - work.left, PLAN)
        depth, steps = work.depth, steps_of_work(k, PLAN.tiling)
        mainloop.wait_empty(position, PLAN)
        info = work.top, work.left, work.bottom, work.right, work.tile, work.split, work.expert
        pipeline.write_tile_info(stages.info, mainloop.slot(position), info)
        for _ in range(steps):
            mainloop.wait_empty(position, PLAN)
            a_at, b_at = (work.top, depth), (b_top, b_depth + depth)
            if SWAPPED:
                mainloop.fill(stages, position, (b,), (a,), b_at, a_at, loaded, True, True, PLAN)
            else:
                mainloop.fill(stages, position, (a,), (b,), a_at, b_at, loaded, True, True, PLAN)
            depth += PLAN.tiling.step_k
            position = mainloop.advanced(stages, position)
    mainloop.leave_cluster(stages, position, PLAN)


@gluon.jit
def _produce_scales(stages, buffers, scales, routing, sizes, PLAN: gl.constexpr):
    m, n, k, group, axes = sizes
    tiles, position = tile_scheduler.tile_count(routing, _lanes(PLAN), m, n, PLAN.tiling, axes), 0
    for index in range(gl.program_id(0), tiles * PLAN.tiling.splits, gl.num_programs(0)):
        work = tile_scheduler.work_at(index, tiles, routing, _lanes(PLAN), m, n, k, group, PLAN.tiling, axes)
        for step in range(steps_of_work(k, PLAN.tiling)):
            block = work.depth // BLOCK + step * PLAN.k_tiles
            promotion.load_scales(stages, position, buffers, scales, work, block, n, k, PLAN)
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
        mainloop.wait_full(position, PLAN)
        top, left, bottom, right, tile, split, expert = pipeline.read_tile_info(stages.info, mainloop.slot(position), 7)
        width = bottom - top if SWAPPED else right - left
        top, left = top + SLAB * PLAN.mma.rows * (1 - SWAPPED), left + SLAB * PLAN.mma.rows * SWAPPED
        if PLAN.scaling == "none" or PLAN.scaling == "tensor":
            accs, last = mainloop.accumulate(stages, position, steps, width, SLAB, PLAN)
            position = mainloop.advanced(stages, last)
            accs = mainloop.drain(accs, last, PLAN)
        else:
            accs, position = promotion.accumulate(
                stages, position, steps, buffers if PLAN.scaling == "block" else None, left, width, SLAB, PLAN
            )
        if PLAN.scaling == "row":
            accs = promotion.by_row_scales(accs, scales, expert, top, left, bottom, right, PLAN)
        acc = promotion.joined(accs)
        if PLAN.scaling == "tensor":
            acc *= load_tensor_scale(scales, expert)
        coords = top, on_tile_edge(left), bottom, right, tile * PLAN.slabs + SLAB, split
        store_tile(
            (acc,), coords, out, epi_args, (staging, SLAB, PLAN.store_buffers), gluon_axes, store_by_tma, PLAN.epilogue
        )
    if PLAN.store_buffers > 0:
        hopper.tma.store_wait(0)


@gluon.jit
def _run_role(ROLE: gl.constexpr, shared, a, b, scales, routing, out, epi_args, sizes, PLAN: gl.constexpr):
    mainloop.join_cluster(PLAN)
    wait_for_earlier()
    if ROLE < PLAN.slabs:
        _consume(ROLE, shared, scales, routing, out, epi_args, sizes, PLAN)
    elif ROLE == PLAN.slabs:
        _produce(shared[0], a, b, routing, sizes, PLAN)
    elif ROLE == PLAN.slabs + 1 and PLAN.scaling == "block":
        _produce_scales(shared[0], shared[1], scales, routing, sizes, PLAN)


@jit_with_boxes
def hopper_scaled_matmul(
    a, b, out, scales, routing, epi_args, m, n, k, group, a_outer, b_outer, b_expert,
    rows, row_step, larger_rows, row_grain, columns, column_step, larger_columns, column_grain,
    stage_count, left_box, right_box, right_atoms, PLAN: gl.constexpr, BOXES: gl.constexpr,
):  # fmt: skip
    let_later_start()
    prefetch_descriptors(PLAN.kernel, 2 + (PLAN.store_buffers > 0))
    BLOCKS: gl.constexpr = 1 if PLAN.scaling == "block" else 0
    # Each lane of the scales' warp arrives once its own copies have landed.
    stages = mainloop.make_stages(a, stage_count, left_box, right_box, right_atoms, 1 + 32 * BLOCKS, PLAN)
    shared = (
        stages,
        promotion.allocate_scales(PLAN) if BLOCKS else (),
        staging_buffers(out, PLAN.slabs * PLAN.store_buffers),
    )
    if PLAN.scaling == "row" or PLAN.scaling == "block":
        mainloop.make_idle_barrier(stages)
    hopper.fence_async_shared()  # TMA must see the barriers initialised
    axes = Axis(rows, row_step, larger_rows, row_grain), Axis(columns, column_step, larger_columns, column_grain)
    sizes = m, n, k, group, axes
    factors = () if scales is None else scales
    if PLAN.scaling == "row" or PLAN.scaling == "block":
        factors = Scales(scales[0], scales[1], scales[2], scales[3], a_outer, b_outer, b_expert)
    SINGLES: gl.constexpr = mainloop.single_warps(1 + BLOCKS, PLAN.tiling.multicast)
    # One expression, as an assignment would turn the constants in the list into run-time values.
    gl.warp_specialize(
        [
            (_run_role, (role, shared, a, b, factors, routing, out, epi_args, sizes, PLAN))
            for role in (0, 1, 2, 3, 4, 5, 6)[: PLAN.slabs + SINGLES]
        ],
        (4,) * (PLAN.slabs - 1) + (1,) * SINGLES,
        (PLAN.registers,) * (PLAN.slabs - 1) + (PRODUCER_REGISTERS,) * SINGLES,
    )
