"""The running softmax of one consumer, in base 2, on scores that lie in registers as `wgmma` left them."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_SLACK = gl.constexpr(3.0)  # a lazy peak may lag by so many doublings, which the weights' exponents have room for
_WHILE_NEGATIVE = gl.constexpr(
    "{ .reg .pred p; again: setp.lt.f32 p, $0, 0.0; setp.lt.or.f32 p, $1, 0.0, p; vote.sync.any.pred p, p, -1; "
    "@p nanosleep.u32 1; @p bra.uni again; }"
)


@gluon.jit
def lane_sums(weights):
    """Each row's sum, still spread over the four threads that hold the row. They are added once, at the tile's end."""
    return gl.sum(gl.sum(weights.reshape(weights.shape[0], weights.shape[1] // 8, 4, 2), 3), 1)


@gluon.jit
def weighed(scores, peak, scale, LAZY: gl.constexpr):
    """The weights, the new peak, and the factor by which all that came before fades."""
    # In two rounds, as one long chain of maxima would wait for each link.
    highest = gl.max(gl.max(scores.reshape(scores.shape[0], scores.shape[1] // 16, 16), 1), 1)
    new_peak = gl.maximum(peak, gl.convert_layout(highest, peak.type.layout) * scale)
    if LAZY:
        new_peak = gl.where(new_peak - peak > _SLACK, new_peak, peak)
    return gl.exp2(scores * scale - new_peak[:, None]), new_peak, gl.exp2(peak - new_peak)


@gluon.jit
def finished_first(sums):
    """The same sums. ptxas would wait for a running product before it began the softmax, but moves nothing across a
    loop. This one needs all of the softmax, and never repeats, since no sum is negative."""
    return gl.inline_asm_elementwise(_WHILE_NEGATIVE, "=f,=f,0,1", [sums], gl.float32, is_pure=False, pack=2)


@gluon.jit
def times_rows(matrix, factors):
    return matrix * gl.convert_layout(factors, gl.SliceLayout(1, matrix.type.layout))[:, None]


@gluon.constexpr_function
def _fading_code(count):
    """Operands: the results, the same registers as inputs, then a factor for each. The first and third differ."""
    changed = f"setp.neu.f32 p, ${2 * count}, 1.0; setp.neu.or.f32 p, ${2 * count + 2}, 1.0, p;"
    products = " ".join(f"mul.f32 ${at}, ${at}, ${2 * count + at};" for at in range(count))
    return f"{{ .reg .pred p; {changed} vote.sync.any.pred p, p, -1; @!p bra.uni same; {products} same: }}"


@gluon.constexpr_function
def _fading_operands(count):
    return ",".join(["=f"] * count + [str(at) for at in range(count)] + ["f"] * count)


@gluon.jit
def faded(total, fade, LAZY: gl.constexpr):
    """A lazy peak seldom moves, and a warp skips the products unless one of its rows needs them."""
    if LAZY:
        COUNT: gl.constexpr = total.shape[1] // 2
        factors = gl.convert_layout(fade, gl.SliceLayout(1, total.type.layout))[:, None]
        return gl.inline_asm_elementwise(
            _fading_code(COUNT), _fading_operands(COUNT), [total, factors], gl.float32, is_pure=False, pack=COUNT
        )
    else:
        return times_rows(total, fade)
