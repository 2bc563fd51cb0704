"""Attention for Blackwell, in Gluon. Compiled, not run on hardware.

One warp loads, a second starts the products, and a warpgroup does the softmax of each slab of 128 queries. All walk the
same tiles and count the same blocks of keys, which gives every barrier's phase. A tile that sees no key still takes
one block, wholly masked, so none is a special case. Each phase takes one arrival:

    barrier        who arrives                                            who waits
    Q, K, V full   the loader, whose copies complete it                   the multiplier
    Q, K, V empty  the matrix unit, after the last product that reads it  the loader
    scores full    the matrix unit, after Q times K                       the slab's softmax
    scores empty   that softmax: the weights are in, the total rescaled   the multiplier
    added          the matrix unit, after the weights times V             the slab's softmax
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell

from warptune.kernels.attention import schedule_jit as schedule
from warptune.kernels.attention.blackwell_softmax_jit import ROWS, attend
from warptune.kernels.attention.feeds_jit import Feed, buffers_for, load, matrix
from warptune.kernels.attention.schedule_jit import Schedule, Sizes
from warptune.kernels.parts import clusters, ring, tensor_memory
from warptune.kernels.parts.compat import narrower_view
from warptune.kernels.parts.constants import Constants

# Three warpgroups share 64K registers, and the loader and the multiplier are in the third.
_SOFTMAX_REGISTERS = gl.constexpr(224)
_WARP_REGISTERS = gl.constexpr(56)


@dataclass(frozen=True)
class Plan(Constants):
    schedule: Schedule
    slabs: int
    strips: int  # of Q and K, along the head dimension
    stages: int
    q_stages: int
    score_stages: int
    score_chunks: int
    out_chunks: int  # those that hold some of V's columns
    lazy: bool


class Slab(NamedTuple):
    """What the multiplier and one softmax share: tensor memory, and its barriers."""

    scores: Any
    stages: Any
    total: Any
    added: Any


@gluon.jit
def _slab(WIDTH: gl.constexpr, PLAN: gl.constexpr):
    of_scores: gl.constexpr = [PLAN.score_stages, ROWS, PLAN.schedule.block_n]
    of_total: gl.constexpr = [ROWS, WIDTH]
    return Slab(
        blackwell.allocate_tensor_memory(gl.float32, of_scores, clusters.accumulator_layout(1, of_scores[2])),
        tensor_memory.make_accumulator_ring(PLAN.score_stages),
        blackwell.allocate_tensor_memory(gl.float32, of_total, clusters.accumulator_layout(1, WIDTH)),
        ring.make_barriers(1, 1).index(0),
    )


@gluon.jit
def _produce(q, k, v, sizes, q_lengths, kv_lengths, PLAN: gl.constexpr):
    """In the order in which the multiplier needs them."""
    position = 0
    for turn in range(schedule.own_tiles(sizes, PLAN.schedule)):
        tile = schedule.tile_at(turn, sizes, q_lengths, kv_lengths, PLAN.schedule)
        kv_head = tile.head // sizes.group
        for step in range(tile.steps + PLAN.score_stages):
            behind = step - PLAN.score_stages
            if behind >= 0:
                load(v, position + behind, tile.batch, kv_head, schedule.first_key(tile, behind, PLAN.schedule), 1, 1)
            if step < tile.steps:
                key = schedule.first_key(tile, step, PLAN.schedule)
                load(k, position + step, tile.batch, kv_head, key, 1, PLAN.strips)
            if step == 0:  # after K, whose stage is free sooner
                load(q, turn, tile.batch, tile.head, tile.top, PLAN.slabs, PLAN.strips)
        position += tile.steps


@gluon.jit
def _start_scores(slab, q, q_slab, k, position, LAST_SLAB: gl.constexpr, PLAN: gl.constexpr):
    """They overwrite weights whose product has only been started. The matrix unit takes its work in order."""
    k_stage, stage = ring.wait(k.stages, position), position % PLAN.score_stages
    for strip in gl.static_range(PLAN.strips):
        queries = matrix(q.buffers, q_slab * PLAN.strips + strip)
        keys = matrix(k.buffers, k_stage * PLAN.strips + strip).permute((1, 0))
        blackwell.tcgen05_mma(queries, keys, slab.scores.index(stage), use_acc=strip > 0)
    tensor_memory.publish_when_written(slab.stages, stage)
    if LAST_SLAB:
        tensor_memory.release_when_read(k.stages, k_stage, ())


@gluon.jit
def _start_values(slab, v, position, adds, LAST_SLAB: gl.constexpr, PLAN: gl.constexpr):
    """A softmax releases a tile's first weights after it has read the tile before's total, so that is free too."""
    v_stage = ring.wait(v.stages, position)
    stage = ring.wait_empty(slab.stages, position + PLAN.score_stages)  # a lap on: until `position` is released
    weights = narrower_view(slab.scores.index(stage), v.source.dtype)
    blackwell.tcgen05_mma(weights, matrix(v.buffers, v_stage), slab.total, use_acc=adds)
    if LAST_SLAB:
        tensor_memory.release_when_read(v.stages, v_stage, ())
    # The softmax waits for this one, so it comes last: no commit may land after the program has ended.
    blackwell.tcgen05_commit(slab.added)


@gluon.jit
def _multiply(q, k, v, slabs, sizes, q_lengths, kv_lengths, PLAN: gl.constexpr):
    """The scores run `score_stages` blocks ahead, and one slab's products run during the other's softmax."""
    LAST: gl.constexpr = PLAN.slabs - 1
    position = 0
    for turn in range(schedule.own_tiles(sizes, PLAN.schedule)):
        steps = schedule.tile_at(turn, sizes, q_lengths, kv_lengths, PLAN.schedule).steps
        q_stage = ring.wait(q.stages, turn)
        for step in range(steps + PLAN.score_stages):
            behind = step - PLAN.score_stages
            for each in gl.static_range(PLAN.slabs):
                if behind >= 0:
                    _start_values(slabs[each], v, position + behind, behind > 0, each == LAST, PLAN)
                if step < steps:
                    _start_scores(slabs[each], q, q_stage * PLAN.slabs + each, k, position + step, each == LAST, PLAN)
            if step == steps - 1:
                tensor_memory.release_when_read(q.stages, q_stage, ())
        position += steps


@gluon.jit
def _play(ROLE: gl.constexpr, q, k, v, slabs, output, scale, sizes, q_lengths, kv_lengths, PLAN: gl.constexpr):
    if ROLE < PLAN.slabs:
        attend(ROLE, slabs[ROLE], output, scale, sizes, q_lengths, kv_lengths, PLAN)
    elif ROLE == PLAN.slabs:
        _multiply(q, k, v, slabs, sizes, q_lengths, kv_lengths, PLAN)
    else:
        _produce(q, k, v, sizes, q_lengths, kv_lengths, PLAN)


@gluon.jit(do_not_specialize=["batch", "heads", "group", "q_len", "kv_len", "window", "band"])
def blackwell_attention(
    q, k, v, out, lse, q_lengths, kv_lengths, scale, batch, heads, group, q_len, kv_len, window, band,
    PLAN: gl.constexpr,
):  # fmt: skip
    """`scale` includes log2(e), and is positive."""
    Q_BLOCKS: gl.constexpr = PLAN.q_stages * PLAN.slabs * PLAN.strips
    qs = Feed(q, buffers_for(q, Q_BLOCKS), tensor_memory.make_operand_ring(PLAN.q_stages))
    ks = Feed(k, buffers_for(k, PLAN.stages * PLAN.strips), tensor_memory.make_operand_ring(PLAN.stages))
    vs = Feed(v, buffers_for(v, PLAN.stages), tensor_memory.make_operand_ring(PLAN.stages))
    staging = buffers_for(out, PLAN.slabs)
    slabs = [_slab(v.block_type.shape[3], PLAN) for _ in (0, 1)[: PLAN.slabs]]
    blackwell.fence_async_shared()  # the copy engine must see the barriers initialised
    sizes = Sizes(batch, heads, group, q_len, kv_len, window, band)
    # One expression, as an assignment would turn the constants in the list into run-time values.
    gl.warp_specialize(
        [
            (_play, (role, qs, ks, vs, slabs, (out, staging, lse), scale, sizes, q_lengths, kv_lengths, PLAN))
            for role in (0, 1, 2, 3)[: PLAN.slabs + 2]
        ],
        (4,) * (PLAN.slabs - 1) + (1, 1),
        (_SOFTMAX_REGISTERS,) * (PLAN.slabs - 1) + (_WARP_REGISTERS, _WARP_REGISTERS),
    )
