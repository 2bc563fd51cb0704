"""The quantising kernel's shortcuts for division, each alone."""

import torch
import triton
import triton.language as tl

from warptune.kernels.core.launching import device_of
from warptune.kernels.rowwise.common.encoding import close_quotients, over_scales
from warptune.kernels.rowwise.device import Plan
from warptune.kernels.rowwise.launch import conversions


@triton.jit
def _divide(values, first, second, count, BLOCK: tl.constexpr, PLAN: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    dividends, divisors = tl.load(values + at, at < count), tl.load(first + at, at < count, 1.0)
    if second is None:
        quotients = close_quotients(dividends, divisors, PLAN)
    else:
        quotients = over_scales(dividends, divisors, tl.load(second + at, at < count, 1.0), PLAN)
    tl.store(values + at, quotients, at < count)


def divided(values, *divisors):
    """By one divisor as a fused step's FP8 values are, or by two as NVFP4's."""
    out, first, *second = (each.contiguous().clone() for each in torch.broadcast_tensors(values, *divisors))
    plan = Plan(1, 1, 1, False, 0, 1, "none", **conversions(device_of(out)))
    block = 512 if out.is_cuda else 2**18
    _divide[(triton.cdiv(out.numel(), block),)](out, first, second[0] if second else None, out.numel(), block, plan)
    return out
