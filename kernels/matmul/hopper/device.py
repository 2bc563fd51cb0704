"""The Hopper matmul, in Gluon: producer warps fill a ring by TMA, and consumer warpgroups multiply."""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from warptune.kernels.common import pipeline, wgmma
from warptune.kernels.common.epilogue import (
    EpiloguePlan,
    gluon_axes,
    load_biases,
    staging_buffers,
    store_by_tma,
    store_tile,
)
from warptune.kernels.common.tile_scheduler import (
    corner_of_work,
    on_tile_edge,
    pinned_index,
    steps_of_work,
    tile_and_split,
    work_count,
)
from warptune.kernels.common.wgmma import PRODUCER_REGISTERS, RingPlan, fill


@dataclass(frozen=True)
class Plan(RingPlan):
    epilogue: EpiloguePlan
    producers: int
    consumers: int
    ping_pong: bool  # one consumer runs its epilogue while another runs `wgmma`
    registers: int
    store_buffers: int


@gluon.jit
def _produce(WHO: gl.constexpr, stages, left, right, sizes, PLAN: gl.constexpr):
    m, n, k, group = sizes
    LEFT: gl.constexpr = WHO == 0
    RIGHT: gl.constexpr = PLAN.producers - 1 == WHO
    LEFT_BYTES: gl.constexpr = len(left.matrices) * PLAN.left.slabs * left.matrices[0].block_type.nbytes
    RIGHT_BYTES: gl.constexpr = len(right.matrices) * right.matrices[0].block_type.nbytes
    position = 0
    for work in range(gl.program_id(0), work_count(m, n, PLAN.tiling), gl.num_programs(0)):
        row, column, depth = corner_of_work(work, m, n, k, group, PLAN.tiling)
        for _ in range(steps_of_work(k, PLAN.tiling)):
            stage, barrier = pipeline.acquire(
                stages, position, PLAN.k_tiles * (LEFT * LEFT_BYTES + RIGHT * RIGHT_BYTES)
            )
            if LEFT:
                fill(left, stage, barrier, column if PLAN.epilogue.swapped else row, depth, PLAN.left, PLAN)
            if RIGHT:
                fill(right, stage, barrier, row if PLAN.epilogue.swapped else column, depth, PLAN.right, PLAN)
            depth += PLAN.tiling.step_k
            position += 1


@gluon.jit
def _coords(work, sizes, SLAB: gl.constexpr, PLAN: gl.constexpr):
    m, n, k, group = sizes
    row, column, _ = corner_of_work(work, m, n, k, group, PLAN.tiling)
    tile, split = tile_and_split(work, m, n, PLAN.tiling)
    if PLAN.epilogue.swapped:
        column += SLAB * PLAN.left.rows
    else:
        row += SLAB * PLAN.left.rows
    return pinned_index(row), on_tile_edge(pinned_index(column)), m, n, tile * PLAN.left.slabs + SLAB, split


@gluon.jit
def _consume(WHO: gl.constexpr, stages, turns, left, right, out, epi_args, buffers, sizes, PLAN: gl.constexpr):
    m, n, k, _ = sizes
    SLAB: gl.constexpr = 0 if PLAN.ping_pong else WHO
    TEAMS: gl.constexpr = PLAN.consumers if PLAN.ping_pong else 1
    # A bias that is not loaded in pairs takes twice the registers, too many to hold through the loop.
    EARLY_BIAS: gl.constexpr = PLAN.epilogue.bias is not None and PLAN.epilogue.bias.vector > 1
    steps = steps_of_work(k, PLAN.tiling)
    own_works = gl.cdiv(work_count(m, n, PLAN.tiling) - gl.program_id(0), gl.num_programs(0))
    for index in range(WHO % TEAMS, own_works, TEAMS):
        if PLAN.ping_pong:
            hopper.mbarrier.wait(turns.index(WHO), (index // TEAMS & 1) ^ (1 if WHO == 0 else 0))
        pending = wgmma.first_step(stages, index * steps, left, right, SLAB, PLAN)
        # Its divisions take hundreds of cycles. Here the first products hide them.
        coords = _coords(gl.program_id(0) + index * gl.num_programs(0), sizes, SLAB, PLAN)
        biases = load_biases(
            wgmma.zero_accumulator(left, PLAN), coords[1], n, epi_args, gluon_axes, PLAN.epilogue
        ) if EARLY_BIAS else None  # fmt: skip
        for position in range(index * steps + 1, (index + 1) * steps):
            pending = wgmma.step(pending, stages, position, left, right, SLAB, False, PLAN)
        if PLAN.ping_pong:
            hopper.mbarrier.arrive(turns.index((WHO + 1) % TEAMS))
        accs = wgmma.drain(pending, stages, (index + 1) * steps - 1, PLAN)
        store_tile(
            accs, coords, out, epi_args, (buffers, WHO, PLAN.store_buffers),
            gluon_axes, store_by_tma, PLAN.epilogue, biases,
        )  # fmt: skip
    if PLAN.store_buffers > 0:
        hopper.tma.store_wait(0)


@gluon.jit
def _run_role(ROLE: gl.constexpr, stages, turns, left, right, out, epi_args, buffers, sizes, PLAN: gl.constexpr):
    if PLAN.consumers > ROLE:
        _consume(ROLE, stages, turns, left, right, out, epi_args, buffers, sizes, PLAN)
    else:
        _produce(ROLE - PLAN.consumers, stages, left, right, sizes, PLAN)


@gluon.jit(do_not_specialize=["m", "n", "k", "group"])
def hopper_matmul(a, b, partner, out, epi_args, m, n, k, group, PLAN: gl.constexpr):
    halves = (b,) if partner is None else (b, partner)
    left = wgmma.allocate(halves if PLAN.epilogue.swapped else (a,), PLAN.left, PLAN)
    right = wgmma.allocate((a,) if PLAN.epilogue.swapped else halves, PLAN.right, PLAN)
    buffers = staging_buffers(out, PLAN.consumers * PLAN.store_buffers)
    stages = pipeline.make_ring(PLAN.stages, PLAN.producers, PLAN.left.slabs)
    turns = pipeline.make_barriers(PLAN.consumers, 1) if PLAN.ping_pong else ()
    hopper.fence_async_shared()  # the copy engine must see the barriers initialised
    sizes = m, n, k, group
    # One expression, as an assignment would turn the constants in the list into run-time values.
    gl.warp_specialize(
        [
            (_run_role, (role, stages, turns, left, right, out, epi_args, buffers, sizes, PLAN))
            for role in (0, 1, 2, 3, 4)[: PLAN.consumers + PLAN.producers]
        ],
        (4,) * (PLAN.consumers - 1) + (1,) * PLAN.producers,
        (PLAN.registers,) * (PLAN.consumers - 1) + (PRODUCER_REGISTERS,) * PLAN.producers,
    )
