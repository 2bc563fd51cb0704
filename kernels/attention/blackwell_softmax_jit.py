"""The Blackwell kernel's softmax, in base 2: one warpgroup, with a thread for each query.

It turns each block's scores into weights where they lie, rescales the total, and writes the output. Tensor memory is
read and written in chunks of columns.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell

from warptune.kernels.attention import schedule_jit as schedule
from warptune.kernels.attention.base_two import LN_2, NO_PEAK
from warptune.kernels.attention.feeds_jit import matrix
from warptune.kernels.parts import ring
from warptune.kernels.parts.compat import narrower_view, tma_store
from warptune.kernels.parts.staging import gluon_axes
from warptune.kernels.parts.tensor_memory import read_columns, write_columns, zeros_like_columns

ROWS = gl.constexpr(128)  # the lanes of tensor memory
_SLACK = gl.constexpr(8.0)  # a lazy peak may lag by so many doublings, which float16 has room for


@gluon.jit
def _times_rows(chunk, factors):
    return chunk * gl.convert_layout(factors, gl.SliceLayout(1, chunk.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _seen_scores(held, key, tile, top, clear, window, PLAN: gl.constexpr):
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
def _next_peak(chunks, peak, scale, LAZY: gl.constexpr):
    """Also whether it has moved. A lazy peak stays until some row of the slab has outgrown its own."""
    highest = gl.max(chunks[0], 1)
    for each in gl.static_range(1, len(chunks)):
        highest = gl.maximum(highest, gl.max(chunks[each], 1))
    risen = gl.maximum(peak, highest * scale)
    if LAZY:
        moves = gl.max((risen - peak > _SLACK).to(gl.int32), 0) > 0
        return gl.where(moves, risen, peak), moves
    else:
        return risen, True


@gluon.jit
def _weigh(chunks, held, peak, scale, sums, DTYPE: gl.constexpr):
    """Writes the weights over the scores, and adds them to each row's sum."""
    for each in gl.static_range(len(chunks)):
        weights = gl.exp2(chunks[each] * scale - peak[:, None])
        write_columns(narrower_view(held, DTYPE), each * weights.shape[1], weights.to(DTYPE))
        sums += gl.sum(weights, 1)
    return sums


@gluon.jit
def _wait_for_total(slab, blocks):
    """Until so many of this program's blocks have been added. A new barrier has passed the odd phase, for none.

    The parity is enough: all but the last were waited for before, and no later one has its weights yet.
    """
    blackwell.mbarrier.wait(slab.added, (blocks & 1) ^ 1)


@gluon.jit
def _write_output(SLAB: gl.constexpr, total, sums, peak, output, tile, sizes, PLAN: gl.constexpr):
    out, staging, lse = output
    WIDTH: gl.constexpr = staging.shape[4]
    top = tile.top + SLAB * ROWS
    rows = top + gl.arange(0, ROWS, peak.type.layout)
    empty = (sums == 0) | (rows >= tile.queries)
    for each in gl.static_range(PLAN.out_chunks):
        values = _times_rows(read_columns(total, each * WIDTH, WIDTH), gl.where(empty, 0.0, 1 / sums))
        # Past a sequence's queries Q may hold NaN, which no factor removes.
        values = gl.where(top + gluon_axes(values)[0] < tile.queries, values.to(out.dtype), 0.0)
        blackwell.tma.store_wait(0)
        matrix(staging, SLAB).store(values)
        blackwell.fence_async_shared()
        tma_store(out, [tile.batch, tile.head, top, each * WIDTH], staging.index(SLAB))
    if lse is not None:
        first = lse + (tile.batch * sizes.heads + tile.head).to(gl.int64) * sizes.q_len
        gl.store(first + rows, gl.where(empty, float("-inf"), (peak + gl.log2(sums)) * LN_2), rows < sizes.q_len)


@gluon.jit
def attend(SLAB: gl.constexpr, slab, output, scale, sizes, q_lengths, kv_lengths, PLAN: gl.constexpr):
    """`output` is the descriptor, a staging buffer for each slab, and the log-sum-exp or None."""
    WIDTH: gl.constexpr = output[1].shape[4]
    zeros = gl.sum(zeros_like_columns(slab.scores.index(0), PLAN.schedule.block_n // PLAN.score_chunks), 1)
    position = 0
    for turn in range(schedule.own_tiles(sizes, PLAN.schedule)):
        tile = schedule.tile_at(turn, sizes, q_lengths, kv_lengths, PLAN.schedule)
        top = tile.top + SLAB * ROWS
        clear = schedule.clear_keys(tile, top, ROWS, sizes.window, PLAN.schedule)
        sums, peak = zeros, zeros + NO_PEAK
        for step in range(tile.steps):
            key = schedule.first_key(tile, step, PLAN.schedule)
            held = slab.scores.index(ring.wait(slab.stages, position))
            chunks = _seen_scores(held, key, tile, top, clear, sizes.window, PLAN)
            new_peak, moves = _next_peak(chunks, peak, scale, PLAN.lazy)
            fade = gl.exp2(peak - new_peak)
            sums, peak = _weigh(chunks, held, new_peak, scale, sums * fade, output[0].dtype), new_peak
            _wait_for_total(slab, position)
            if (step > 0) & moves:
                for each in gl.static_range(PLAN.out_chunks):
                    faded = _times_rows(read_columns(slab.total, each * WIDTH, WIDTH), fade)
                    write_columns(slab.total, each * WIDTH, faded)
            ring.release(slab.stages, position)
            position += 1
        _wait_for_total(slab, position)
        _write_output(SLAB, slab.total, sums, peak, output, tile, sizes, PLAN)
    blackwell.tma.store_wait(0)
