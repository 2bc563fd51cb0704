"""The gradients of an RMS norm in plain Triton.

Each program takes rows in turns and keeps its share of the weight's gradient in registers. A second kernel adds the
shares in a fixed order, so results repeat bit for bit.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from warptune.kernels.common.constants import Constants
from warptune.kernels.common.dependent_launch import let_later_start, wait_for_earlier
from warptune.kernels.rowwise.common.conversions import narrowed, widened


@dataclass(frozen=True)
class Plan(Constants):
    block_m: int
    block_n: int
    interpreted: bool
    has_ptx: bool
    prefetch: bool = False


@triton.jit
def _load_rows(x, grad_out, grad_sum, top, m, n, PLAN: tl.constexpr):
    rows, columns = top + tl.arange(0, PLAN.block_m)[:, None], tl.arange(0, PLAN.block_n)[None, :]
    places, inside = rows * n + columns, (rows < m) & (columns < n)
    loaded = tl.load(x + places, inside, 0.0), tl.load(grad_out + places, inside, 0.0)
    if grad_sum is not None:
        loaded += (tl.load(grad_sum + places, inside, 0.0),)
    return loaded


@triton.jit(do_not_specialize=["m"])
def rms_norm_backward(x, grad_out, grad_sum, weight, grad_x, shares, m, n, eps, weight_offset, PLAN: tl.constexpr):
    let_later_start()
    wait_for_earlier()
    columns = tl.arange(0, PLAN.block_n)[None, :]
    factors = 1.0
    if weight is not None:
        factors = widened(tl.load(weight + columns, columns < n, 0.0), PLAN) + weight_offset
    share = tl.zeros((PLAN.block_m, PLAN.block_n), tl.float32)
    first, step = tl.program_id(0).to(tl.int64) * PLAN.block_m, tl.num_programs(0).to(tl.int64) * PLAN.block_m
    if PLAN.prefetch:
        following = _load_rows(x, grad_out, grad_sum, first, m, n, PLAN)
    for top in range(first, m, step):
        if PLAN.prefetch:
            loaded, following = following, _load_rows(x, grad_out, grad_sum, top + step, m, n, PLAN)
        else:
            loaded = _load_rows(x, grad_out, grad_sum, top, m, n, PLAN)
        rows = top + tl.arange(0, PLAN.block_m)[:, None]
        values, gradient = widened(loaded[0], PLAN), widened(loaded[1], PLAN)
        inverse_rms = tl.where(rows < m, tl.rsqrt(tl.sum(values * values, 1) / n + eps)[:, None], 0.0)
        unit = values * inverse_rms
        share += gradient * unit
        gradient *= factors
        gradient = (gradient - unit * (tl.sum(gradient * unit, 1) / n)[:, None]) * inverse_rms
        if grad_sum is not None:
            gradient += widened(loaded[2], PLAN)
        stored = narrowed(gradient, grad_x.dtype.element_ty, PLAN)
        tl.store(grad_x + rows * n + columns, stored, (rows < m) & (columns < n))
    if shares is not None:
        tl.store(shares + tl.program_id(0).to(tl.int64) * n + columns, tl.sum(share, 0)[None, :], columns < n)


@triton.jit(do_not_specialize=["count"])
def add_shares(shares, grad_weight, count, n, PLAN: tl.constexpr):
    let_later_start()
    wait_for_earlier()
    columns = tl.program_id(0) * PLAN.block_n + tl.arange(0, PLAN.block_n)
    total = tl.zeros((PLAN.block_m, PLAN.block_n), tl.float32)
    for top in range(0, count, PLAN.block_m):
        rows = top + tl.arange(0, PLAN.block_m)[:, None]
        total += tl.load(shares + rows * n + columns[None, :], (rows < count) & (columns < n)[None, :], 0.0)
    tl.store(grad_weight + columns, narrowed(tl.sum(total, 0), grad_weight.dtype.element_ty, PLAN), columns < n)
