"""Attention for Hopper, in Gluon: a producer warp fills rings of Q, K and V, and each consumer takes 64 queries.

A consumer starts a block's scores together with the block before's product with V, and does the softmax while the
latter runs. Q and K lie in strips of the head dimension, so that 192 is not rounded up to 256.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from warptune.kernels.attention import schedule_jit as schedule
from warptune.kernels.attention.feeds_jit import Feed, buffers_for, load, matrix
from warptune.kernels.attention.hopper_softmax_jit import (
    LOWEST_PEAK,
    faded,
    finished_first,
    lane_sums,
    times_rows,
    weighed,
)
from warptune.kernels.attention.schedule_jit import Schedule, Sizes, Tile
from warptune.kernels.parts import notes, ring
from warptune.kernels.parts.compat import tma_store
from warptune.kernels.parts.constants import Constants
from warptune.kernels.parts.products import PRODUCER_REGISTERS
from warptune.kernels.parts.staging import gluon_axes

ROWS = gl.constexpr(64)


@dataclass(frozen=True)
class Plan(Constants):
    schedule: Schedule
    strips: int
    stages: int
    q_stages: int
    consumers: int
    registers: int
    overlap: bool
    lazy: bool


@gluon.jit
def _produce(q, k, v, places, sizes, q_lengths, kv_lengths, PLAN: gl.constexpr):
    """In the order of their use: each block of K goes ahead of the block of V before it."""
    position = 0
    for turn in range(schedule.own_tiles(sizes, PLAN.schedule)):
        tile = schedule.tile_at(turn, sizes, q_lengths, kv_lengths, PLAN.schedule)
        kv_head = tile.head // sizes.group
        load(k, position, tile.batch, kv_head, schedule.first_key(tile, 0, PLAN.schedule), 1, PLAN.strips)
        notes.post(places, ring.wait_empty(q.stages, turn), tile)
        load(q, turn, tile.batch, tile.head, tile.top, PLAN.consumers, PLAN.strips)
        for step in range(tile.steps):
            key = schedule.first_key(tile, step, PLAN.schedule)
            if step + 1 < tile.steps:
                load(k, position + 1, tile.batch, kv_head, key - PLAN.schedule.block_n, 1, PLAN.strips)
            load(v, position, tile.batch, kv_head, key, 1, 1)
            position += 1


@gluon.jit
def _zeros(COLUMNS: gl.constexpr):
    return gl.zeros([ROWS, COLUMNS], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16]))


@gluon.jit
def _start_scores(q, q_slab, k, k_stage, PLAN: gl.constexpr):
    scores = hopper.warpgroup_mma_init(_zeros(PLAN.schedule.block_n))
    for strip in gl.static_range(PLAN.strips):
        keys = matrix(k.buffers, k_stage * PLAN.strips + strip).permute((1, 0))
        queries = matrix(q.buffers, q_slab * PLAN.strips + strip)
        scores = hopper.warpgroup_mma(queries, keys, scores, use_acc=strip > 0, is_async=True)
    return scores


@gluon.jit
def _seen(scores, step, tile, top, clear, window, PLAN: gl.constexpr):
    key = schedule.first_key(tile, step, PLAN.schedule)
    if (key < clear[0]) | (key + PLAN.schedule.block_n > clear[1]):
        rows, columns = gluon_axes(scores)
        scores = schedule.masked(scores, top + rows, columns, key, tile, window, PLAN.schedule)
    return scores


@gluon.jit
def _as_operand(weights, v, total):
    return gl.convert_layout(weights.to(v.source.dtype), gl.DotOperandLayout(0, total.type.layout, 2))


@gluon.jit
def _attend(q, k, v, turn, q_slab, first, tile, top, window, scale, PLAN: gl.constexpr):
    """The weighted sum of V, each row's sum of weights, and its peak. `first` is the position of K's and V's rings."""
    clear = schedule.clear_keys(tile, top, ROWS, window, PLAN.schedule)
    scores = hopper.warpgroup_mma_wait(0, deps=[_start_scores(q, q_slab, k, ring.wait(k.stages, first), PLAN)])
    ring.release(k.stages, first)
    lowest = gl.full([ROWS], LOWEST_PEAK, gl.float32, gl.SliceLayout(1, scores.type.layout))
    weights, peak, _ = weighed(_seen(scores, 0, tile, top, clear, window, PLAN), lowest, scale, False)
    total = _zeros(v.buffers.shape[4])
    sums, operand = lane_sums(weights), _as_operand(weights, v, total)
    for step in range(1, tile.steps):
        k_stage, v_stage = ring.wait(k.stages, first + step), ring.wait(v.stages, first + step - 1)
        coming = _start_scores(q, q_slab, k, k_stage, PLAN)
        growing = hopper.warpgroup_mma(operand, matrix(v.buffers, v_stage), total, is_async=True)
        new_scores = hopper.warpgroup_mma_wait(1, deps=[coming])
        ring.release(k.stages, first + step)
        new_weights, peak, fade = weighed(
            _seen(new_scores, step, tile, top, clear, window, PLAN), peak, scale, PLAN.lazy
        )
        sums = times_rows(sums, fade) + lane_sums(new_weights)
        if PLAN.overlap:
            sums = finished_first(sums)
        total, operand = hopper.warpgroup_mma_wait(0, deps=[growing, operand])
        ring.release(v.stages, first + step - 1)
        total, operand = faded(total, fade, PLAN.lazy), _as_operand(new_weights, v, total)
    ring.release(q.stages, turn)
    last = first + tile.steps - 1
    growing = hopper.warpgroup_mma(operand, matrix(v.buffers, ring.wait(v.stages, last)), total, is_async=True)
    row_sums = gl.convert_layout(gl.sum(sums, 1), peak.type.layout)
    total, operand = hopper.warpgroup_mma_wait(0, deps=[growing, operand])
    ring.release(v.stages, last)
    return total, row_sums, peak


@gluon.jit
def _consume(
    WHO: gl.constexpr, q, k, v, places, out, staging, lse, sizes, scale, PADDED: gl.constexpr, PLAN: gl.constexpr
):
    position = 0
    for turn in range(schedule.own_tiles(sizes, PLAN.schedule)):
        q_stage = ring.wait(q.stages, turn)
        batch, head, top, queries, keys, key_end, steps = notes.read(places, q_stage, 7)
        tile, own_top = Tile(batch, head, top, queries, keys, key_end, steps), top + WHO * ROWS
        q_slab = q_stage * PLAN.consumers + WHO
        total, sums, peak = _attend(q, k, v, turn, q_slab, position, tile, own_top, sizes.window, scale, PLAN)
        position += steps
        values = times_rows(total, gl.where(sums == 0, 0.0, 1 / sums))
        if PADDED:
            values = gl.where(own_top + gluon_axes(values)[0] < queries, values, 0.0)
        hopper.tma.store_wait(0)
        matrix(staging, WHO).store(values.to(out.dtype))
        hopper.fence_async_shared()
        tma_store(out, [batch, head, own_top, 0], staging.index(WHO))
        if lse is not None:
            rows = own_top + gl.arange(0, ROWS, peak.type.layout)
            logs = gl.where((sums == 0) | (rows >= queries), float("-inf"), (peak + gl.log2(sums)) * 0.6931471805599453)
            gl.store(lse + (batch * sizes.heads + head).to(gl.int64) * sizes.q_len + rows, logs, rows < sizes.q_len)
    hopper.tma.store_wait(0)


@gluon.jit
def _play(
    ROLE: gl.constexpr, q, k, v, places, out, staging, lse, sizes, scale, q_lengths, kv_lengths, PLAN: gl.constexpr
):
    if ROLE < PLAN.consumers:
        _consume(ROLE, q, k, v, places, out, staging, lse, sizes, scale, q_lengths is not None, PLAN)
    else:
        _produce(q, k, v, places, sizes, q_lengths, kv_lengths, PLAN)


@gluon.jit(do_not_specialize=["batch", "heads", "group", "q_len", "kv_len", "window", "band"])
def hopper_attention(
    q, k, v, out, lse, q_lengths, kv_lengths, scale, batch, heads, group, q_len, kv_len, window, band,
    PLAN: gl.constexpr,
):  # fmt: skip
    """`scale` includes log2(e), and is positive."""
    CONSUMERS: gl.constexpr = PLAN.consumers
    qs = Feed(q, buffers_for(q, PLAN.q_stages * CONSUMERS * PLAN.strips), ring.make_ring(PLAN.q_stages, 1, CONSUMERS))
    ks = Feed(k, buffers_for(k, PLAN.stages * PLAN.strips), ring.make_ring(PLAN.stages, 1, CONSUMERS))
    vs = Feed(v, buffers_for(v, PLAN.stages), ring.make_ring(PLAN.stages, 1, CONSUMERS))
    staging, places = buffers_for(out, CONSUMERS), notes.make_notes(PLAN.q_stages)
    hopper.fence_async_shared()  # the copy engine must see the barriers initialised
    sizes = Sizes(batch, heads, group, q_len, kv_len, window, band)
    # One expression, as an assignment would turn the constants in the list into run-time values.
    gl.warp_specialize(
        [
            (_play, (role, qs, ks, vs, places, out, staging, lse, sizes, scale, q_lengths, kv_lengths, PLAN))
            for role in (0, 1, 2, 3)[: CONSUMERS + 1]
        ],
        (4,) * (CONSUMERS - 1) + (1,),
        (PLAN.registers,) * (CONSUMERS - 1) + (PRODUCER_REGISTERS,),
    )
