"""A consumer warpgroup of the Hopper attention: 64 rows of each tile, from the scores to the output.

Its blocks form one stream. Each step starts a block's scores together with the block before's product with V, even
where that ends another tile. The consumers start theirs in turn, so one's softmax runs under the others' `wgmma`s.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warptune.kernels.attention.common.tile_scheduler import visible_keys
from warptune.kernels.attention.hopper import epilogue, ptx, softmax
from warptune.kernels.attention.hopper.plan import (
    Context,
    address_of,
    advanced,
    query_and_head,
    read_tile,
    release,
    swizzled,
    wait_full,
)

_FIRST_TURN = gl.constexpr(8)  # the named barrier of the first consumer. Triton uses the lowest few
_FIRST_WARP = gl.constexpr(4)  # after the producer's warpgroup


@gluon.jit
def _query(context, tile, row):
    """Of one of the warp's 16 rows."""
    return tile.top + query_and_head(context, 16 * context.warp + row)[0]


@gluon.jit
def _take_turn(context, PLAN: gl.constexpr):
    if PLAN.ping_pong:
        ptx.sync_named(_FIRST_TURN + (context.warp >> 2))


@gluon.jit
def _pass_turn(context, PLAN: gl.constexpr):
    if PLAN.ping_pong:
        following = (context.warp >> 2) + 1
        ptx.arrive_named(_FIRST_TURN + gl.where(following == PLAN.consumers, 0, following))


@gluon.jit
def _operand(position, RING: gl.constexpr):
    return address_of(position, RING) >> 4


@gluon.jit
def _queries(context, turn, PLAN: gl.constexpr):
    """The left operand of the tile's scores. From registers, `wgmma` reads a third less of shared memory."""
    if PLAN.hold_q:
        STEPS: gl.constexpr = PLAN.q.swizzle // 32  # in a strip
        lane, stage, held = ptx.thread() & 31, address_of(turn, PLAN.q), ()
        for step in gl.static_range(PLAN.depth):
            inside = swizzled(16 * context.warp + (lane & 15), step % STEPS * 2 + (lane >> 4), PLAN.q)
            held += ptx.load_operand(stage + step // STEPS * PLAN.q.rows * PLAN.q.swizzle + inside)
        return held
    else:
        return (_operand(turn, PLAN.q) + (context.warp >> 2) * (64 * PLAN.q.swizzle // 16),)


@gluon.jit
def _start_scores(queries, position, block, PLAN: gl.constexpr):
    """A `block` is where in its stage it starts, and its keys. None is a whole one."""
    if block is None:
        return ptx.start_scores(queries, _operand(position, PLAN.k), None, PLAN)
    else:
        return ptx.start_scores(queries, _operand(position, PLAN.k) + block[0], block[1], PLAN)


@gluon.jit
def _start_output(acc, probs, position, block, PLAN: gl.constexpr):
    return ptx.start_output(acc, probs, _operand(position, PLAN.v) + block[0], block[1], PLAN)


@gluon.jit
def _finished(product, position, LATER: gl.constexpr, RING: gl.constexpr):
    product = ptx.finish(product, LATER)
    release(position, RING)
    return product


@gluon.jit
def _products(context, queries, acc, probs, position, block, next_block, PLAN: gl.constexpr):
    """The next block's scores, and the output with this block's share. Nothing may hold up the `wgmma`s in a turn."""
    following = advanced(position, PLAN.k)
    wait_full(position, PLAN.v)
    wait_full(following, PLAN.k)
    _take_turn(context, PLAN)
    if PLAN.scores_first:
        scores = _start_scores(queries, following, next_block, PLAN)
        acc = _start_output(acc, probs, position, block, PLAN)
        _pass_turn(context, PLAN)
        scores = _finished(scores, following, 1, PLAN.k)
        acc = _finished(acc, position, 0, PLAN.v)
    else:
        acc = _start_output(acc, probs, position, block, PLAN)
        scores = _start_scores(queries, following, next_block, PLAN)
        _pass_turn(context, PLAN)
        acc = _finished(acc, position, 1, PLAN.v)
        scores = _finished(scores, following, 0, PLAN.k)
    return scores, acc


@gluon.jit
def _first_block(context, turn, PLAN: gl.constexpr):
    """It takes what is left over of the tile's keys, and of those only what this consumer's last row sees."""
    tile = read_tile(turn)
    bottom = tile.top + query_and_head(context, 16 * (context.warp | 3) + 15)[0]
    _, end = visible_keys(bottom, tile.queries, tile.keys, context.window, PLAN.schedule)
    count = gl.minimum(gl.maximum(end - tile.key, 1), tile.width) + (ptx.GRAIN - 1) & -ptx.GRAIN
    return ptx.uniform((PLAN.k.rows - tile.width) * (PLAN.k.swizzle // 16)), ptx.uniform(count)


@gluon.jit
def _open_steps(context, tile, PLAN: gl.constexpr):
    """The range of the tile's steps in which all of this warp's rows see every key."""
    BLOCK: gl.constexpr = PLAN.schedule.block_n
    top, bottom = _query(context, tile, 0), _query(context, tile, 15)
    first, _ = visible_keys(bottom, tile.queries, tile.keys, context.window, PLAN.schedule)
    _, end = visible_keys(top, tile.queries, tile.keys, context.window, PLAN.schedule)
    above = gl.where(end < tile.key + tile.width, gl.cdiv(tile.key + BLOCK - end, BLOCK), 0)
    return ptx.uniform(above), ptx.uniform((tile.key + BLOCK - first) // BLOCK)


@gluon.jit
def _hidden(scores, limits, FIRST: gl.constexpr, BELOW: gl.constexpr):
    kept = ()
    for index in gl.static_range(len(scores)):
        limit = limits[index // 2 % 2]
        seen = limit <= FIRST + index // 4 * 8 + index % 2 if BELOW else limit > FIRST + index // 4 * 8 + index % 2
        kept += (gl.where(seen, scores[index], float("-inf")),)
    return kept


@gluon.jit
def _masked(context, scores, turn, step, count, BELOW: gl.constexpr, PLAN: gl.constexpr):
    """Without the keys that lie below, or else above, those that each row sees."""
    tile, limits, kept = read_tile(turn), (), ()
    key = tile.key - step * PLAN.schedule.block_n + 2 * (ptx.thread() & 3)
    for row in gl.static_range(2):
        query = _query(context, tile, (ptx.thread() & 31) // 4 + 8 * row)
        limits += (
            visible_keys(query, tile.queries, tile.keys, context.window, PLAN.schedule)[0 if BELOW else 1] - key,
        )
    for first in gl.static_range(0, 2 * len(scores), ptx.GRAIN):
        part = scores[first // 2 : (first + ptx.GRAIN) // 2]
        cuts = limits[1] > first if BELOW else (limits[0] < first + ptx.GRAIN - 6) & (first < count)  # type: ignore[misc]
        if ptx.any_lane(cuts):
            part = _hidden(part, limits, first, BELOW)
        kept += part
    return kept


@gluon.jit
def _visible(context, scores, turn, step, count, open_steps, PLAN: gl.constexpr):
    """Each side of the mask takes two instructions a score, so it is applied only where it cuts the warp's rows."""
    if context.gain is not None:
        scores = softmax.capped(scores, context.gain)
    if (step < open_steps[0]) | (step >= open_steps[1]):
        if (PLAN.schedule.causal or PLAN.schedule.windowed) and step < open_steps[0]:
            scores = _masked(context, scores, turn, step, count, False, PLAN)
        if step >= open_steps[1]:
            scores = _masked(context, scores, turn, step, count, True, PLAN)
    return scores


@gluon.jit
def _begin_tile(context, scores, turn, steps, count, PLAN: gl.constexpr):
    """From the first block's scores to its weights."""
    if PLAN.hold_q or steps == 1:
        release(turn, PLAN.q)
    open_steps = _open_steps(context, read_tile(turn), PLAN)
    scores = _visible(context, scores, turn, 0, count, open_steps, PLAN)
    weights, rows = softmax.start(scores, count, context.scale, PLAN)
    return weights, rows, open_steps


@gluon.jit
def _await_tile(turn, PLAN: gl.constexpr):
    """Its steps, or 0 after the last."""
    wait_full(turn, PLAN.q)
    return ptx.uniform(read_tile(turn).steps)


@gluon.jit
def _attend(context, output, steps, PLAN: gl.constexpr):
    turn, position = steps * 0, steps * 0
    queries, block = _queries(context, turn, PLAN), _first_block(context, turn, PLAN)
    wait_full(position, PLAN.k)
    _take_turn(context, PLAN)
    scores = _start_scores(queries, position, block, PLAN)
    _pass_turn(context, PLAN)
    scores = _finished(scores, position, 0, PLAN.k)
    probs, rows, open_steps = _begin_tile(context, scores, turn, steps, block[1], PLAN)
    while steps > 0:
        acc = ptx.zeros((PLAN.width + 15) // 16 * 8 + 4 * (PLAN.ones > 0))
        for step in range(1, steps):
            later, acc = _products(context, queries, acc, probs, position, block, None, PLAN)
            block, position = (gl.cast(0, gl.int32), gl.cast(PLAN.k.rows, gl.int32)), advanced(position, PLAN.k)
            if not PLAN.hold_q and step == steps - 1:
                release(turn, PLAN.q)
            later = _visible(context, later, turn, step, PLAN.k.rows, open_steps, PLAN)
            probs, rows, acc = softmax.update(later, rows, acc, context.scale, PLAN)
        ended, steps = rows, _await_tile(turn + 1, PLAN)
        if steps > 0:
            queries, next_block = _queries(context, turn + 1, PLAN), _first_block(context, turn + 1, PLAN)
            first, acc = _products(context, queries, acc, probs, position, block, next_block, PLAN)
            probs, rows, open_steps = _begin_tile(context, first, turn + 1, steps, next_block[1], PLAN)
            block = next_block
        else:
            wait_full(position, PLAN.v)
            acc = _finished(_start_output(acc, probs, position, block, PLAN), position, 0, PLAN.v)
        epilogue.write(context, output, acc, ended, turn, PLAN)
        turn, position = turn + 1, advanced(position, PLAN.k)


@gluon.jit
def consume(output, packing, window, gain, scale, PLAN: gl.constexpr):
    context = Context(ptx.warp() - _FIRST_WARP, packing[0], packing[1], packing[2], window, gain, scale)
    if context.warp >> 2 == PLAN.consumers - 1:
        _pass_turn(context, PLAN)
    steps = _await_tile(0, PLAN)
    if steps > 0:
        _attend(context, output, steps, PLAN)
