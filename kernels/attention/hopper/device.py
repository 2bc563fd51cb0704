"""Attention for Hopper: a producer warp fills rings of Q, K and V, and each consumer takes 64 queries.

A consumer starts a block's scores together with the block before's product with V, and does the softmax while the
latter runs. Q and K lie in strips, so that a head of 192 is not rounded up to 256.

A scale for each row, which huge scores need, would cost every block 3% of its speed. So a program first takes its tiles
with one scale, and takes them all again if any row's maximum turns out to be huge.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from warptune.kernels.attention.common import tile_scheduler as schedule
from warptune.kernels.attention.common.loads import Loader, buffers_for, load, matrix
from warptune.kernels.attention.common.softmax import LN_2, NO_MAX, probabilities, row_scales, true_max
from warptune.kernels.attention.common.tile_scheduler import Schedule, Sizes, Tile
from warptune.kernels.common import pipeline
from warptune.kernels.common.compat import tma_store
from warptune.kernels.common.constants import Constants
from warptune.kernels.common.epilogue import gluon_axes
from warptune.kernels.common.wgmma import PRODUCER_REGISTERS

_WHILE_NEGATIVE = gl.constexpr(
    "{ .reg .pred p; again: setp.lt.f32 p, $0, 0.0; setp.lt.or.f32 p, $1, 0.0, p; vote.sync.any.pred p, p, -1; "
    "@p nanosleep.u32 1; @p bra.uni again; }"
)


@gluon.jit
def lane_sums(probs):
    """Each row's sum, still spread over the four threads that hold the row. They are added once, at the tile's end."""
    return gl.sum(gl.sum(probs.reshape(probs.shape[0], probs.shape[1] // 8, 4, 2), 3), 1)


@gluon.jit
def online_softmax(scores, row_max, scale, AGAIN: gl.constexpr):
    """The probabilities, the new row maximum, and the factor that rescales all that came before."""
    # In two rounds, as one long chain of maxima would wait for each link.
    highest = gl.max(gl.max(scores.reshape(scores.shape[0], scores.shape[1] // 16, 16), 1), 1)
    highest = gl.convert_layout(highest, row_max.type.layout)
    if AGAIN:
        scales = row_scales(highest, scale)
        new_max = gl.maximum(row_max, highest * scales)
        probs = probabilities(scores, scales[:, None], new_max[:, None])
    else:
        # Rounded up, so that no exponent is positive: a huge score that is later outgrown then leaves no infinity.
        scaled = gl.inline_asm_elementwise("mul.rp.f32 $0, $1, $2;", "=f,f,f", [highest, scale], gl.float32, True, 1)
        new_max = gl.maximum(row_max, scaled)
        probs = gl.exp2(scores * scale - new_max[:, None])
    return probs, new_max, gl.exp2(row_max - new_max)


@gluon.jit
def finished_first(sums):
    """The same sums. ptxas would wait for a running product before it began the softmax, but moves nothing across a
    loop. This one needs all of the softmax, and never repeats, since no sum is negative."""
    return gl.inline_asm_elementwise(_WHILE_NEGATIVE, "=f,=f,0,1", [sums], gl.float32, is_pure=False, pack=2)


@gluon.jit
def times_rows(matrix, factors):
    return matrix * gl.convert_layout(factors, gl.SliceLayout(1, matrix.type.layout))[:, None]


ROWS = gl.constexpr(64)
_LARGE = gl.constexpr(2.0**23)  # a scaled maximum below this is rounded by less than 1


@dataclass(frozen=True)
class Plan(Constants):
    schedule: Schedule
    strips: int
    stages: int
    q_stages: int
    consumers: int
    registers: int
    overlap: bool
    hold_q: bool
    rounding: str  # the instruction that rounds two probabilities
    whole_blocks: bool  # none starts before a row's first key


@gluon.jit
def _produce(q, k, v, tile_info, sizes, q_lengths, kv_lengths, taken, position, PLAN: gl.constexpr):
    """In the order of their use: each block of K goes ahead of the block of V before it."""
    for turn in range(schedule.own_tiles(sizes, PLAN.schedule)):
        tile = schedule.tile_at(turn, sizes, q_lengths, kv_lengths, PLAN.schedule)
        kv_head = tile.head // sizes.group
        load(k, position, tile.batch, kv_head, schedule.first_key(tile, 0, PLAN.schedule), 1, PLAN.strips)
        pipeline.write_tile_info(tile_info, pipeline.wait_empty(q.stages, taken + turn), tile)
        load(q, taken + turn, tile.batch, tile.head, tile.top, PLAN.consumers, PLAN.strips)
        for step in range(tile.steps):
            key = schedule.first_key(tile, step, PLAN.schedule)
            if step + 1 < tile.steps:
                load(k, position + 1, tile.batch, kv_head, key - PLAN.schedule.block_n, 1, PLAN.strips)
            load(v, position, tile.batch, kv_head, key, 1, 1)
            position += 1
    return position


@gluon.jit
def _zeros(COLUMNS: gl.constexpr):
    return gl.zeros([ROWS, COLUMNS], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16]))


@gluon.jit
def _queries(q, turn, WHO: gl.constexpr, HELD: gl.constexpr, PLAN: gl.constexpr):
    """This consumer's strips of Q. Products with those `HELD` in registers read only K from shared memory."""
    layout: gl.constexpr = gl.DotOperandLayout(0, _zeros(PLAN.schedule.block_n).type.layout, 2)
    strips = ()
    for strip in gl.static_range(PLAN.strips):
        queries = matrix(q.buffers, (turn % PLAN.q_stages * PLAN.consumers + WHO) * PLAN.strips + strip)
        strips += (queries.load(layout) if HELD else queries,)
    return strips


@gluon.jit
def _start_scores(queries, k, position, PLAN: gl.constexpr):
    scores = hopper.warpgroup_mma_init(_zeros(PLAN.schedule.block_n))
    for strip in gl.static_range(PLAN.strips):
        keys = matrix(k.buffers, position % PLAN.stages * PLAN.strips + strip).permute((1, 0))
        scores = hopper.warpgroup_mma(queries[strip], keys, scores, use_acc=strip > 0, is_async=True)
    return scores


@gluon.jit
def _finish_scores(pending_qk, k, position, LATER_PRODUCTS: gl.constexpr):
    scores = hopper.warpgroup_mma_wait(LATER_PRODUCTS, deps=[pending_qk])
    pipeline.release(k.stages, position)
    return scores


@gluon.jit
def _visible(scores, step, tile, top, window, DIAGONAL: gl.constexpr, PLAN: gl.constexpr):
    """Each side of the mask takes two instructions a score, so it is applied only where it cuts the block."""
    key = schedule.first_key(tile, step, PLAN.schedule)
    clear = schedule.unmasked_keys(tile, top, ROWS, window, PLAN.schedule)
    rows, columns = gluon_axes(scores)
    first, end = schedule.visible_keys(top + rows, tile.queries, tile.keys, window, PLAN.schedule)
    # Only these bits of a column differ between threads. The rest is then a constant, and takes no register.
    own, common = key + (columns & 6), columns & ~6
    if DIAGONAL and (PLAN.schedule.causal or PLAN.schedule.windowed) and key + PLAN.schedule.block_n > clear[1]:
        scores = gl.where(common < end - own, scores, float("-inf"))
    if not PLAN.whole_blocks and key < clear[0]:
        scores = gl.where(common >= first - own, scores, float("-inf"))
    return scores


@gluon.jit
def _as_operand(probs, v, acc, PLAN: gl.constexpr):
    """Rounded in pairs by hand. Triton rounds each on its own, and ptxas may then spend as much again on packing."""
    rounded = gl.inline_asm_elementwise(PLAN.rounding, "=r,f,f", [probs], v.source.dtype, is_pure=True, pack=2)
    return gl.convert_layout(rounded, gl.DotOperandLayout(0, acc.type.layout, 2))


@gluon.jit
def _attend(scores, queries, k, v, position, tile, top, window, scale, AGAIN: gl.constexpr, PLAN: gl.constexpr):
    """From the first block's scores to the last block's probabilities. `position` is that of K's and V's rings."""
    LONG_DIAGONAL: gl.constexpr = PLAN.schedule.block_m > PLAN.schedule.block_n
    lowest = gl.full([ROWS], NO_MAX, gl.float32, gl.SliceLayout(1, scores.type.layout))
    probs, row_max, _ = online_softmax(_visible(scores, 0, tile, top, window, True, PLAN), lowest, scale, AGAIN)
    acc = _zeros(v.buffers.shape[4])
    sums, operand = lane_sums(probs), _as_operand(probs, v, acc, PLAN)
    for later in range(position + 1, position + tile.steps):
        gl.assume(later > 0)  # which makes a stage and its phase cheaper to find
        pipeline.wait(k.stages, later)
        values = matrix(v.buffers, pipeline.wait(v.stages, later - 1))
        pending_qk = _start_scores(queries, k, later, PLAN)
        pending_pv = hopper.warpgroup_mma(operand, values, acc, is_async=True)
        new_scores = _finish_scores(pending_qk, k, later, 1)
        new_scores = _visible(new_scores, later - position, tile, top, window, LONG_DIAGONAL, PLAN)
        new_probs, row_max, rescale = online_softmax(new_scores, row_max, scale, AGAIN)
        sums = times_rows(sums, rescale) + lane_sums(new_probs)
        if PLAN.overlap:
            sums = finished_first(sums)
        acc, operand = hopper.warpgroup_mma_wait(0, deps=[pending_pv, operand])
        pipeline.release(v.stages, later - 1)
        acc, operand = times_rows(acc, rescale), _as_operand(new_probs, v, acc, PLAN)
    return acc, operand, sums, row_max


@gluon.jit
def _write(acc, sums, row_max, tile, top, out, staging, lse, sizes, WHO: gl.constexpr, PADDED: gl.constexpr):
    values = times_rows(acc, gl.where(sums == 0, 0.0, 1 / sums))
    if PADDED:
        values = gl.where(top + gluon_axes(values)[0] < tile.queries, values, 0.0)
    hopper.tma.store_wait(0)
    matrix(staging, WHO).store(values.to(out.dtype))
    hopper.fence_async_shared()
    tma_store(out, [tile.batch, tile.head, top, 0], staging.index(WHO))
    if lse is not None:
        rows = top + gl.arange(0, ROWS, row_max.type.layout)
        logs = gl.where((sums == 0) | (rows >= tile.queries), float("-inf"), (row_max + gl.log2(sums)) * LN_2)
        head = (tile.batch * sizes.heads + tile.head).to(gl.int64)
        gl.store(lse + head * sizes.q_len + rows, logs, rows < sizes.q_len)


@gluon.jit
def _consume(
    WHO: gl.constexpr, q, k, v, tile_info, out, staging, lse, sizes, scale, taken, position,
    PADDED: gl.constexpr, AGAIN: gl.constexpr, PLAN: gl.constexpr,
):  # fmt: skip
    """The next position, and whether any row's maximum was large."""
    largest = gl.zeros([ROWS], gl.float32, gl.SliceLayout(1, _zeros(PLAN.schedule.block_n).type.layout))
    for turn in range(taken, taken + schedule.own_tiles(sizes, PLAN.schedule)):
        gl.assume(position >= 0)
        pipeline.wait(q.stages, turn)
        pipeline.wait(k.stages, position)
        scores = _finish_scores(_start_scores(_queries(q, turn, WHO, False, PLAN), k, position, PLAN), k, position, 0)
        batch, head, tile_top, q_length, kv_length, key_end, steps = pipeline.read_tile_info(
            tile_info, turn % PLAN.q_stages, 7
        )
        tile, top = Tile(batch, head, tile_top, q_length, kv_length, key_end, steps), tile_top + WHO * ROWS
        queries = _queries(q, turn, WHO, PLAN.hold_q, PLAN)
        acc, operand, sums, row_max = _attend(
            scores, queries, k, v, position, tile, top, sizes.window, scale, AGAIN, PLAN
        )
        pipeline.release(q.stages, turn)
        position += steps
        gl.assume(position > 0)
        values = matrix(v.buffers, pipeline.wait(v.stages, position - 1))
        pending_pv = hopper.warpgroup_mma(operand, values, acc, is_async=True)
        row_sums = gl.convert_layout(gl.sum(sums, 1), row_max.type.layout)
        acc, operand = hopper.warpgroup_mma_wait(0, deps=[pending_pv, operand])
        pipeline.release(v.stages, position - 1)
        largest = gl.maximum(largest, gl.where(row_max > NO_MAX, gl.abs(row_max), 0.0))
        if AGAIN:
            row_max = true_max(row_max, scale)
        _write(acc, row_sums, row_max, tile, top, out, staging, lse, sizes, WHO, PADDED)
    return position, gl.max((largest >= _LARGE).to(gl.int32), 0)


@gluon.jit
def _anyone(votes, PLAN: gl.constexpr):
    """Once every consumer has said whether it met a large maximum."""
    hopper.mbarrier.wait(votes[0].index(0), 0)
    count = 0
    for consumer in gl.static_range(PLAN.consumers):
        count += pipeline.read_tile_info(votes[1], consumer, 1)[0]
    return count > 0


@gluon.jit
def _run_role(
    ROLE: gl.constexpr, q, k, v, tile_info, votes, out, staging, lse, sizes, scale, q_lengths, kv_lengths,
    PLAN: gl.constexpr,
):  # fmt: skip
    PADDED: gl.constexpr = q_lengths is not None
    start = gl.cast(0, gl.int32)
    if ROLE < PLAN.consumers:
        position, large = _consume(
            ROLE, q, k, v, tile_info, out, staging, lse, sizes, scale, 0, start, PADDED, False, PLAN
        )
        pipeline.write_tile_info(votes[1], ROLE, (large,))
        hopper.mbarrier.arrive(votes[0].index(0))
        if _anyone(votes, PLAN):
            # The first outputs must have landed, and Gluon waits only until they have been read.
            gl.inline_asm_elementwise("cp.async.bulk.wait_group 0;", "=r", [], gl.int32, False, 1)
            taken = schedule.own_tiles(sizes, PLAN.schedule)
            _consume(ROLE, q, k, v, tile_info, out, staging, lse, sizes, scale, taken, position, PADDED, True, PLAN)
        hopper.tma.store_wait(0)
    else:
        position = _produce(q, k, v, tile_info, sizes, q_lengths, kv_lengths, 0, start, PLAN)
        if _anyone(votes, PLAN):
            taken = schedule.own_tiles(sizes, PLAN.schedule)
            _produce(q, k, v, tile_info, sizes, q_lengths, kv_lengths, taken, position, PLAN)


@gluon.jit(do_not_specialize=["batch", "heads", "group", "q_len", "kv_len", "window", "band"])
def hopper_attention(
    q, k, v, out, lse, q_lengths, kv_lengths, scale, batch, heads, group, q_len, kv_len, window, band,
    PLAN: gl.constexpr,
):  # fmt: skip
    """`scale` includes log2(e), and is positive."""
    CONSUMERS: gl.constexpr = PLAN.consumers
    qs = Loader(
        q, buffers_for(q, PLAN.q_stages * CONSUMERS * PLAN.strips), pipeline.make_ring(PLAN.q_stages, 1, CONSUMERS)
    )
    ks = Loader(k, buffers_for(k, PLAN.stages * PLAN.strips), pipeline.make_ring(PLAN.stages, 1, CONSUMERS))
    vs = Loader(v, buffers_for(v, PLAN.stages), pipeline.make_ring(PLAN.stages, 1, CONSUMERS))
    staging, tile_info = buffers_for(out, CONSUMERS), pipeline.make_tile_info(PLAN.q_stages)
    votes = pipeline.make_barriers(1, CONSUMERS), pipeline.make_tile_info(CONSUMERS)
    hopper.fence_async_shared()  # the copy engine must see the barriers initialised
    sizes = Sizes(batch, heads, group, q_len, kv_len, window, band)
    # One expression, as an assignment would turn the constants in the list into run-time values.
    gl.warp_specialize(
        [
            (
                _run_role,
                (role, qs, ks, vs, tile_info, votes, out, staging, lse, sizes, scale, q_lengths, kv_lengths, PLAN),
            )
            for role in (0, 1, 2, 3)[: CONSUMERS + 1]
        ],
        (4,) * (CONSUMERS - 1) + (1,),
        (PLAN.registers,) * (CONSUMERS - 1) + (PRODUCER_REGISTERS,),
    )
