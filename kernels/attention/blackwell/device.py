"""Attention's device code for Blackwell. Compiled, not run on hardware.

One warp loads, a second starts the products, and a warpgroup does the softmax of each slab of 128 queries. All walk the
same tiles and count the same blocks of keys, which gives every barrier's phase. A tile that sees no key still takes
one block, wholly masked, so none is a special case. Each phase takes one arrival:

    barrier        who arrives                                            who waits
    Q, K, V full   the loader, whose copies complete it                   the MMA warp
    Q, K, V empty  the matrix unit, after the last product that reads it  the loader
    scores full    the matrix unit, after Q times K                       the slab's softmax
    scores empty   that softmax: P is written and O is rescaled           the MMA warp
    added          the matrix unit, after P times V                       the slab's softmax
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell

from warptune.kernels.attention.common import tile_scheduler as schedule
from warptune.kernels.attention.common.loads import Loader, buffers_for, load, matrix
from warptune.kernels.attention.common.softmax import LN_2, NO_MAX, probabilities, row_scales, true_max
from warptune.kernels.attention.common.tile_scheduler import Schedule, Sizes
from warptune.kernels.common import clusters, pipeline, tensor_memory
from warptune.kernels.common.compat import narrower_view, tma_store
from warptune.kernels.common.constants import Constants
from warptune.kernels.common.epilogue import gluon_axes
from warptune.kernels.common.tensor_memory import read_columns, write_columns, zeros_like_columns

ROWS = gl.constexpr(128)  # the lanes of tensor memory
_SLACK = gl.constexpr(8.0)  # a lazy maximum may lag by so many doublings, which float16 has room for


@gluon.jit
def _times_rows(chunk, factors):
    return chunk * gl.convert_layout(factors, gl.SliceLayout(1, chunk.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _visible_scores(held, key, tile, top, clear, window, PLAN: gl.constexpr):
    WIDTH: gl.constexpr = PLAN.schedule.block_n // PLAN.score_chunks
    chunks = [read_columns(held, each * WIDTH, WIDTH) for each in (0, 1, 2, 3, 4, 5, 6, 7)[: PLAN.score_chunks]]
    if (key < clear[0]) | (key + PLAN.schedule.block_n > clear[1]):
        rows, columns = gluon_axes(chunks[0])
        chunks = [
            schedule.masked(chunks[each], top + rows, columns + each * WIDTH, key, tile, window, PLAN.schedule)
            for each in (0, 1, 2, 3, 4, 5, 6, 7)[: PLAN.score_chunks]
        ]
    return chunks


@gluon.jit
def _next_max(chunks, row_max, scale, LAZY: gl.constexpr):
    """Also the rows' scales, and whether it has moved. A lazy one stays until a row of the slab outgrows its own."""
    highest = gl.max(chunks[0], 1)
    for each in gl.static_range(1, len(chunks)):
        highest = gl.maximum(highest, gl.max(chunks[each], 1))
    scales = row_scales(highest, scale)
    risen = gl.maximum(row_max, highest * scales)
    if LAZY:
        moves = gl.max((risen - row_max > _SLACK).to(gl.int32), 0) > 0
        return gl.where(moves, risen, row_max), scales, moves
    else:
        return risen, scales, True


@gluon.jit
def _exponentiate(chunks, held, row_max, scales, sums, DTYPE: gl.constexpr):
    """Writes the probabilities over the scores, and adds them to each row's sum."""
    for each in gl.static_range(len(chunks)):
        probs = probabilities(chunks[each], scales[:, None], row_max[:, None])
        write_columns(narrower_view(held, DTYPE), each * probs.shape[1], probs.to(DTYPE))
        sums += gl.sum(probs, 1)
    return sums


@gluon.jit
def _wait_for_acc(slab, blocks):
    """Until so many of this program's blocks have been added. A new barrier has passed the odd phase, for none.

    The parity is enough: all but the last were waited for before, and no later one has its weights yet.
    """
    blackwell.mbarrier.wait(slab.added, (blocks & 1) ^ 1)


@gluon.jit
def _write_output(SLAB: gl.constexpr, acc, sums, row_max, output, tile, sizes, PLAN: gl.constexpr):
    out, staging, lse = output
    WIDTH: gl.constexpr = staging.shape[4]
    top = tile.top + SLAB * ROWS
    rows = top + gl.arange(0, ROWS, row_max.type.layout)
    empty = (sums == 0) | (rows >= tile.queries)
    for each in gl.static_range(PLAN.out_chunks):
        values = _times_rows(read_columns(acc, each * WIDTH, WIDTH), gl.where(empty, 0.0, 1 / sums))
        # Past a sequence's queries Q may hold NaN, which no factor removes.
        values = gl.where(top + gluon_axes(values)[0] < tile.queries, values.to(out.dtype), 0.0)
        blackwell.tma.store_wait(0)
        matrix(staging, SLAB).store(values)
        blackwell.fence_async_shared()
        tma_store(out, [tile.batch, tile.head, top, each * WIDTH], staging.index(SLAB))
    if lse is not None:
        first = lse + (tile.batch * sizes.heads + tile.head).to(gl.int64) * sizes.q_len
        gl.store(first + rows, gl.where(empty, float("-inf"), (row_max + gl.log2(sums)) * LN_2), rows < sizes.q_len)


@gluon.jit
def attend(SLAB: gl.constexpr, slab, output, scale, sizes, q_lengths, kv_lengths, PLAN: gl.constexpr):
    """`output` is the descriptor, a staging buffer for each slab, and the log-sum-exp or None."""
    WIDTH: gl.constexpr = output[1].shape[4]
    zeros = gl.sum(zeros_like_columns(slab.scores.index(0), PLAN.schedule.block_n // PLAN.score_chunks), 1)
    position = 0
    for turn in range(schedule.own_tiles(sizes, PLAN.schedule)):
        tile = schedule.tile_at(turn, sizes, q_lengths, kv_lengths, PLAN.schedule)
        top = tile.top + SLAB * ROWS
        clear = schedule.unmasked_keys(tile, top, ROWS, sizes.window, PLAN.schedule)
        sums, row_max = zeros, zeros + NO_MAX
        for step in range(tile.steps):
            key = schedule.first_key(tile, step, PLAN.schedule)
            held = slab.scores.index(pipeline.wait(slab.stages, position))
            chunks = _visible_scores(held, key, tile, top, clear, sizes.window, PLAN)
            new_max, scales, moves = _next_max(chunks, row_max, scale, PLAN.lazy)
            rescale = gl.exp2(row_max - new_max)
            sums, row_max = _exponentiate(chunks, held, new_max, scales, sums * rescale, output[0].dtype), new_max
            _wait_for_acc(slab, position)
            if (step > 0) & moves:
                for each in gl.static_range(PLAN.out_chunks):
                    faded = _times_rows(read_columns(slab.acc, each * WIDTH, WIDTH), rescale)
                    write_columns(slab.acc, each * WIDTH, faded)
            pipeline.release(slab.stages, position)
            position += 1
        _wait_for_acc(slab, position)
        _write_output(SLAB, slab.acc, sums, true_max(row_max, scale), output, tile, sizes, PLAN)
    blackwell.tma.store_wait(0)


# Three warpgroups share 64K registers, and the loader and the MMA warp are in the third.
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
    """What the MMA warp and one softmax share: tensor memory, and its barriers."""

    scores: Any
    stages: Any
    acc: Any
    added: Any


@gluon.jit
def _slab(WIDTH: gl.constexpr, PLAN: gl.constexpr):
    of_scores: gl.constexpr = [PLAN.score_stages, ROWS, PLAN.schedule.block_n]
    of_total: gl.constexpr = [ROWS, WIDTH]
    return Slab(
        blackwell.allocate_tensor_memory(gl.float32, of_scores, clusters.accumulator_layout(1, of_scores[2])),
        tensor_memory.make_accumulator_ring(PLAN.score_stages),
        blackwell.allocate_tensor_memory(gl.float32, of_total, clusters.accumulator_layout(1, WIDTH)),
        pipeline.make_barriers(1, 1).index(0),
    )


@gluon.jit
def _produce(q, k, v, sizes, q_lengths, kv_lengths, PLAN: gl.constexpr):
    """In the order in which the MMA warp needs them."""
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
    """They overwrite probabilities whose product has only been started. The matrix unit takes its work in order."""
    k_stage, stage = pipeline.wait(k.stages, position), position % PLAN.score_stages
    for strip in gl.static_range(PLAN.strips):
        queries = matrix(q.buffers, q_slab * PLAN.strips + strip)
        keys = matrix(k.buffers, k_stage * PLAN.strips + strip).permute((1, 0))
        blackwell.tcgen05_mma(queries, keys, slab.scores.index(stage), use_acc=strip > 0)
    tensor_memory.publish_when_written(slab.stages, stage)
    if LAST_SLAB:
        tensor_memory.release_when_read(k.stages, k_stage, ())


@gluon.jit
def _start_values(slab, v, position, adds, LAST_SLAB: gl.constexpr, PLAN: gl.constexpr):
    """A softmax releases a tile's first probabilities after reading the last tile's accumulator, so that is free."""
    v_stage = pipeline.wait(v.stages, position)
    stage = pipeline.wait_empty(slab.stages, position + PLAN.score_stages)  # a lap on: until `position` is released
    probs = narrower_view(slab.scores.index(stage), v.source.dtype)
    blackwell.tcgen05_mma(probs, matrix(v.buffers, v_stage), slab.acc, use_acc=adds)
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
        q_stage = pipeline.wait(q.stages, turn)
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
def _run_role(ROLE: gl.constexpr, q, k, v, slabs, output, scale, sizes, q_lengths, kv_lengths, PLAN: gl.constexpr):
    if PLAN.slabs > ROLE:
        attend(ROLE, slabs[ROLE], output, scale, sizes, q_lengths, kv_lengths, PLAN)
    elif PLAN.slabs == ROLE:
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
    qs = Loader(q, buffers_for(q, Q_BLOCKS), tensor_memory.make_operand_ring(PLAN.q_stages))
    ks = Loader(k, buffers_for(k, PLAN.stages * PLAN.strips), tensor_memory.make_operand_ring(PLAN.stages))
    vs = Loader(v, buffers_for(v, PLAN.stages), tensor_memory.make_operand_ring(PLAN.stages))
    staging = buffers_for(out, PLAN.slabs)
    slabs = [_slab(v.block_type.shape[3], PLAN) for _ in (0, 1)[: PLAN.slabs]]
    blackwell.fence_async_shared()  # the copy engine must see the barriers initialised
    sizes = Sizes(batch, heads, group, q_len, kv_len, window, band)
    # One expression, as an assignment would turn the constants in the list into run-time values.
    gl.warp_specialize(
        [
            (_run_role, (role, qs, ks, vs, slabs, (out, staging, lse), scale, sizes, q_lengths, kv_lengths, PLAN))
            for role in (0, 1, 2, 3)[: PLAN.slabs + 2]
        ],
        (4,) * (PLAN.slabs - 1) + (1, 1),
        (_SOFTMAX_REGISTERS,) * (PLAN.slabs - 1) + (_WARP_REGISTERS, _WARP_REGISTERS),
    )
