"""The rotary embedding in plain Triton. A program turns some heads, of the queries or of the keys."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from warptune.kernels.common.constants import Constants
from warptune.kernels.common.dependent_launch import let_later_start, wait_for_earlier
from warptune.kernels.rowwise.common.conversions import narrowed, widened


@dataclass(frozen=True)
class Plan(Constants):
    heads: int
    kv_heads: int
    half: int  # of a head
    lanes: int  # the power of two that covers it
    second_angles: int  # where the tables have the second half's angles
    block_heads: int
    inverse: bool
    interpreted: bool
    has_ptx: bool = False  # for `widened`, whose pairs a narrow head would not fill


class Heads(NamedTuple):
    """[batch, heads, length, dim], with an output in dense [batch, length, heads, dim] and a norm's weight or None."""

    out: Any
    weight: Any
    source: Any
    batch_stride: Any
    head_stride: Any
    token_stride: Any


class Table(NamedTuple):
    source: Any
    batch_stride: Any
    token_stride: Any
    lane_stride: Any


@triton.jit
def _halves(start, lanes, stride, inside, SECOND: tl.constexpr, PLAN: tl.constexpr):
    first, second = (
        tl.load(start + lanes * stride, inside, 0.0),
        tl.load(start + (SECOND + lanes) * stride, inside, 0.0),
    )
    return widened(first, PLAN), widened(second, PLAN)


@triton.jit
def _turn(x, block, COUNT: tl.constexpr, cos, sin, tokens, length, eps, weight_offset, PLAN: tl.constexpr):
    rows = block * PLAN.block_heads + tl.arange(0, PLAN.block_heads)[:, None]
    token, head = rows // COUNT, (rows % COUNT).to(tl.int64)
    batch, position = (token // length).to(tl.int64), (token % length).to(tl.int64)
    lanes = tl.arange(0, PLAN.lanes)[None, :]
    inside = (token < tokens) & (lanes < PLAN.half)
    start = x.source + batch * x.batch_stride + position * x.token_stride + head * x.head_stride
    x1, x2 = _halves(start, lanes, 1, inside, PLAN.half, PLAN)
    cosines = cos.source + batch * cos.batch_stride + position * cos.token_stride
    sines = sin.source + batch * sin.batch_stride + position * sin.token_stride
    cos1, cos2 = _halves(cosines, lanes.to(tl.int64), cos.lane_stride, inside, PLAN.second_angles, PLAN)
    sin1, sin2 = _halves(sines, lanes.to(tl.int64), sin.lane_stride, inside, PLAN.second_angles, PLAN)
    if x.weight is not None:
        weight1, weight2 = _halves(x.weight, lanes, 1, lanes < PLAN.half, PLAN.half, PLAN)
        inverse_rms = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1) / (2 * PLAN.half) + eps)[:, None]
        x1, x2 = x1 * inverse_rms * (weight1 + weight_offset), x2 * inverse_rms * (weight2 + weight_offset)
    if PLAN.inverse:
        sin1, sin2 = -sin2, -sin1
    out = x.out + rows.to(tl.int64) * (2 * PLAN.half) + lanes
    tl.store(out, narrowed(x1 * cos1 - x2 * sin1, x.out.dtype.element_ty, PLAN), inside)
    tl.store(out + PLAN.half, narrowed(x2 * cos2 + x1 * sin2, x.out.dtype.element_ty, PLAN), inside)


@triton.jit(do_not_specialize=["tokens", "length"])
def rotate_heads(q, k, cos, sin, tokens, length, eps, weight_offset, PLAN: tl.constexpr):
    let_later_start()
    block, q_blocks = tl.program_id(0), tl.cdiv(tokens * PLAN.heads, PLAN.block_heads)
    wait_for_earlier()
    if block < q_blocks:
        _turn(q, block, PLAN.heads, cos, sin, tokens, length, eps, weight_offset, PLAN)
    else:
        _turn(k, block - q_blocks, PLAN.kv_heads, cos, sin, tokens, length, eps, weight_offset, PLAN)
