"""The PTX that reads a thread's share of a K tile of weights, and decodes it into `wgmma`'s left fragments.

Every instruction works on both halves of a register. All is exact but the product with the scale, which rounds once.
What a group's registers have in common is written out for each, and ptxas keeps one copy.

A thread has two rows, 0 and 8. Row `r` has its codes in `w{r}_0` to `w{r}_3`, its scales in `s{r}_0` and `s{r}_1`, and
its zero points in `z{r}`. `codes`, `scales` and `zeros` are the thread's addresses, and the fragments go to `a`.
"""

from dataclasses import dataclass

from triton.experimental import gluon

from warptune.kernels.common.constants import Constants
from warptune.kernels.scaled.formats.packed import MIDDLE, ROW_BYTES

REGISTERS = ".reg .b32 codes, scales, zeros, w0_<4>, w8_<4>, s0_<2>, s8_<2>, z0, z8, a<32>, t, u, c; .reg .b16 h<2>;"
_ROWS = 0, 8
_AND_OR = 0xEA  # (a & b) | c, as `lop3` spells it
_BF16_4, _BF16_32, _BF16_128, _BF16_2_TO_127 = 0x4080, 0x4200, 0x4300, 0x7F00
_BF16_MINUS_QUARTER, _BF16_MINUS_2 = 0xBE80, 0xC000
_F16_64, _F16_1024 = 0x5400, 0x6400


@dataclass(frozen=True)
class Decoding(Constants):
    """In a stage the codes of `height` rows come first, then their scales, then their zero points."""

    element: str  # the activations', as PTX names it
    scale: str  # the same, or "e8m0", which goes with E2M1 codes
    groups: int  # in a K tile
    zero_points: bool
    height: int


@gluon.constexpr_function
def _both(half):
    return half << 16 | half


@gluon.constexpr_function
def scale_bytes(how):
    """Of a row in a K tile."""
    return how.groups * (1 if how.scale == "e8m0" else 2)


@gluon.constexpr_function
def _load_row(how, row):
    """A thread's share of the row that is so many below its first."""
    yield f"ld.shared.v4.b32 {{w{row}_0, w{row}_1, w{row}_2, w{row}_3}}, [codes + {row * ROW_BYTES}];"
    size, scales = scale_bytes(how), f"[scales + {how.height * ROW_BYTES + row * scale_bytes(how)}]"
    if size == 8:
        yield f"ld.shared.v2.b32 {{s{row}_0, s{row}_1}}, {scales};"
    else:
        yield f"ld.shared.u{8 * size} s{row}_0, {scales};"
    if how.zero_points:
        yield f"ld.shared.u{8 * how.groups} z{row}, [zeros + {how.height * (ROW_BYTES + size) + row * how.groups}];"


@gluon.constexpr_function
def _convert_scales(how, row):
    """Brings the row's scales to pairs of the activations' type."""
    for pair in reversed(range((how.groups + 1) // 2)):
        scales = f"s{row}_{pair}"
        if how.scale == "e8m0":
            yield f"prmt.b32 {scales}, s{row}_0, 0, {0x4140 + 0x0202 * pair}; shl.b32 {scales}, {scales}, 7;"
            # Byte 0 is the subnormal 2**-127. Byte 255 is infinite so far, and zero times that is its NaN.
            yield f"mov.b32 c, {_both(0x0040)}; max.bf16x2 {scales}, {scales}, c;"
            yield f"mov.b32 c, 0; fma.rn.bf16x2 {scales}, {scales}, c, {scales};"
        if how.element == "f16" and how.scale != "f16":
            yield f"shl.b32 t, {scales}, 16; and.b32 c, {scales}, {0xFFFF0000}; cvt.rn.f16x2.f32 {scales}, c, t;"
        elif how.element == "bf16" and how.scale == "f16":
            yield f"mov.b32 {{h0, h1}}, {scales}; cvt.f32.f16 t, h0; cvt.f32.f16 c, h1;"
            yield f"cvt.rn.bf16x2.f32 {scales}, c, t;"


@gluon.constexpr_function
def load_rows(how):
    for part in _load_row, _convert_scales:
        for row in _ROWS:
            yield from part(how, row)


@gluon.constexpr_function
def _scaled(how, out, scales, group):
    yield f"mov.b32 {{h0, h1}}, {scales}; mov.b32 c, {{h{group % 2}, h{group % 2}}};"
    yield f"mul.rn.{how.element}x2 {out}, {out}, c;"


@gluon.constexpr_function
def _zero_point(how, row, group, power, shift):
    """Into `c`: the group's, so many bits up in the mantissa of a power of two."""
    selector = 0x4040 + 0x0101 * group  # its byte, under one of the other operand, twice
    if not how.zero_points:
        yield f"mov.b32 c, {_both(power | MIDDLE << shift)};"
    elif shift:
        yield f"prmt.b32 c, z{row}, 0, {selector}; mad.lo.u32 c, c, {1 << shift}, {_both(power)};"
    else:
        yield f"prmt.b32 c, z{row}, {power >> 8}, {selector};"


@gluon.constexpr_function
def _int4(how, row, group, shift, out):
    """A nibble in the mantissa of a power of two is that power plus the code. The same of the zero point is taken off.

    A byte's upper nibble needs no shift. float16 has room for it, under a power 16 times smaller. In bfloat16 it
    reaches the exponent, but alone it is the code times 2**-129, as the subnormals are spaced like the first normals.
    That is brought to a quarter of the difference, and the scale is quadrupled, which overflows only from 2**126.
    """
    scales = f"s{row}_{group // 2}"
    if how.element == "bf16" and shift:
        yield f"and.b32 {out}, t, {_both(15 << shift)};"
        if how.zero_points:
            yield from _zero_point(how, row, group, _BF16_128, 0)
            yield f"mov.b32 t, {_both(_BF16_MINUS_QUARTER)}; mov.b32 u, {_both(_BF16_32)}; fma.rn.bf16x2 c, c, t, u;"
        else:
            yield f"mov.b32 c, {_both(_BF16_MINUS_2)};"
        yield f"mov.b32 t, {_both(_BF16_2_TO_127)}; fma.rn.bf16x2 {out}, {out}, t, c;"
        yield f"mov.b32 t, {_both(_BF16_4)}; mul.rn.bf16x2 t, t, {scales};"
        yield from _scaled(how, out, "t", group)
    else:
        power = _BF16_128 if how.element == "bf16" else _F16_64 if shift else _F16_1024
        yield from _zero_point(how, row, group, power, shift)
        yield f"lop3.b32 {out}, t, {_both(15 << shift)}, {_both(power)}, {_AND_OR};"
        yield f"sub.rn.{how.element}x2 {out}, {out}, c;"
        yield from _scaled(how, out, scales, group)


@gluon.constexpr_function
def _e2m1(how, row, group, shift, out):
    """The product makes two copies of a nibble: one with the sign in its place, and one with the magnitude in its.

    There the bits mean the same but for the exponent's bias, subnormals included.
    """
    magnitude, rebias = (6, 0x7E80) if how.element == "bf16" else (9, 0x7400)
    yield f"and.b32 t, t, {_both(15 << shift)};"
    if how.element == "bf16":
        yield f"mul.lo.u32 t, t, {(1 << 12 | 1 << magnitude) >> shift};"
    else:  # the copies overlap in a bit, so a sum would carry
        yield f"shl.b32 c, t, {12 - shift}; shl.b32 t, t, {magnitude - shift};"
        yield f"lop3.b32 t, c, {_both(0x8000)}, t, {_AND_OR};"
    yield f"and.b32 {out}, t, {_both(0x8000 | 7 << magnitude)};"
    yield f"mov.b32 c, {_both(rebias)}; mul.rn.{how.element}x2 {out}, {out}, c;"
    yield from _scaled(how, out, f"s{row}_{group // 2}", group)


@gluon.constexpr_function
def decode_fragment(how, step):
    """The four registers of one `wgmma`: both rows of the lower nibbles of some bytes, then of the upper ones."""
    word, decode = step // 2, _e2m1 if how.scale == "e8m0" else _int4
    for register in range(4):
        row = _ROWS[register % 2]
        yield f"shr.u32 t, w{row}_{word}, {8 * (step % 2)};"
        yield from decode(how, row, word * how.groups // 4, 4 * (register // 2), f"a{4 * step + register}")
