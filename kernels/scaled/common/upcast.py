"""Upcasts FP8, FP4 and their scale factors to bfloat16, for targets with no MMA instruction that takes them.

A narrow float's bits, moved into a bfloat16's fields, mean the same but for the exponent's bias, subnormals included.
`REAL` is the type to compute in: bfloat16, or float32 in the interpreter, which has no bfloat16 arithmetic.
"""

import triton
import triton.language as tl


@triton.jit
def _from_bfloat16_bits(bits, REAL: tl.constexpr):
    if REAL == tl.float32:
        return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return bits.to(tl.bfloat16, bitcast=True)


@triton.jit
def as_bfloat16(values):
    """By the bits, as the interpreter's own conversion gets subnormals wrong."""
    if values.dtype == tl.float32:
        values = (values.to(tl.uint32, bitcast=True) >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True)
    return values


@triton.jit
def _rebias(bits, BIAS: tl.constexpr, REAL: tl.constexpr):
    return _from_bfloat16_bits(bits, REAL) * _from_bfloat16_bits(tl.full((1, 1), (254 - BIAS) << 7, tl.uint16), REAL)


@triton.jit
def e4m3(codes, REAL: tl.constexpr):
    """`codes` are bytes, or fp8 where the target converts that itself."""
    if codes.dtype == tl.uint8:
        # Widening a signed byte copies its sign into the top bit.
        bits = (codes.to(tl.int8, bitcast=True).to(tl.int16).to(tl.uint16, bitcast=True) << 4) & 0x87F0
        return _rebias(tl.where((codes & 0x7F) == 0x7F, bits | 0x7F80, bits), 7, REAL)
    else:
        return codes.to(tl.float32).to(REAL)  # the direct conversion does not assemble for sm_89


@triton.jit
def e2m1(pairs, HIGH: tl.constexpr, REAL: tl.constexpr):
    """Each byte's high or low four bits."""
    codes = (pairs >> 4 if HIGH else pairs & 0xF).to(tl.uint16)
    # The product makes two copies: one with the sign in its place, and one with the magnitude in its place.
    return _rebias((codes * 0x1040) & 0x81C0, 1, REAL)


@triton.jit
def e8m0(codes, REAL: tl.constexpr):
    bits = codes.to(tl.uint16) << 7
    # The mantissa's top bit makes byte 0 the subnormal 2**-127, and byte 255 NaN.
    return _from_bfloat16_bits(tl.where((codes == 0) | (codes == 255), bits | 0x40, bits), REAL)


@triton.jit
def apply_scales(values, scales):
    """Exact, as no format's value and scale together have more than bfloat16's eight bits."""
    ROWS: tl.constexpr = values.shape[0]
    blocks = values.reshape(ROWS, scales.shape[1], values.shape[1] // scales.shape[1])
    return (blocks * scales[:, :, None]).reshape(ROWS, values.shape[1])


@triton.jit
def load_tensor_scale(tensor_scales, expert):
    """Both tensor scales' product. It is left for the accumulator, as it would cost the values their exactness."""
    a_scale, a_stride, b_scale, b_stride = tensor_scales
    return tl.load(a_scale + expert * a_stride) * tl.load(b_scale + expert * b_stride)
