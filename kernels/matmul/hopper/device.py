"""The Hopper matmul, in Gluon: producer warps fill the pipeline by TMA, and consumer warpgroups multiply."""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from warptune.kernels.common import mainloop, pipeline, wgmma
from warptune.kernels.common.boxes import jit_with_boxes
from warptune.kernels.common.dependent_launch import let_later_start, wait_for_earlier
from warptune.kernels.common.epilogue import gluon_axes, load_biases, staging_buffers, store_by_tma, store_tile
from warptune.kernels.common.mainloop import MainloopPlan
from warptune.kernels.common.tile_scheduler import Axis, on_tile_edge, steps_of_work, tile_count, work_at
from warptune.kernels.common.tma import prefetch_descriptors
from warptune.kernels.common.wgmma import PRODUCER_REGISTERS


@dataclass(frozen=True)
class Plan(MainloopPlan):
    producers: int
    consumers: int
    ping_pong: bool  # one consumer runs its epilogue while another runs `wgmma`


@gluon.jit
def _produce(WHO: gl.constexpr, stages, left, right, sizes, PLAN: gl.constexpr):
    m, n, k, group, axes = sizes
    tiles, steps, position = tile_count(None, None, m, n, PLAN.tiling, axes), steps_of_work(k, PLAN.tiling), 0
    for index in range(gl.program_id(0), tiles * PLAN.tiling.splits, gl.num_programs(0)):
        work = work_at(index, tiles, None, None, m, n, k, group, PLAN.tiling, axes)
        left_top, right_top = (work.left, work.top) if PLAN.epilogue.swapped else (work.top, work.left)
        rows = mainloop.loaded_rows(stages, (work.bottom if PLAN.epilogue.swapped else work.right) - right_top, PLAN)
        if WHO == 0:
            mainloop.wait_empty(position, PLAN)
            info = work.top, work.left, work.bottom, work.right, work.tile, work.split
            pipeline.write_tile_info(stages.info, mainloop.slot(position), info)
        depth = work.depth
        for _ in range(steps):
            mainloop.wait_empty(position, PLAN)
            mainloop.fill(
                stages, position, left, right, (left_top, depth), (right_top, depth),
                rows, WHO == 0, WHO == PLAN.producers - 1, PLAN,
            )  # fmt: skip
            depth += PLAN.tiling.step_k
            position = mainloop.advanced(stages, position)
    mainloop.leave_cluster(stages, position, PLAN)


@gluon.jit
def _consume(WHO: gl.constexpr, stages, turns, out, epi_args, buffers, sizes, PLAN: gl.constexpr):
    m, n, k, _, axes = sizes
    tiles = tile_count(None, None, m, n, PLAN.tiling, axes)
    SLAB: gl.constexpr = 0 if PLAN.ping_pong else WHO
    TEAMS: gl.constexpr = PLAN.consumers if PLAN.ping_pong else 1
    SWAPPED: gl.constexpr = PLAN.epilogue.swapped
    # A bias that is not loaded in pairs takes twice the registers, too many to hold through the loop.
    EARLY_BIAS: gl.constexpr = PLAN.epilogue.bias is not None and PLAN.epilogue.bias.vector > 1
    steps, position = steps_of_work(k, PLAN.tiling), 0
    for index in range(WHO % TEAMS, gl.cdiv(tiles * PLAN.tiling.splits - gl.program_id(0), gl.num_programs(0)), TEAMS):
        if PLAN.ping_pong:
            position = mainloop.position_after(stages, index * steps)
            hopper.mbarrier.wait(turns.index(WHO), (index // TEAMS & 1) ^ (1 if WHO == 0 else 0))
        mainloop.wait_full(position, PLAN)
        top, left, bottom, right, tile, split = pipeline.read_tile_info(stages.info, mainloop.slot(position), 6)
        width = bottom - top if SWAPPED else right - left
        top, left = top + SLAB * PLAN.mma.rows * (1 - SWAPPED), on_tile_edge(left + SLAB * PLAN.mma.rows * SWAPPED)
        biases = load_biases(
            wgmma.zero_accumulator(PLAN.mma), left, right, epi_args, gluon_axes, PLAN.epilogue
        ) if EARLY_BIAS else None  # fmt: skip
        accs, last = mainloop.accumulate(stages, position, steps, width, SLAB, PLAN)
        if PLAN.ping_pong:
            hopper.mbarrier.arrive(turns.index((WHO + 1) % TEAMS))
        position = mainloop.advanced(stages, last)
        store_tile(
            mainloop.drain(accs, last, PLAN), (top, left, bottom, right, tile * PLAN.slabs + SLAB, split),
            out, epi_args, (buffers, WHO, PLAN.store_buffers), gluon_axes, store_by_tma, PLAN.epilogue, biases,
        )  # fmt: skip
    if PLAN.store_buffers > 0:
        hopper.tma.store_wait(0)


@gluon.jit
def _run_role(ROLE: gl.constexpr, stages, turns, left, right, out, epi_args, buffers, sizes, PLAN: gl.constexpr):
    mainloop.join_cluster(PLAN)
    wait_for_earlier()
    if ROLE < PLAN.consumers:
        _consume(ROLE, stages, turns, out, epi_args, buffers, sizes, PLAN)
    elif ROLE < PLAN.consumers + PLAN.producers:
        _produce(ROLE - PLAN.consumers, stages, left, right, sizes, PLAN)


@jit_with_boxes
def hopper_matmul(
    a, b, partner, out, epi_args, m, n, k, group,
    rows, row_step, larger_rows, row_grain, columns, column_step, larger_columns, column_grain,
    stage_count, left_box, right_box, right_atoms, PLAN: gl.constexpr, BOXES: gl.constexpr,
):  # fmt: skip
    let_later_start()
    prefetch_descriptors(PLAN.kernel, 2 + (partner is not None) + (PLAN.store_buffers > 0))
    halves = (b,) if partner is None else (b, partner)
    left, right = (halves, (a,)) if PLAN.epilogue.swapped else ((a,), halves)
    stages = mainloop.make_stages(a, stage_count, left_box, right_box, right_atoms, PLAN.producers, PLAN)
    buffers = staging_buffers(out, PLAN.consumers * PLAN.store_buffers)
    turns = pipeline.make_barriers(PLAN.consumers, 1) if PLAN.ping_pong else ()
    hopper.fence_async_shared()  # TMA must see the barriers initialised
    axes = Axis(rows, row_step, larger_rows, row_grain), Axis(columns, column_step, larger_columns, column_grain)
    sizes = m, n, k, group, axes
    SINGLES: gl.constexpr = mainloop.single_warps(PLAN.producers, PLAN.tiling.multicast)
    # One expression, as an assignment would turn the constants in the list into run-time values.
    gl.warp_specialize(
        [
            (_run_role, (role, stages, turns, left, right, out, epi_args, buffers, sizes, PLAN))
            for role in (0, 1, 2, 3, 4, 5, 6)[: PLAN.consumers + SINGLES]
        ],
        (4,) * (PLAN.consumers - 1) + (1,) * SINGLES,
        (PLAN.registers,) * (PLAN.consumers - 1) + (PRODUCER_REGISTERS,) * SINGLES,
    )
