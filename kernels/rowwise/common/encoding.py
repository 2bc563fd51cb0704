"""Absmax quantisation in registers, with the bits that the classes of `scaled/formats` give in PyTorch."""

import triton
import triton.language as tl

from warptune.kernels.rowwise.common.conversions import INFINITY_BITS, bits, from_bits, larger

_SMALLEST_SCALE = tl.constexpr(2.0**-126)
# A float32 of this size has no fraction, so adding it rounds to an integer, with ties to even.
_ROUNDER = tl.constexpr(2.0**23)
# Four bytes from eight values and their codes: each sign, and then each code, is shifted into one word. The last step
# takes off the rounders' exponents, which came in with the codes.
_PACK_E2M1 = tl.constexpr(
    "{.reg .b32 w; mov.b32 w, 0;"
    + "".join(f"shf.l.wrap.b32 w, ${at}, w, 1; mad.lo.u32 w, w, 8, ${at + 8};" for at in (8, 4, 7, 3, 6, 2, 5, 1))
    + "sub.u32 w, w, 0xFB000000; and.b32 $0, w, $17;}"
)
_PACK_OPERANDS = tl.constexpr("=r" + ",r" * 17)


@triton.jit
def _over_constant(values, DIVISOR: tl.constexpr, PLAN: tl.constexpr):
    """PyTorch divides on a CPU. On a GPU it multiplies by the reciprocal."""
    return values / DIVISOR if PLAN.interpreted else values * (1.0 / DIVISOR)


@triton.jit
def _quotients(values, divisors, BOOSTS: tl.constexpr, PLAN: tl.constexpr):
    """Correctly rounded, in three instructions for each value where a division takes ten and a branch.

    With a refined reciprocal, one correction by the remainder is enough (Markstein's division). The signs are arranged
    so that a zero keeps its own. `BOOSTS` takes a fourth to scale up divisors whose remainders would be subnormal.
    """
    if PLAN.interpreted:  # It has no fused multiply-add.
        return values / divisors
    else:
        boost = tl.where(divisors < 2.0**-60, 2.0**64, 1.0) if BOOSTS else 1.0
        boosted = divisors * boost
        finite = tl.minimum(boosted, 2.0**127, propagate_nan=tl.PropagateNan.ALL)  # for no zero times infinity
        if PLAN.has_ptx:
            CODE: tl.constexpr = "rcp.approx.ftz.f32 $0, $1;"
            rough = tl.inline_asm_elementwise(CODE, "=f,f", [finite * -1.0], tl.float32, is_pure=True, pack=1)
            minus_reciprocals = tl.fma(rough, tl.fma(rough, finite, 1.0), rough)
        else:
            minus_reciprocals = tl.div_rn(tl.full(boosted.shape, -1.0, tl.float32), boosted)
        minus_values = values * -boost
        estimates = minus_values * minus_reciprocals
        return tl.fma(tl.fma(estimates, finite, minus_values), minus_reciprocals, estimates)


@triton.jit
def _nearest_e4m3(magnitudes):
    """The codes and their values."""
    clamped = tl.where(magnitudes < 448.0, magnitudes, 448.0)
    binade = tl.maximum(bits(clamped) & INFINITY_BITS, (127 - 6) << 23)
    rounder = from_bits(binade + (20 << 23))
    rounded = clamped + rounder
    codes = bits(rounded) - bits(rounder) + (binade >> 20) - ((127 - 6) << 3)
    return tl.where(magnitudes == magnitudes, codes, 0x7F), rounded - rounder


@triton.jit
def _e4m3(values, PLAN: tl.constexpr):
    if PLAN.has_ptx:  # Before sm_90, Triton converts through float16, which rounds twice.
        return values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        codes, _ = _nearest_e4m3(tl.abs(values))
        return (codes | (bits(values) >> 24 & 0x80)).to(tl.uint8)


@triton.jit
def _pairs(values):
    return values.reshape(values.shape[0], values.shape[1], values.shape[2] // 2, 2).split()


@triton.jit
def _e2m1(values, is_finite, PLAN: tl.constexpr):
    """Two to a byte. The code is the least of three lines in the magnitude, each of them rounded once."""
    size = tl.abs(values)
    if PLAN.scale != "e8m0":  # which is rounded up
        size = tl.minimum(size, 6.0)
    codes = tl.minimum(size * 2.0 + _ROUNDER, tl.minimum(size + (_ROUNDER + 2.0), size * 0.5 + (_ROUNDER + 4.0)))
    kept = tl.where(is_finite, -1, 0)
    if PLAN.has_ptx:
        operands = _pairs(values) + _pairs(codes) + (kept.to(tl.int8),)
        return tl.inline_asm_elementwise(_PACK_E2M1, _PACK_OPERANDS, operands, tl.uint8, is_pure=True, pack=4)
    else:
        low, high = _pairs(bits(codes) | (bits(values) >> 28 & 8))
        return ((low + high * 16) & kept).to(tl.uint8)


@triton.jit
def finite_part(magnitudes):
    return tl.where(bits(magnitudes) < INFINITY_BITS, magnitudes, 0.0)


@triton.jit
def tensor_scale_of(largest, PLAN: tl.constexpr):
    return tl.maximum(_over_constant(_over_constant(largest, PLAN.largest, PLAN), 448.0, PLAN), _SMALLEST_SCALE)


@triton.jit
def encoded(blocks, amax, tensor_scale, PLAN: tl.constexpr):
    """From [rows, blocks, values] and each block's largest magnitude: the data as [rows, bytes], and the scales."""
    exact = _over_constant(amax, PLAN.largest, PLAN)
    is_finite = bits(exact) < INFINITY_BITS
    BOOSTS: tl.constexpr = PLAN.fused == "none"  # A fused value's own last place is less certain than its quotient's.
    if PLAN.scale == "fp32":
        scales = larger(exact, _SMALLEST_SCALE)
        scaled = _quotients(blocks, scales[:, :, None], BOOSTS, PLAN)
    elif PLAN.scale == "e8m0":
        exponents = tl.where(bits(exact) > 1 << 22, (bits(exact) + 0x7FFFFF) >> 23, 0)
        scales = tl.where(is_finite, exponents, 255).to(tl.uint8)
        scaled = blocks * from_bits(tl.where(is_finite, (254 - exponents) << 23, 0x7FFFFFFF))[:, :, None]
    else:
        of_tensor = tl.full((1, 1), 1.0, tl.float32) * tensor_scale
        codes, divisors = _nearest_e4m3(tl.maximum(_quotients(exact, of_tensor, True, PLAN), 2.0**-9))
        scales = tl.where(is_finite, codes, 0x7F).to(tl.uint8)
        scaled = _quotients(_quotients(blocks, of_tensor[:, :, None], BOOSTS, PLAN), divisors[:, :, None], False, PLAN)
    data = _e4m3(scaled, PLAN) if PLAN.element == "e4m3" else _e2m1(scaled, is_finite[:, :, None], PLAN)
    return data.reshape(data.shape[0], data.shape[1] * data.shape[2]), scales
