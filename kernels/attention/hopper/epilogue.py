"""The end of a tile in the Hopper attention. Each thread stores its own registers, so no shared memory is needed."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warptune.kernels.attention.common.softmax import LN_2, NO_MAX, true_max
from warptune.kernels.attention.hopper import ptx
from warptune.kernels.attention.hopper.plan import query_and_head, read_tile
from warptune.kernels.attention.hopper.softmax import times_rows


class Output(NamedTuple):
    """`strides` count 8 elements of `out`: for a tile's `place`, a head and a query. `rows` are those of one `place`.

    With splits, `partials` has the `slots` of the merging kernel's `Results`: their sums, maxima and totals in turn.
    """

    out: Any
    strides: Any
    lse: Any
    sinks: Any
    partials: Any
    slots: Any
    splits: Any
    heads: Any
    group: Any
    q_len: Any


class Row(NamedTuple):
    """One of a thread's two. It is `real` unless it pads its sequence. `factor` makes its output of its sums."""

    query: Any
    head: Any
    stored: Any
    real: Any
    shift: Any
    total: Any
    factor: Any


@gluon.jit
def _over_lanes(total):
    total += ptx.exchanged(total, 1)
    return total + ptx.exchanged(total, 2)


@gluon.jit
def _row(context, output, tile, acc, rows, ROW: gl.constexpr, PLAN: gl.constexpr):
    total = acc[PLAN.width // 2 + 2 * ROW] if PLAN.ones else _over_lanes(rows.totals[ROW])
    unrounded = _over_lanes(rows.totals[2 + ROW]) if PLAN.lse else total
    shift, kept = true_max(rows.shifts[ROW], context.scale), gl.cast(1.0, gl.float32)
    query, head = query_and_head(context, 16 * context.warp + (ptx.thread() & 31) // 4 + 8 * ROW)
    stored = (query < context.tile_queries) & (tile.top + query < tile.stored)
    query, head = tile.top + query, tile.head + head
    if output.sinks is not None:
        sink = gl.where(tile.split == 0, gl.load(output.sinks + head) / LN_2, float("-inf"))
        sink = gl.where(sink > -NO_MAX, -NO_MAX, sink)  # a minimum would drop NaN
        kept, shift = gl.exp2(gl.minimum(shift - sink, 0.0)), gl.maximum(shift, sink)
        total, unrounded = total * kept + gl.exp2(sink - shift), unrounded * kept + gl.exp2(sink - shift)
    real = query < tile.queries
    seen = real & (total != 0)
    factor = gl.where(seen, kept * ptx.reciprocal(total), 0.0)
    return Row(query, head, stored, real, gl.where(real, shift, NO_MAX), gl.where(real, unrounded, 0.0), factor)


@gluon.jit
def _first_row(output, tile, head, PER_TOKEN, PLAN: gl.constexpr):
    """Of the sequence in a dense tensor that has all rows of a head together, or of a group of heads from `head`."""
    if PLAN.packed:
        return head.to(gl.int64) * output.q_len + tile.place.to(gl.int64) * PER_TOKEN
    else:
        return (tile.place * output.heads + head).to(gl.int64) * output.q_len


@gluon.jit
def _destination(output, tile, row, PLAN: gl.constexpr):
    """Also stores the row's log-sum-exp."""
    if output.lse is not None:
        lse = gl.where(row.total == 0, float("-inf"), (row.shift + gl.log2(row.total)) * LN_2)
        at = output.lse + _first_row(output, tile, row.head, 1, PLAN) + row.query
        ptx.store(at, (lse,), row.stored & (ptx.thread() & 3 == 0))
    at = tile.place.to(gl.int64) * output.strides[0] + row.head.to(gl.int64) * output.strides[1]
    return output.out + 8 * (at + row.query.to(gl.int64) * output.strides[2])


@gluon.jit
def _write_output(output, tile, acc, upper, lower, PLAN: gl.constexpr):
    """Neighbouring lanes swap halves, so that each stores 8 bytes and a row's four fill a whole sector."""
    lane = ptx.thread()
    odd, column = lane & 1 == 1, (lane & 1) * 8 + (lane & 2) * 2
    pointers = _destination(output, tile, upper, PLAN) + column, _destination(output, tile, lower, PLAN) + column
    pairs = ptx.rounded(times_rows(acc[: len(acc) // 8 * 8], (upper.factor, lower.factor)), PLAN.element)
    for first in gl.static_range(0, len(pairs), 4):
        for row in gl.static_range(2):
            left, right, stored = pairs[first + row], pairs[first + 2 + row], (upper.stored, lower.stored)[row]
            given = ptx.exchanged(gl.where(odd, left, right), 1)
            words = gl.where(odd, given, left), gl.where(odd, right, given)
            if PLAN.padded:  # there Q may hold NaN, which no factor removes
                words = [gl.where((upper.real, lower.real)[row], word, 0) for word in words]
            ptx.store(pointers[row] + 4 * first, words, stored & ~odd if 4 * first + 16 > PLAN.width else stored)


@gluon.jit
def _write_split(output, tile, acc, row, ROW: gl.constexpr, PLAN: gl.constexpr):
    """`partials` has the output's type, so that it can stand in where there are none: two elements make a float."""
    inside, lane = row.head % output.group, ptx.thread() & 3
    slot = _first_row(output, tile, row.head - inside, output.group, PLAN) + row.query * output.group + inside
    slot = slot * output.splits + tile.split
    maxima = output.partials + 2 * (output.slots.to(gl.int64) * PLAN.width + slot)
    ptx.store(maxima, (row.shift,), row.stored & (lane == 0))
    ptx.store(maxima + 2 * output.slots.to(gl.int64), (row.total,), row.stored & (lane == 0))
    sums, factor = output.partials + 2 * (slot * PLAN.width + 2 * lane), row.factor * row.total
    for first in gl.static_range(2 * ROW, PLAN.width // 2, 4):
        pair = acc[first] * factor, acc[first + 1] * factor
        if PLAN.padded:
            pair = [gl.where(row.real, value, 0.0) for value in pair]
        ptx.store(sums + first // 4 * 16, pair, row.stored)


@gluon.jit
def write(context, output, acc, rows, turn, PLAN: gl.constexpr):
    tile = read_tile(turn)
    upper, lower = _row(context, output, tile, acc, rows, 0, PLAN), _row(context, output, tile, acc, rows, 1, PLAN)
    if output.splits == 1:
        _write_output(output, tile, acc, upper, lower, PLAN)
    else:
        _write_split(output, tile, acc, upper, 0, PLAN)
        _write_split(output, tile, acc, lower, 1, PLAN)
