"""Every implementation takes its softmax in base 2, as `exp2(fma(score, scale, -row_max))`.

`row_max` is the top score times the scale, rounded. The fused product is not rounded, so the top score's exponent is
that rounding error and not 0. It cancels in the division by the row's sum, but grows with the scores until `exp2`
overflows. Subtracting before scaling would cost an instruction for each score.

So a row whose top score is huge is scaled by the next power of two, which leaves nothing to round. Neighbouring
float32 scores are by then at least 8 apart in the exponent: only the top score and its ties count, with either scale.
"""

import triton
import triton.language as tl

LN_2 = tl.constexpr(0.6931471805599453)
# The maximum of a row that has seen no key. It is finite, so that the difference of two is no NaN.
NO_MAX = tl.constexpr(-3e38)
# Below this a scaled maximum is rounded by at most 4, for which float16 probabilities have room.
_HUGE = tl.constexpr(2.0**27)


@triton.jit
def _next_power_of_two(scale):
    bits = tl.cast(scale, tl.float32).to(tl.int32, bitcast=True)
    return ((bits + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def row_scales(highest, scale):
    """The scale for each row of a block, given its top score there.

    Scaled scores keep their order, so the blocks of a row need not agree: those that differ from the top one give 0.
    """
    exact = _next_power_of_two(scale)
    # 0 or 1, from one saturating instruction: a comparison and a selection would delay the whole row for longer.
    huge = tl.minimum(tl.maximum(tl.fma(tl.abs(highest), exact, -_HUGE), 0.0), 1.0)
    return tl.fma(huge, exact - scale, scale)


@triton.jit
def true_max(row_max, scale):
    """The maximum as `scale` itself would have made it, for the log-sum-exp."""
    return tl.where(tl.abs(row_max) < _HUGE, row_max, row_max * (scale / _next_power_of_two(scale)))


@triton.jit
def probabilities(scores, scales, row_max):
    """Triton's `-x` is a subtraction from 0, which takes an instruction. A product with -1 takes none."""
    return tl.exp2(tl.fma(scores, scales, row_max * -1.0))


@triton.jit
def tanh(x):
    """Near 0 by its series, since the difference there would lose the bits that a large cap needs."""
    square = tl.minimum(x * x, 1.0)
    far = 1.0 - 2.0 / (tl.exp2(tl.minimum(x * (2 / LN_2), 64.0)) + 1.0)
    return tl.where(square < 1 / 64, x * (1.0 + square * (square * (2 / 15) - 1 / 3)), far)
