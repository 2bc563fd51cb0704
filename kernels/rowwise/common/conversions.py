"""Conversions and reductions that give the same bits on a GPU and in the interpreter.

The interpreter truncates to bfloat16, gets its subnormals wrong, and ignores NaN in a maximum.
"""

import triton
import triton.language as tl

INFINITY_BITS = tl.constexpr(0x7F800000)


@triton.jit
def bits(values):
    return values.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(words):
    return words.to(tl.float32, bitcast=True)


@triton.jit
def widened(values, PLAN: tl.constexpr):
    if PLAN.interpreted and values.dtype == tl.bfloat16:
        return from_bits(values.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    elif PLAN.has_ptx and values.dtype == tl.bfloat16:  # The compiler takes three instructions for a pair.
        CODE: tl.constexpr = "shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;"
        return tl.inline_asm_elementwise(CODE, "=r,=r,r", [values], tl.float32, is_pure=True, pack=2)
    else:
        return values.to(tl.float32)


@triton.jit
def narrowed(values, DTYPE: tl.constexpr, PLAN: tl.constexpr):
    if PLAN.interpreted and DTYPE == tl.bfloat16:
        nearest = (bits(values) + 0x7FFF + (bits(values) >> 16 & 1)) >> 16
        return tl.where(values == values, nearest, 0x7FC0).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return values.to(DTYPE)


@triton.jit
def rounded(values, DTYPE: tl.constexpr, PLAN: tl.constexpr):
    """To the nearest value of `DTYPE`, and still in float32."""
    if PLAN.has_ptx and DTYPE == tl.bfloat16:  # Converting a single value runs at a quarter of this rate.
        CODE: tl.constexpr = "cvt.rn.bf16x2.f32 $0, $1, 0f00000000;"
        return tl.inline_asm_elementwise(CODE, "=r,r", [values], tl.float32, is_pure=True, pack=1)
    else:
        return widened(narrowed(values, DTYPE, PLAN), PLAN)


@triton.jit
def absolute(values, PLAN: tl.constexpr):
    if PLAN.has_ptx:  # After `widened`, the compiler's is a mask. This one costs nothing: it modifies an operand.
        return tl.inline_asm_elementwise("abs.f32 $0, $1;", "=f,f", [values], tl.float32, is_pure=True, pack=1)
    else:
        return tl.abs(values)


@triton.jit
def larger(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def absmax(values, PLAN: tl.constexpr):
    """Along the last axis. NaN wins."""
    AXIS: tl.constexpr = len(values.shape) - 1
    if PLAN.interpreted:
        return from_bits(tl.max(bits(tl.abs(values)), AXIS))
    else:
        return tl.reduce(absolute(values, PLAN), AXIS, larger)
