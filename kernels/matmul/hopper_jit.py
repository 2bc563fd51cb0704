"""The Hopper matmul, in Gluon: producer warps fill a ring by TMA, and consumer warpgroups multiply.

`wgmma` takes 64 rows of its left operand at a time, and any multiple of 8 of its right. A is on the left unless the
operands are swapped, which suits a small m. Each operand is a tuple of matrices: two for B under a gated epilogue.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from warptune.kernels.parts import ring
from warptune.kernels.parts.compat import tma_load
from warptune.kernels.parts.constants import Constants
from warptune.kernels.parts.staging import gluon_axes, put_staged, staging_buffers
from warptune.kernels.parts.tiles import (
    Tiling,
    computed_here,
    corner_of_work,
    steps_of_work,
    tile_and_split,
    work_count,
)
from warptune.kernels.parts.writer import Writing, write_tile

PRODUCER_REGISTERS = gl.constexpr(32)


@dataclass(frozen=True)
class Side(Constants):
    """One operand's share of a stage: for each K tile and matrix, `slabs` buffers of `rows` rows."""

    rows: int
    slabs: int
    transposed: bool


@dataclass(frozen=True)
class Plan(Constants):
    tiling: Tiling
    writing: Writing
    left: Side
    right: Side
    stages: int
    k_tiles: int
    producers: int
    consumers: int
    take_turns: bool  # each consumer has tiles of its own, and writes one while another consumer multiplies
    overlap: int  # 1 if a stage is handed back only once the next one's products have started, else 0
    registers: int
    store_buffers: int


class Operand(NamedTuple):
    matrices: Any
    buffers: Any


@gluon.jit
def _allocated(matrices, SIDE: gl.constexpr, PLAN: gl.constexpr):
    COUNT: gl.constexpr = PLAN.stages * PLAN.k_tiles * len(matrices) * SIDE.slabs
    first = matrices[0]
    shape: gl.constexpr = [COUNT, first.block_type.shape[0], first.block_type.shape[1]]
    return Operand(matrices, gl.allocate_shared_memory(first.dtype, shape, first.layout))


@gluon.jit
def _buffer(operand, k_tile, part, slab, SIDE: gl.constexpr):
    """`k_tile` counts through the whole ring."""
    return operand.buffers.index((k_tile * len(operand.matrices) + part) * SIDE.slabs + slab)


@gluon.jit
def _fill(operand, stage, barrier, top, depth, SIDE: gl.constexpr, PLAN: gl.constexpr):
    for k_tile in gl.static_range(PLAN.k_tiles):
        for part in gl.static_range(len(operand.matrices)):
            for slab in gl.static_range(SIDE.slabs):
                row, column = top + slab * SIDE.rows, depth + k_tile * (PLAN.tiling.step_k // PLAN.k_tiles)
                buffer = _buffer(operand, stage * PLAN.k_tiles + k_tile, part, slab, SIDE)
                tma_load(operand.matrices[part], [column, row] if SIDE.transposed else [row, column], barrier, buffer)


@gluon.jit
def _produce(WHO: gl.constexpr, stages, left, right, sizes, PLAN: gl.constexpr):
    m, n, k, group = sizes
    LEFT: gl.constexpr = WHO == 0
    RIGHT: gl.constexpr = WHO == PLAN.producers - 1
    LEFT_BYTES: gl.constexpr = len(left.matrices) * PLAN.left.slabs * left.matrices[0].block_type.nbytes
    RIGHT_BYTES: gl.constexpr = len(right.matrices) * right.matrices[0].block_type.nbytes
    position = 0
    for work in range(gl.program_id(0), work_count(m, n, PLAN.tiling), gl.num_programs(0)):
        row, column, depth = corner_of_work(work, m, n, k, group, PLAN.tiling)
        for _ in range(steps_of_work(k, PLAN.tiling)):
            stage, barrier = ring.acquire(stages, position, PLAN.k_tiles * (LEFT * LEFT_BYTES + RIGHT * RIGHT_BYTES))
            if LEFT:
                _fill(left, stage, barrier, column if PLAN.writing.swapped else row, depth, PLAN.left, PLAN)
            if RIGHT:
                _fill(right, stage, barrier, row if PLAN.writing.swapped else column, depth, PLAN.right, PLAN)
            depth += PLAN.tiling.step_k
            position += 1


@gluon.jit
def _multiply(
    total, left, right, k_tile, PART: gl.constexpr, SLAB: gl.constexpr, FRESH: gl.constexpr, PLAN: gl.constexpr
):
    x = _buffer(left, k_tile, PART % len(left.matrices), SLAB, PLAN.left)
    y = _buffer(right, k_tile, PART % len(right.matrices), 0, PLAN.right)
    rows_by_k = x.permute((1, 0)) if PLAN.left.transposed else x
    k_by_columns = y if PLAN.right.transposed else y.permute((1, 0))
    return hopper.warpgroup_mma(rows_by_k, k_by_columns, total, use_acc=not FRESH, is_async=True)


@gluon.jit
def _settled(totals, PENDING: gl.constexpr):
    """The accumulators, once no more than `PENDING` products are under way."""
    if len(totals) == 1:
        return (hopper.warpgroup_mma_wait(PENDING, deps=[totals[0]]),)
    else:
        return hopper.warpgroup_mma_wait(PENDING, deps=[totals[0], totals[1]])


@gluon.jit
def _step(totals, stages, position, left, right, SLAB: gl.constexpr, FIRST: gl.constexpr, PLAN: gl.constexpr):
    """Starts one stage's products. With `overlap` they stay under way, and the stage before is released."""
    stage = ring.wait(stages, position)
    for offset in gl.static_range(PLAN.k_tiles):
        totals = [
            _multiply(totals[part], left, right, stage * PLAN.k_tiles + offset, part, SLAB, FIRST and offset == 0, PLAN)
            for part in (0, 1)[: len(totals)]
        ]
    if not (FIRST and PLAN.overlap):
        totals = [hopper.warpgroup_mma_init(t) for t in _settled(totals, len(totals) * PLAN.k_tiles * PLAN.overlap)]
        ring.release(stages, position - PLAN.overlap)
    return totals


@gluon.jit
def _place(work, sizes, SLAB: gl.constexpr, PLAN: gl.constexpr):
    m, n, k, group = sizes
    row, column, _ = corner_of_work(work, m, n, k, group, PLAN.tiling)
    tile, split = tile_and_split(work, m, n, PLAN.tiling)
    if PLAN.writing.swapped:
        column += SLAB * PLAN.left.rows
    else:
        row += SLAB * PLAN.left.rows
    return computed_here(row), computed_here(column), m, n, tile * PLAN.left.slabs + SLAB, split


@gluon.jit
def _consume(WHO: gl.constexpr, stages, turns, left, right, out, finishing, buffers, sizes, PLAN: gl.constexpr):
    m, n, k, _ = sizes
    SLAB: gl.constexpr = 0 if PLAN.take_turns else WHO
    TEAMS: gl.constexpr = PLAN.consumers if PLAN.take_turns else 1
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PLAN.right.rows, 16])
    unread = hopper.warpgroup_mma_init(gl.zeros([PLAN.left.rows, PLAN.right.rows], gl.float32, layout))
    steps = steps_of_work(k, PLAN.tiling)
    own_works = gl.cdiv(work_count(m, n, PLAN.tiling) - gl.program_id(0), gl.num_programs(0))
    for index in range(WHO % TEAMS, own_works, TEAMS):
        if PLAN.take_turns:
            hopper.mbarrier.wait(turns.index(WHO), (index // TEAMS & 1) ^ (1 if WHO == 0 else 0))
        pending = (unread, unread) if len(left.matrices) * len(right.matrices) == 2 else (unread,)
        pending = _step(pending, stages, index * steps, left, right, SLAB, True, PLAN)
        # Its divisions take hundreds of cycles. Here the first products hide them.
        place = _place(gl.program_id(0) + index * gl.num_programs(0), sizes, SLAB, PLAN)
        for position in range(index * steps + 1, (index + 1) * steps):
            pending = _step(pending, stages, position, left, right, SLAB, False, PLAN)
        if PLAN.take_turns:
            hopper.mbarrier.arrive(turns.index((WHO + 1) % TEAMS))
        totals = _settled(pending, 0)
        if PLAN.overlap:
            ring.release(stages, (index + 1) * steps - 1)
        write_tile(
            totals, place, out, finishing, (buffers, WHO, PLAN.store_buffers), gluon_axes, put_staged, PLAN.writing
        )
    if PLAN.store_buffers > 0:
        hopper.tma.store_wait(0)


@gluon.jit
def _play(ROLE: gl.constexpr, stages, turns, left, right, out, finishing, buffers, sizes, PLAN: gl.constexpr):
    if ROLE < PLAN.consumers:
        _consume(ROLE, stages, turns, left, right, out, finishing, buffers, sizes, PLAN)
    else:
        _produce(ROLE - PLAN.consumers, stages, left, right, sizes, PLAN)


@gluon.jit(do_not_specialize=["m", "n", "k", "group"])
def hopper_matmul(a, b, partner, out, finishing, m, n, k, group, PLAN: gl.constexpr):
    halves = (b,) if partner is None else (b, partner)
    left = _allocated(halves if PLAN.writing.swapped else (a,), PLAN.left, PLAN)
    right = _allocated((a,) if PLAN.writing.swapped else halves, PLAN.right, PLAN)
    buffers = staging_buffers(out, PLAN.consumers * PLAN.store_buffers)
    stages = ring.make_ring(PLAN.stages, PLAN.producers, PLAN.left.slabs)
    turns = ring.make_barriers(PLAN.consumers, 1) if PLAN.take_turns else ()
    hopper.fence_async_shared()  # the copy engine must see the barriers initialised
    sizes = m, n, k, group
    # One expression, as an assignment would turn the constants in the list into run-time values.
    gl.warp_specialize(
        [
            (_play, (role, stages, turns, left, right, out, finishing, buffers, sizes, PLAN))
            for role in (0, 1, 2, 3, 4)[: PLAN.consumers + PLAN.producers]
        ],
        (4,) * (PLAN.consumers - 1) + (1,) * PLAN.producers,
        (PLAN.registers,) * (PLAN.consumers - 1) + (PRODUCER_REGISTERS,) * PLAN.producers,
    )
