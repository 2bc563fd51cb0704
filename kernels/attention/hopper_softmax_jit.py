"""The running softmax of one consumer, in base 2, on scores that lie in registers as `wgmma` left them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_WHILE_NEGATIVE = gl.constexpr(
    "{ .reg .pred p; again: setp.lt.f32 p, $0, 0.0; setp.lt.or.f32 p, $1, 0.0, p; vote.sync.any.pred p, p, -1; "
    "@p nanosleep.u32 1; @p bra.uni again; }"
)


@gluon.jit
def lane_sums(weights):
    """Each row's sum, still spread over the four threads that hold the row. They are added once, at the tile's end."""
    return gl.sum(gl.sum(weights.reshape(weights.shape[0], weights.shape[1] // 8, 4, 2), 3), 1)


@gluon.jit
def weighed(scores, peak, scale):
    """The weights, the new peak, and the factor by which all that came before fades."""
    # In two rounds, as one long chain of maxima would wait for each link.
    highest = gl.max(gl.max(scores.reshape(scores.shape[0], scores.shape[1] // 16, 16), 1), 1)
    new_peak = gl.maximum(peak, gl.convert_layout(highest, peak.type.layout) * scale)
    return gl.exp2(scores * scale - new_peak[:, None]), new_peak, gl.exp2(peak - new_peak)


@gluon.jit
def finished_first(sums):
    """The same sums. ptxas would wait for a running product before it began the softmax, but moves nothing across a
    loop. This one needs all of the softmax, and never repeats, since no sum is negative."""
    return gl.inline_asm_elementwise(_WHILE_NEGATIVE, "=f,=f,0,1", [sums], gl.float32, is_pure=False, pack=2)


@gluon.jit
def times_rows(matrix, factors):
    return matrix * gl.convert_layout(factors, gl.SliceLayout(1, matrix.type.layout))[:, None]
