"""Absmax quantisation in registers, with the bits that the classes of `scaled/formats` give in PyTorch."""

import triton
import triton.language as tl

from warptune.kernels.rowwise.common.conversions import INFINITY_BITS, absolute, bits, from_bits, larger

_SMALLEST_SCALE = tl.constexpr(2.0**-126)
# A float32 of this size counts halves in its last bits, so adding it rounds to one, with ties to even.
_ROUNDER, _ROUNDER_BITS = tl.constexpr(2.0**22), tl.constexpr(0x4A800000)


@triton.jit
def _over_constant(values, DIVISOR: tl.constexpr, PLAN: tl.constexpr):
    """PyTorch divides on a CPU. On a GPU it multiplies by the reciprocal."""
    return values / DIVISOR if PLAN.interpreted else values * (1.0 / DIVISOR)


@triton.jit
def _fma(a, b, c, PLAN: tl.constexpr):
    if PLAN.interpreted:  # Its own rounds the product.
        return (a.to(tl.float64) * b.to(tl.float64) + c).to(tl.float32)
    else:
        return tl.fma(a, b, c)


@triton.jit
def _rough_reciprocals(divisors, PLAN: tl.constexpr):
    """Within a last place."""
    if PLAN.has_ptx:
        CODE: tl.constexpr = "rcp.approx.ftz.f32 $0, $1;"
        return tl.inline_asm_elementwise(CODE, "=f,f", [divisors], tl.float32, is_pure=True, pack=1)
    else:
        return tl.div_rn(tl.full(divisors.shape, 1.0, tl.float32), divisors)


@triton.jit
def _bounded(divisors):
    """An infinity would meet its reciprocal, zero, in a product."""
    return tl.minimum(divisors, 2.0**127, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _quotients(values, divisors, PLAN: tl.constexpr):
    """Correctly rounded, in four instructions for each value where a division takes ten and a branch.

    With a refined reciprocal, one correction by the remainder is enough (Markstein's division). Tiny divisors are
    scaled up so that the remainder is no subnormal, and the signs are arranged so that a zero keeps its own.
    """
    if PLAN.interpreted:  # Even in float64 its multiply-add would round twice.
        return values / divisors
    else:
        boost = tl.where(divisors < 2.0**-60, 2.0**64, 1.0)
        bounded, minus_reciprocals = _bounded(divisors * boost), _rough_reciprocals(divisors * -boost, PLAN)
        if PLAN.has_ptx:
            minus_reciprocals = tl.fma(minus_reciprocals, tl.fma(minus_reciprocals, bounded, 1.0), minus_reciprocals)
        minus_values = values * -boost
        estimates = minus_values * minus_reciprocals
        return tl.fma(tl.fma(estimates, bounded, minus_values), minus_reciprocals, estimates)


@triton.jit
def close_quotients(values, divisors, PLAN: tl.constexpr):
    """In two instructions, by a reciprocal in two parts. Before it is rounded, a quotient is good to 44 bits.

    That gives the codes of a true division if the values or the divisors have few bits, as such quotients keep further
    than that from where a code changes. The first part is rounded down: a negative second one would turn -0 into 0.
    """
    high = _rough_reciprocals(divisors, PLAN) * (1 - 2.0**-22)
    low = _fma(high, _bounded(divisors) * -1.0, 1.0, PLAN) * high
    return _fma(values, high, values * low, PLAN)


@triton.jit
def over_scales(values, tensor_scale, block_scales, PLAN: tl.constexpr):
    """NVFP4's two divisions. The first is by a reciprocal in two parts too, and both of these are correctly rounded.

    It then rounds as a true division does next to every number of 7 bits, which a midpoint times a block's scale is.
    """
    boost = tl.where(tensor_scale > 1.0, 2.0**64, 1.0)  # for a second part that is no subnormal
    divisor = tensor_scale * tl.where(tensor_scale > 1.0, 2.0**-64, 1.0)
    high = _quotients(tl.full(divisor.shape, 1.0, tl.float32), divisor, PLAN)
    low = _quotients(_fma(high, divisor * -1.0, 1.0, PLAN), divisor, PLAN)
    return close_quotients(_fma(values, high, values * low, PLAN), block_scales * boost, PLAN)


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
def _eights(values):
    """From [rows, blocks, values]: a tensor for each place in a run of eight."""
    even, odd = values.reshape(values.shape[0], values.shape[1], values.shape[2] // 8, 2, 2, 2).split()
    at0, at4 = even.split()[0].split()
    at1, at5 = odd.split()[0].split()
    at2, at6 = even.split()[1].split()
    at3, at7 = odd.split()[1].split()
    return at0, at1, at2, at3, at4, at5, at6, at7


@triton.jit
def _least(a, b, c, PLAN: tl.constexpr):
    if PLAN.has_ptx:  # Side by side, the two become one instruction.
        CODE: tl.constexpr = "{.reg .s32 t; min.s32 t, $1, $2; min.s32 $0, t, $3;}"
        return tl.inline_asm_elementwise(CODE, "=r,r,r,r", [bits(a), bits(b), bits(c)], tl.int32, is_pure=True, pack=1)
    else:
        return tl.minimum(tl.minimum(bits(a), bits(b)), bits(c))


@triton.jit
def _e2m1(values, magnitudes, factors, is_finite, PLAN: tl.constexpr):
    """Eight to a word: the signs of `values`, and `magnitudes * factors`. The factors are powers of two.

    A code is the least of three lines in the magnitude, each of them rounded once. The rounders' bits are added up with
    the codes, and taken off at the end. A word lies in one block, so what NaN carries into it stays there.
    """
    steep, flat = magnitudes * factors + _ROUNDER, magnitudes * (factors * 0.25) + (_ROUNDER + 2.0)
    codes = _least(steep, magnitudes * (factors * 0.5) + (_ROUNDER + 1.0), flat, PLAN)
    if PLAN.scale != "e8m0":  # which is rounded up
        codes = tl.minimum(codes, _ROUNDER_BITS + 7)
    signed, codes = _eights(values.to(tl.uint32, bitcast=True)), _eights(codes.to(tl.uint32))
    signs, words = signed[7] >> 28, codes[7]
    for place in tl.static_range(6, -1, -1):  # a funnel shift and a multiply-add
        signs, words = signs << 4 | signed[place] >> 28, words * 16 + codes[place]
    words = tl.where(is_finite[:, :, None], words - _ROUNDER_BITS * 0x11111111 % 2**32 | signs & 0x88888888, 0)
    if PLAN.alignment < 8:  # Rows may end inside a word, so these are bytes.
        words = (words[:, :, :, None] >> tl.arange(0, 4) * 8).to(tl.uint8)
    return words


@triton.jit
def finite_part(magnitudes):
    return tl.where(bits(magnitudes) < INFINITY_BITS, magnitudes, 0.0)


@triton.jit
def tensor_scale_of(largest, PLAN: tl.constexpr):
    return tl.maximum(_over_constant(_over_constant(largest, PLAN.largest, PLAN), 448.0, PLAN), _SMALLEST_SCALE)


@triton.jit
def encoded(blocks, amax, tensor_scale, PLAN: tl.constexpr):
    """From [rows, blocks, values] and each block's largest magnitude: rows of bytes or words, and the scales."""
    exact = _over_constant(amax, PLAN.largest, PLAN)
    is_finite = bits(exact) < INFINITY_BITS
    if PLAN.scale == "fp32":
        scales = larger(exact, _SMALLEST_SCALE)
        if PLAN.fused == "none":
            data = _e4m3(_quotients(blocks, scales[:, :, None], PLAN), PLAN)
        else:  # These have 16 bits. With scales past 2¹⁰⁰ a tie may go either way, as their own last place may.
            data = _e4m3(close_quotients(blocks, scales[:, :, None], PLAN), PLAN)
    elif PLAN.scale == "e8m0":
        exponents = tl.where(bits(exact) > 1 << 22, (bits(exact) + 0x7FFFFF) >> 23, 0)
        scales, factors = tl.where(is_finite, exponents, 255).to(tl.uint8), from_bits((254 - exponents) << 23)
        if PLAN.element == "e4m3":
            data = _e4m3(blocks * from_bits(tl.where(is_finite, bits(factors), 0x7FFFFFFF))[:, :, None], PLAN)
        else:
            data = _e2m1(blocks, absolute(blocks, PLAN), factors[:, :, None], is_finite, PLAN)
    else:
        of_tensor = tl.full((1, 1), 1.0, tl.float32) * tensor_scale
        codes, divisors = _nearest_e4m3(tl.maximum(_quotients(exact, of_tensor, PLAN), 2.0**-9))
        scales = tl.where(is_finite, codes, 0x7F).to(tl.uint8)
        scaled = over_scales(blocks, of_tensor[:, :, None], divisors[:, :, None], PLAN)
        data = _e2m1(blocks, tl.abs(scaled), 1.0, is_finite, PLAN)
    return data.reshape(PLAN.block_m, data.numel // PLAN.block_m), scales
