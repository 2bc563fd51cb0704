"""The online softmax of a thread's share of two rows. Its main loop takes no maximum, and seldom rescales.

A row's weights are `exp2(score * scale - shift)`, and the shift is the top scaled score of its first block. Floating
point is as exact for large weights as for small ones, so a later block just tries that shift. Only where a weight nears
the end of its type's range does the warp take the block again, with that row's shift moved and its output rescaled.
This is FlashAttention-4's lazy rescaling, with the test moved from the scores to the weights. A row's shift never
depends on another row, so neither do its bits.

The top weight is then no longer exactly 1, and its rounding would double the error. So the output is divided by the
sum of the weights as they were rounded. The log-sum-exp needs the sum before rounding.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from warptune.kernels.attention.common.softmax import NO_MAX, row_scales
from warptune.kernels.attention.hopper import ptx

_PART = gl.constexpr(ptx.GRAIN.value // 2)  # a thread's registers for so many keys
_LARGEST_BF16 = gl.constexpr(2.0**32)  # weight. float32 sums then still have room for values up to 1e20
_LARGEST_F16 = gl.constexpr(2.0**15)


class Rows(NamedTuple):
    """`scales` and `shifts` are pairs. `totals` are this thread's sums: the pair after rounding, and the pair before.

    Those that the epilogue does not read are not compiled.
    """

    scales: Any
    shifts: Any
    totals: Any


@gluon.jit
def _combined(matrix, ROW: gl.constexpr, ADDS: gl.constexpr):
    """The sum or the maximum of the thread's part of a row. Two chains, so that no link waits for the last."""
    even, odd = matrix[2 * ROW], matrix[2 * ROW + 1]
    for index in gl.static_range(4 + 2 * ROW, len(matrix), 4):
        if ADDS:
            even, odd = even + matrix[index], odd + matrix[index + 1]
        else:
            even, odd = gl.maximum(even, matrix[index]), gl.maximum(odd, matrix[index + 1])
    return even + odd if ADDS else gl.maximum(even, odd)


@gluon.jit
def _of_row(highest):
    highest = gl.maximum(highest, ptx.exchanged(highest, 1))
    return gl.maximum(highest, ptx.exchanged(highest, 2))


@gluon.jit
def times_rows(matrix, factors):
    products = ()
    for index in gl.static_range(len(matrix)):
        products += (matrix[index] * factors[index // 2 % 2],)
    return products


@gluon.jit
def capped(scores, gain):
    """Hopper's tanh is good to 16 bits."""
    return [ptx.tanh(score * gain) for score in scores]


@gluon.jit
def _weights(scores, scales, shifts, PLAN: gl.constexpr):
    """Rounded, and their `totals`. Triton's `-x` is a subtraction, which takes an instruction. A product does not."""
    weights, offsets = (), (shifts[0] * -1.0, shifts[1] * -1.0)
    for index in gl.static_range(len(scores)):
        weights += (gl.exp2(gl.fma(scores[index], scales[index // 2 % 2], offsets[index // 2 % 2])),)
    pairs = ptx.rounded(weights, PLAN.element)
    after = ptx.zeros(4) if PLAN.ones else ptx.widened(pairs, PLAN.element)
    before = weights if PLAN.lse else ptx.zeros(4)
    return pairs, [_combined(before if total > 1 else after, total % 2, True) for total in (0, 1, 2, 3)]


@gluon.jit
def _added(totals, sums):
    return [totals[index] + sums[index] for index in (0, 1, 2, 3)]


@gluon.jit
def start(scores, count, scale, PLAN: gl.constexpr):
    """The weights of a tile's first block, of which only `count` keys are used, and its rows."""
    tops = [_combined(scores[:_PART], row, False) for row in (0, 1)]
    for first in gl.static_range(_PART, len(scores), _PART):
        if count > 2 * first:
            tops = [gl.maximum(tops[row], _combined(scores[first : first + _PART], row, False)) for row in (0, 1)]
    tops = [_of_row(top) for top in tops]
    scales = [row_scales(top, scale) for top in tops]
    shifts = [gl.maximum(tops[row] * scales[row], NO_MAX) for row in (0, 1)]
    weights, totals = _weights(scores[:_PART], scales, shifts, PLAN)
    for first in gl.static_range(_PART, len(scores), _PART):
        part = scores[first : first + _PART]
        pairs = [zero.to(gl.int32) for zero in ptx.zeros(len(part) // 2)]
        if count > 2 * first:
            pairs, sums = _weights(part, scales, shifts, PLAN)
            totals = _added(totals, sums)
        weights += pairs
    return weights, Rows(scales, shifts, totals)


@gluon.jit
def _moved(rows, scores, moves, scale):
    """The rows, those that move at their top score, and the factors for all that came before."""
    tops = [_of_row(_combined(scores, row, False)) for row in (0, 1)]
    scales = [gl.where(moves[row], row_scales(tops[row], scale), rows.scales[row]) for row in (0, 1)]
    shifts = [gl.where(moves[row], tops[row] * scales[row], rows.shifts[row]) for row in (0, 1)]
    factors = [gl.exp2(rows.shifts[row] - shifts[row]) for row in (0, 1)]
    return Rows(scales, shifts, [rows.totals[index] * factors[index % 2] for index in (0, 1, 2, 3)]), factors


@gluon.jit
def _peak(weights, ROW: gl.constexpr, PLAN: gl.constexpr):
    """The thread's largest in the row. None is negative, so their bits are in order. Hopper compares six at once."""
    pair = weights[ROW]
    for index in gl.static_range(2 + ROW, len(weights), 2):
        pair = ptx.larger_halves(pair, weights[index])
    low, high = ptx.widened((pair,), PLAN.element)
    return gl.maximum(low, high)


@gluon.jit
def update(scores, rows, acc, scale, PLAN: gl.constexpr):
    """The block's weights, and the rows and the output that go with them."""
    LARGEST: gl.constexpr = _LARGEST_BF16 if PLAN.element == "bf16" else _LARGEST_F16
    weights, sums = _weights(scores, rows.scales, rows.shifts, PLAN)
    peaks = [_peak(weights, row, PLAN) if PLAN.ones else sums[row] for row in (0, 1)]
    if ptx.any_lane(gl.maximum(peaks[0], peaks[1]) > LARGEST):
        rows, factors = _moved(rows, scores, [_of_row(peak) > LARGEST for peak in peaks], scale)
        acc = times_rows(acc, factors)
        weights, sums = _weights(scores, rows.scales, rows.shifts, PLAN)
    return weights, Rows(rows.scales, rows.shifts, _added(rows.totals, sums)), acc
