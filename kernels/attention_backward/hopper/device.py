"""Attention's backward pass for Hopper. A program holds a tile of K and V, and a producer streams Q and dO past it.

Each of two consumers has 64 of the keys, and keeps their dK and dV in registers for all heads of the group. For
dQ = dS K they pool their dS in shared memory, and each computes a piece of 64 by 64. A warp of its own adds the pieces
to float32 sums by TMA, in whatever order they come.

Or dQ has a pass of its own, which adds nothing in memory. That is the same kernel on the transposed problem: it holds Q
and dO, and streams K and V.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from warptune.kernels.attention_backward.common.sequences import Sizes, Span, first_query, workspace_row
from warptune.kernels.attention_backward.common.splits import store_rows
from warptune.kernels.attention_backward.hopper import steps
from warptune.kernels.attention_backward.hopper import tile_scheduler as schedule
from warptune.kernels.attention_backward.hopper.loads import buffers_for, load_rows
from warptune.kernels.attention_backward.hopper.steps import ROWS, Handover, Pooled, Softmax
from warptune.kernels.common import pipeline
from warptune.kernels.common.compat import tma_add, tma_load
from warptune.kernels.common.constants import Constants
from warptune.kernels.common.dependent_launch import let_later_start, wait_for_earlier
from warptune.kernels.common.epilogue import gluon_axes

_CONSUMER_REGISTERS, _HELPER_REGISTERS = gl.constexpr(232), gl.constexpr(40)


@dataclass(frozen=True)
class Plan(Constants):
    holds_queries: bool
    fused: bool  # the pass that holds keys also makes dQ
    held: int  # rows of a tile. With 64 the consumers share them
    streamed: int  # rows of a stage
    dim: int
    v_dim: int
    stages: int
    held_stages: int
    late_dq: bool
    rounding: str  # the instruction that rounds two values


class Side(NamedTuple):
    """K and V, or Q and dO: their buffers and their ring."""

    first: Any
    second: Any
    ring: Any


class Shared(NamedTuple):
    held: Side
    to_visit: Any  # with each held tile, the coordinates that its loop needs
    to_write: Any  # and those that would only take registers until that ends
    streamed: Side
    statistics: Any  # with the queries, on whichever side they are
    between: Any  # the consumers


@gluon.jit
def _load_side(sources, side, stage, span, head, top, statistics, buffers, row, rows):
    """With `statistics`, also those at `row` of their `rows`."""
    BYTES: gl.constexpr = sources[0].block_type.nbytes + sources[1].block_type.nbytes
    barrier = side.ring.full.index(stage)
    hopper.mbarrier.expect(barrier, BYTES + (0 if statistics is None else 2 * statistics.block_type.nbytes))
    load_rows(sources[0], span, head, top, barrier, side.first.index(stage))
    load_rows(sources[1], span, head, top, barrier, side.second.index(stage))
    if statistics is not None:
        tma_load(statistics, [row], barrier, buffers.index(2 * stage))
        tma_load(statistics, [rows + row], barrier, buffers.index(2 * stage + 1))


@gluon.jit
def _load_stage(sources, statistics, shared, position, tile, head, top, work, sharing, PLAN: gl.constexpr):
    stage, sizes = pipeline.wait_empty(shared.streamed.ring, position), work.sizes
    if PLAN.holds_queries:
        _load_side(sources, shared.streamed, stage, tile.queries, head // sharing, top, None, None, 0, 0)
    else:
        row = head * sizes.workspace_rows + workspace_row(work.q_tables, tile.sequence, tile.queries) + top
        rows = sizes.kv_heads * sizes.group * sizes.workspace_rows
        _load_side(sources, shared.streamed, stage, tile.queries, head, top, statistics, shared.statistics, row, rows)


@gluon.jit
def _load_tile(sources, statistics, shared, turn, tile, work, PLAN: gl.constexpr):
    stage, keys, sizes = pipeline.wait_empty(shared.held.ring, turn), tile.keys, work.sizes
    first = first_query(tile.key, tile.queries, keys, sizes) - tile.top
    real = tile.queries.length - tile.top if PLAN.holds_queries else keys.length - tile.key
    pipeline.write_tile_info(shared.to_visit, stage, (tile.blocks * tile.heads, tile.heads, tile.stride, first, real))
    place = keys.batch, keys.base, keys.room, keys.start, tile.key, tile.kv_head, tile.split
    pipeline.write_tile_info(shared.to_write, stage, place)
    if tile.blocks == 0:
        hopper.mbarrier.arrive(shared.held.ring.full.index(stage))
    elif PLAN.holds_queries:
        row = tile.kv_head * sizes.workspace_rows + workspace_row(work.kv_tables, tile.sequence, keys) + tile.key
        rows = sizes.kv_heads * sizes.workspace_rows
        _load_side(sources, shared.held, stage, keys, tile.kv_head, tile.key, statistics, shared.statistics, row, rows)
    else:
        _load_side(sources, shared.held, stage, keys, tile.kv_head, tile.key, None, None, 0, 0)


@gluon.jit
def _produce(held, streamed, statistics, shared, work, sharing, PLAN: gl.constexpr):
    position = 0
    for turn in range(schedule.own_tiles(work)):
        tile = schedule.tile_at(turn, work, PLAN.held, PLAN.streamed)
        if tile.blocks > 0:  # ahead of the held tile, as its stage is free sooner
            _load_stage(streamed, statistics, shared, position, tile, tile.head, tile.top, work, sharing, PLAN)
        _load_tile(held, statistics, shared, turn, tile, work, PLAN)
        head, top = tile.head + 0, tile.top + 0
        for later in range(position + 1, position + tile.blocks * tile.heads):
            head += 1
            if head == tile.head + tile.heads:
                head, top = tile.head, top + tile.stride
            _load_stage(streamed, statistics, shared, later, tile, head, top, work, sharing, PLAN)
        position += tile.blocks * tile.heads


@gluon.jit
def _add_pieces(dq_sums, pooled, work, PLAN: gl.constexpr):
    PIECE_ROWS: gl.constexpr = dq_sums.block_type.shape[0]
    position = 0
    for turn in range(schedule.own_tiles(work)):
        tile = schedule.tile_at(turn, work, PLAN.held, PLAN.streamed)
        top = workspace_row(work.q_tables, tile.sequence, tile.queries) + tile.top
        for block in range(tile.blocks):
            for head in range(tile.head, tile.head + tile.heads):
                row = head * work.sizes.workspace_rows + top + block * tile.stride
                for who in gl.static_range(2):
                    pipeline.wait(pooled.staged[who], position)
                    tma_add(dq_sums, [(row // PLAN.streamed * 2 + who) * PIECE_ROWS, 0], pooled.pieces[who])
                    hopper.tma.store_wait(0)
                    pipeline.release(pooled.staged[who], position)
                position += 1


@gluon.constexpr_function
def _in_sectors(columns):
    """An accumulator's layout, but with four neighbouring columns in each thread."""
    registers = [[0, 1 << bit] for bit in range(columns.bit_length() - 1) if bit not in (2, 3)]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([*registers, [8, 0]], lanes, [[16, 0], [32, 0]], [], [64, columns])


@gluon.jit
def _write(destination, total, place, TOP: gl.constexpr, DIM: gl.constexpr):
    """One round of shuffles gives each four threads a whole sector of a row."""
    batch, base, room, start, first, head, split = place
    values = gl.convert_layout(total.to(destination.rows.base.dtype.element_ty), _in_sectors(total.shape[1]))
    rows, columns = gluon_axes(values)
    store_rows(destination, values, first + TOP + rows, columns, Span(batch, base, room, start, 0), head, split, DIM)


@gluon.jit
def _step(WHO: gl.constexpr, sums, held, kept, shared, position, softmax, FIRST: gl.constexpr, PLAN: gl.constexpr):
    tile = steps.held_tile(shared.held, held, position)
    gl.assume(position >= 0)  # which makes a stage and its phase cheaper to find
    if PLAN.holds_queries:
        return steps.queries_step(WHO, sums, tile, kept, shared, position, softmax, PLAN)
    elif PLAN.held == ROWS:
        return steps.wide_step(WHO, sums, tile, shared, position, softmax, PLAN)
    else:
        return steps.keys_step(WHO, sums, tile, kept, shared, position, softmax, FIRST, PLAN)


@gluon.jit
def _consume(WHO: gl.constexpr, shared, work, first_out, second_out, scale, factor, cap, PLAN: gl.constexpr):
    """The outputs are the gradients of the held side."""
    TOP: gl.constexpr = WHO * (PLAN.held - ROWS)
    WRITES_FIRST: gl.constexpr = PLAN.held > ROWS or WHO == 0
    WRITES_SECOND: gl.constexpr = not PLAN.holds_queries and (PLAN.held > ROWS or WHO == 1)
    position, seeing = 0, work.sizes.ahead + work.sizes.behind
    for turn in range(schedule.own_tiles(work)):
        sums = (steps.zeros(shared.held.first.shape[5]),) if WRITES_FIRST else ()
        if WRITES_SECOND:
            sums += (steps.zeros(shared.held.second.shape[5]),)
        held = pipeline.wait(shared.held.ring, turn)
        count, heads, stride, first, real = pipeline.read_tile_info(shared.to_visit, held, 5)
        first, next_block = first + TOP, heads + 0
        if PLAN.holds_queries:
            kept = steps.row_statistics(WHO, shared.statistics, held, PLAN.streamed)
        else:
            real -= TOP
            # A head of 64 leaves registers for K and V, so that the scores read only Q and dO from shared memory.
            kept = steps.own_rows(WHO, steps.held_tile(shared.held, held, turn), True) if PLAN.dim <= ROWS else None
        if PLAN.late_dq and count > 0:
            sums = _step(WHO, sums, held, kept, shared, position, Softmax(factor, cap, first, seeing, real), True, PLAN)
            position += 1
        # The position is counted here. Triton 3.6 takes what only bounds an inner loop for dead, and does not carry it.
        for step in range(1 if PLAN.late_dq else 0, count):
            if step == next_block:
                first, next_block = first - stride, next_block + heads
                if PLAN.holds_queries:
                    real -= stride
            sums = _step(
                WHO, sums, held, kept, shared, position, Softmax(factor, cap, first, seeing, real), False, PLAN
            )
            position += 1
        if PLAN.late_dq and count > 0:
            pending = steps.start_dq(WHO, steps.held_tile(shared.held, held, position)[0], shared.between, position - 1)
            steps.stage_dq(WHO, hopper.warpgroup_mma_wait(0, deps=[pending]), shared.between, position - 1)
        place = pipeline.read_tile_info(shared.to_write, held, 7)
        pipeline.release(shared.held.ring, turn)
        if WRITES_FIRST:
            _write(first_out, sums[0] * scale, place, TOP, PLAN.dim)  # type: ignore[misc]
        if WRITES_SECOND:
            _write(second_out, sums[len(sums) - 1], place, TOP, PLAN.v_dim)


@gluon.jit
def _side(first, second, STAGES: gl.constexpr):
    return Side(buffers_for(first, STAGES), buffers_for(second, STAGES), pipeline.make_ring(STAGES, 1, 2))


@gluon.jit
def _pooled(dq_sums, DTYPE: gl.constexpr, PLAN: gl.constexpr):
    return Pooled(
        gl.allocate_shared_memory(DTYPE, [2, PLAN.held, PLAN.streamed], gl.NVMMASharedLayout(128, 16)),
        pipeline.make_ring(2, 2, 2),
        [gl.allocate_shared_memory(gl.float32, dq_sums.block_type.shape, dq_sums.layout) for _ in (0, 1)],
        [pipeline.make_ring(1, 1, 1) for _ in (0, 1)],
    )


@gluon.jit
def _handover():
    weights = gl.allocate_shared_memory(gl.float32, [2, 16, 256], gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))
    return Handover(weights, pipeline.make_ring(2, 1, 1))


@gluon.jit
def _run_role(
    ROLE: gl.constexpr, held, streamed, statistics, dq_sums, shared, work, sharing, first_out, second_out,
    scale, factor, cap, PLAN: gl.constexpr,
):  # fmt: skip
    if ROLE < 2:
        _consume(ROLE, shared, work, first_out, second_out, scale, factor, cap, PLAN)
    elif ROLE == 2:
        _produce(held, streamed, statistics, shared, work, sharing, PLAN)
    else:
        _add_pieces(dq_sums, shared.between, work, PLAN)


@gluon.jit(do_not_specialize=[*Sizes._fields, "slots", "splits", "paired", "sharing"])
def hopper_attention_backward(
    k, v, q, d_out, statistics, dq_sums, dk, dv, q_tables, kv_tables, scale, factor, cap,
    batch, kv_heads, group, q_rows, kv_rows, workspace_rows, ahead, behind, slots, splits, paired, sharing,
    PLAN: gl.constexpr,
):  # fmt: skip
    """The names are those of the pass that holds keys. In the other, `sharing` held heads stream the same head."""
    HELPERS: gl.constexpr = 2 if PLAN.fused else 1
    QUERY_STAGES: gl.constexpr = PLAN.held_stages if PLAN.holds_queries else PLAN.stages
    shared = Shared(
        _side(k, v, PLAN.held_stages),
        pipeline.make_tile_info(PLAN.held_stages),
        pipeline.make_tile_info(PLAN.held_stages),
        _side(q, d_out, PLAN.stages),
        gl.allocate_shared_memory(gl.float32, [2 * QUERY_STAGES, statistics.block_type.shape[0]], statistics.layout),
        _pooled(dq_sums, k.dtype, PLAN) if dq_sums is not None else _handover() if PLAN.held == ROWS else None,
    )
    hopper.fence_async_shared()  # the copy engine must see the barriers initialised
    let_later_start()
    wait_for_earlier()
    sizes = Sizes(batch, kv_heads, group, q_rows, kv_rows, workspace_rows, ahead, behind)
    work = schedule.Work(q_tables, kv_tables, sizes, slots, splits, paired)
    # One expression, as an assignment would turn the constants in the list into run-time values.
    gl.warp_specialize(
        [
            (_run_role, (role, (k, v), (q, d_out), statistics, dq_sums, shared, work, sharing, dk, dv, scale, factor,
                         cap, PLAN))
            for role in (0, 1, 2, 3)[: 2 + HELPERS]
        ],
        (4,) + (1,) * HELPERS,
        (_CONSUMER_REGISTERS,) + (_HELPER_REGISTERS,) * HELPERS,
    )  # fmt: skip
