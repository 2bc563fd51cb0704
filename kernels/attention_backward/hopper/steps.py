"""What a consumer does with one stage of the streamed side. A step takes its sums, and returns them with more added.

Every step has the held tile's rows down its scores, so P and dS feed the next products from registers.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from warptune.kernels.attention.common.softmax import probabilities
from warptune.kernels.attention_backward.common.softmax import capped_probabilities
from warptune.kernels.attention_backward.hopper.loads import matrix
from warptune.kernels.common import pipeline
from warptune.kernels.common.epilogue import gluon_axes

ROWS = gl.constexpr(64)
_TANH = gl.constexpr("tanh.approx.f32 $0, $1;")


class Block(NamedTuple):
    """Rows of one side in shared memory: Q and dO, or K and V. `lse` and `delta` are the queries' on either side."""

    first: Any
    second: Any
    lse: Any
    delta: Any


class Softmax(NamedTuple):
    """A consumer's first row sees `seeing` columns from `first`. `keys` of its rows, or of the columns, are real."""

    factor: Any
    cap: Any
    first: Any
    seeing: Any
    keys: Any


class Pooled(NamedTuple):
    """For dQ: both consumers' dS and its ring, and a piece for each consumer with a ring of its own."""

    d_scores: Any
    written: Any
    pieces: Any
    staged: Any


class Handover(NamedTuple):
    """dS's weights, on their way from one consumer to the other."""

    weights: Any
    written: Any


@gluon.jit
def zeros(COLUMNS: gl.constexpr):
    return gl.zeros([ROWS, COLUMNS], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, COLUMNS, 16]))


@gluon.jit
def _start(a, b):
    return hopper.warpgroup_mma(a, b, zeros(b.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def _start_by_rows(a, b):
    return _start(a, b.permute((1, 0)))


@gluon.jit
def _add(total, a, b):
    return hopper.warpgroup_mma(a, b, total, is_async=True)


@gluon.jit
def _rounded(values, like, PLAN: gl.constexpr):
    """In pairs by hand. Triton rounds each on its own, and ptxas may then spend as much again on packing."""
    return gl.inline_asm_elementwise(PLAN.rounding, "=r,f,f", [values], like.dtype, is_pure=True, pack=2)


@gluon.jit
def _operand(values, right):
    return gl.convert_layout(values, gl.DotOperandLayout(0, zeros(right.shape[1]).type.layout, 2))


@gluon.jit
def _in_register_order(piece):
    """64 by 64, so that a warp writes 512 bytes in a row."""
    return piece.reshape(4, 2, 8, 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(16, 256)


@gluon.jit
def held_tile(held, stage, position):
    """At an address that seems to change. Else each `wgmma`'s descriptor would be hoisted, and spilled."""
    stage += gl.inline_asm_elementwise("shr.u32 $0, $1, 31;", "=r,r", [position], gl.int32, is_pure=True, pack=1)
    return matrix(held.first, stage), matrix(held.second, stage)


@gluon.jit
def _queries(streamed, statistics, stage, PART: gl.constexpr):
    # Hidden from LLVM, which would give each load of a statistic an induction variable of its own.
    stage = gl.inline_asm_elementwise("", "=r,0", [stage], gl.int32, is_pure=True, pack=1)
    q, d_out = matrix(streamed.first, stage), matrix(streamed.second, stage)
    lse, delta = statistics.index(2 * stage), statistics.index(2 * stage + 1)
    return Block(
        q.slice(PART * ROWS, ROWS), d_out.slice(PART * ROWS, ROWS),
        lse.slice(PART * ROWS, ROWS), delta.slice(PART * ROWS, ROWS),
    )  # fmt: skip


@gluon.jit
def _for_columns(statistic):
    return statistic.load(gl.SliceLayout(0, zeros(ROWS).type.layout))[None, :]


@gluon.jit
def _masked(values, first, softmax, FILL: gl.constexpr, PLAN: gl.constexpr):
    """It takes three instructions a score, so it is applied only where it cuts the block."""
    rows, columns = gluon_axes(values)
    if PLAN.holds_queries:
        is_cut = gl.minimum(first + softmax.seeing, softmax.keys) < values.shape[1]
    else:
        is_cut = (first + softmax.seeing < ROWS) | (softmax.keys < ROWS)
    if is_cut | (first + ROWS - 1 > 0):
        if PLAN.holds_queries:
            counts = gl.maximum(gl.minimum(softmax.keys - first - rows, softmax.seeing), 0)
        else:
            counts = gl.where(rows < softmax.keys, softmax.seeing, 0)
        # Only these bits of a column differ between threads. The rest is then a constant, and takes no register.
        after = (columns & 6) - rows - first + (columns & ~6)
        values = gl.where(after.to(gl.uint32) < counts.to(gl.uint32), values, FILL)
    return values


@gluon.jit
def _softmax(scores, lse, first, softmax, PLAN: gl.constexpr):
    """P, and the weights that turn dP - delta into dS."""
    if softmax.cap is None:
        # Masked last, as ptxas would else wait for the running product before it began on the exponentials.
        probs = _masked(probabilities(scores, softmax.factor, lse), first, softmax, 0.0, PLAN)
        return probs, probs
    else:
        capped = gl.inline_asm_elementwise(_TANH, "=f,f", [scores * softmax.factor], gl.float32, is_pure=True, pack=1)
        return capped_probabilities(_masked(capped, first, softmax, float("-inf"), PLAN), softmax.cap, lse)


@gluon.jit
def _probabilities(pending, LATER: gl.constexpr, block, softmax, PART: gl.constexpr, PLAN: gl.constexpr):
    """Of transposed scores, with P as an operand. So many products were started after theirs."""
    lse, scores = _for_columns(block.lse), hopper.warpgroup_mma_wait(LATER, deps=[pending])
    probs, weights = _softmax(scores, lse, softmax.first - PART * ROWS, softmax, PLAN)
    return _operand(_rounded(probs, block.first, PLAN), block.second), weights


@gluon.jit
def _d_scores(d_probs, weights, block, PLAN: gl.constexpr):
    return _rounded(weights * (d_probs - _for_columns(block.delta)), block.first, PLAN)


@gluon.jit
def _pool(WHO: gl.constexpr, d_scores, pooled, position, PART: gl.constexpr):
    if pooled is not None:
        if PART == 0:
            pipeline.wait_empty(pooled.written, position)
        buffer = pooled.d_scores.index(position % 2)
        buffer.slice(WHO * ROWS, ROWS).slice(PART * ROWS, ROWS, 1).store(d_scores)
        if buffer.shape[1] == (PART + 1) * ROWS:
            hopper.fence_async_shared()
            hopper.mbarrier.arrive(pooled.written.full.index(position % 2))


@gluon.jit
def start_dq(WHO: gl.constexpr, keys, pooled, position):
    """The consumer's piece: half of the columns, or of the queries where the head is 64 wide."""
    d_scores = pooled.d_scores.index(pipeline.wait(pooled.written, position))
    if keys.shape[1] > ROWS:
        return _start(d_scores.permute((1, 0)), keys.slice(WHO * ROWS, ROWS, 1))
    else:
        return _start(d_scores.slice(WHO * ROWS, ROWS, 1).permute((1, 0)), keys)


@gluon.jit
def stage_dq(WHO: gl.constexpr, piece, pooled, position):
    pipeline.release(pooled.written, position)
    pipeline.wait_empty(pooled.staged[WHO], position)
    pooled.pieces[WHO].store(_in_register_order(piece))
    hopper.fence_async_shared()
    hopper.mbarrier.arrive(pooled.staged[WHO].full.index(0))


@gluon.jit
def own_rows(WHO: gl.constexpr, tile, IN_REGISTERS: gl.constexpr):
    first, second = tile[0].slice(WHO * ROWS, ROWS), tile[1].slice(WHO * ROWS, ROWS)
    if IN_REGISTERS:
        layout: gl.constexpr = gl.DotOperandLayout(0, zeros(ROWS).type.layout, 2)
        return first.load(layout), second.load(layout)
    else:
        return first, second


@gluon.jit
def keys_step(WHO: gl.constexpr, sums, tile, kept, shared, position, softmax, FIRST: gl.constexpr, PLAN: gl.constexpr):
    """dK and dV of 64 keys, and a piece of dQ. Each piece of arithmetic follows a product that does not need it.

    With `late_dq` the piece is the step's before, and the `FIRST` step of a tile has none.
    """
    LAST: gl.constexpr = PLAN.streamed // ROWS - 1  # of the stage's blocks, which are two where the head is 64 wide
    LAG: gl.constexpr = 1 if PLAN.late_dq else 0
    HAS_DQ: gl.constexpr = PLAN.fused and not FIRST
    POOLS_LAST: gl.constexpr = PLAN.late_dq and LAST == 0  # after dK has been started
    dk, dv = sums
    keys, values = own_rows(WHO, tile, False) if kept is None else kept
    stage = pipeline.wait(shared.streamed.ring, position)
    block = _queries(shared.streamed, shared.statistics, stage, LAST)
    if LAST == 0:
        pending_scores, pending_d_probs = _start_by_rows(keys, block.first), _start_by_rows(values, block.second)
    else:
        early = _queries(shared.streamed, shared.statistics, stage, 0)
        pending_scores, pending_d_probs = _start_by_rows(keys, early.first), _start_by_rows(values, early.second)
        early_probs, weights = _probabilities(pending_scores, 1, early, softmax, 0, PLAN)
        pending_scores = _start_by_rows(keys, block.first)
        d_scores = _d_scores(hopper.warpgroup_mma_wait(1, deps=[pending_d_probs]), weights, early, PLAN)
        pending_d_probs, early_operand = _start_by_rows(values, block.second), _operand(d_scores, early.first)
        dv, dk = _add(dv, early_probs, early.second), _add(dk, early_operand, early.first)
        _pool(WHO, d_scores, shared.between, position, 0)
    probs, weights = _probabilities(pending_scores, 1 + 2 * LAST, block, softmax, LAST, PLAN)
    if LAST == 0:
        d_probs = hopper.warpgroup_mma_wait(0, deps=[pending_d_probs])
    else:
        d_probs, dk, dv, _, _ = hopper.warpgroup_mma_wait(0, deps=[pending_d_probs, dk, dv, early_probs, early_operand])
    d_scores, dv = _d_scores(d_probs, weights, block, PLAN), _add(dv, probs, block.second)
    if not PLAN.late_dq:
        _pool(WHO, d_scores, shared.between, position, LAST)
    if HAS_DQ:
        pending_dq = start_dq(WHO, tile[0], shared.between, position - LAG)
    if PLAN.late_dq and not POOLS_LAST:
        _pool(WHO, d_scores, shared.between, position, LAST)
    operand = _operand(d_scores, block.first)
    dk = _add(dk, operand, block.first)
    if POOLS_LAST:
        _pool(WHO, d_scores, shared.between, position, LAST)
    if HAS_DQ:
        stage_dq(WHO, hopper.warpgroup_mma_wait(1, deps=[pending_dq]), shared.between, position - LAG)
    dk, dv, _, _ = hopper.warpgroup_mma_wait(0, deps=[dk, dv, probs, operand])
    pipeline.release(shared.streamed.ring, position)
    return dk, dv


@gluon.jit
def wide_step(WHO: gl.constexpr, sums, tile, shared, position, softmax, PLAN: gl.constexpr):
    """A wide head's sums do not fit one consumer. So both have the same keys: 0 makes dS and dK, and 1 P and dV."""
    handover, stage = shared.between, pipeline.wait(shared.streamed.ring, position)
    block = _queries(shared.streamed, shared.statistics, stage, 0)
    if WHO == 0:
        d_probs = hopper.warpgroup_mma_wait(0, deps=[_start_by_rows(tile[1], block.second)])
        buffer = handover.weights.index(pipeline.wait(handover.written, position))
        weights = buffer.load(_in_register_order(d_probs).type.layout)
        weights = weights.reshape(8, 4, 8, 4, 2, 2).permute(1, 4, 2, 0, 3, 5).reshape(ROWS, ROWS)
        weights = gl.convert_layout(weights, d_probs.type.layout, assert_trivial=True)
        operand = _operand(_d_scores(d_probs, weights, block, PLAN), block.first)
        pending = _add(sums[0], operand, block.first)
        pipeline.release(handover.written, position)
    else:
        operand, weights = _probabilities(_start_by_rows(tile[0], block.first), 0, block, softmax, 0, PLAN)
        pending = _add(sums[0], operand, block.second)
        slot = pipeline.wait_empty(handover.written, position)
        handover.weights.index(slot).store(_in_register_order(weights))
        hopper.mbarrier.arrive(handover.written.full.index(slot))
    total, _ = hopper.warpgroup_mma_wait(0, deps=[pending, operand])
    pipeline.release(shared.streamed.ring, position)
    return (total,)


@gluon.jit
def row_statistics(WHO: gl.constexpr, statistics, stage, COLUMNS: gl.constexpr):
    layout: gl.constexpr = gl.SliceLayout(1, zeros(COLUMNS).type.layout)
    return [statistics.index(2 * stage + which).slice(WHO * ROWS, ROWS).load(layout)[:, None] for which in (0, 1)]


@gluon.jit
def queries_step(WHO: gl.constexpr, sums, tile, kept, shared, position, softmax, PLAN: gl.constexpr):
    """dQ of 64 queries, whose statistics are `kept`."""
    q, d_out = own_rows(WHO, tile, False)
    stage = pipeline.wait(shared.streamed.ring, position)
    keys, values = matrix(shared.streamed.first, stage), matrix(shared.streamed.second, stage)
    pending_scores, pending_d_probs = _start_by_rows(q, keys), _start_by_rows(d_out, values)
    _, weights = _softmax(hopper.warpgroup_mma_wait(1, deps=[pending_scores]), kept[0], softmax.first, softmax, PLAN)
    d_probs = hopper.warpgroup_mma_wait(0, deps=[pending_d_probs])
    operand = _operand(_rounded(weights * (d_probs - kept[1]), keys, PLAN), keys)
    dq, _ = hopper.warpgroup_mma_wait(0, deps=[_add(sums[0], operand, keys), operand])
    pipeline.release(shared.streamed.ring, position)
    return (dq,)
