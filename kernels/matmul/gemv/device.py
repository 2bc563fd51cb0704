"""The matmul for one or two rows of A, in plain Triton and without the matrix units.

Each program reads a few whole rows of B and ends. Such small, contiguous shares keep memory busy to the last byte,
since the GPU hands the next one to whichever SM is free. A tile of 64 rows for each SM waits for the slowest SM.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from warptune.kernels.common.addressing import Access, addressed
from warptune.kernels.common.constants import Constants
from warptune.kernels.common.dependent_launch import let_later_start, wait_for_earlier
from warptune.kernels.common.epilogue import EpiloguePlan, plain_axes, store_tile
from warptune.kernels.common.tile_scheduler import Tiling

RUN = tl.constexpr(8)  # neighbours along K that one thread loads, and adds up at once


@dataclass(frozen=True)
class Plan(Constants):
    tiling: Tiling
    epilogue: EpiloguePlan
    a: Access
    b: Access


@triton.jit
def _load(operand, rows, depths, height, k, ACCESS: tl.constexpr):
    pointers, inside, inside_k = addressed(operand, rows, depths, height, k, ACCESS)
    return tl.load(pointers, inside & inside_k, 0.0).to(tl.float32)


@triton.jit
def _summed_runs(products):
    return tl.sum(products.reshape(products.shape[0], products.shape[1], products.shape[2] // RUN, RUN), 3)


@triton.jit(do_not_specialize=["m", "n", "k"])
def gemv_matmul(a, b, partner, out, epi_args, m, n, k, PLAN: tl.constexpr):
    TILING: tl.constexpr = PLAN.tiling
    let_later_start()
    wait_for_earlier()
    left = tl.program_id(0) * TILING.block_n
    rows = tl.arange(0, TILING.block_m)[:, None, None]
    columns = left + tl.arange(0, TILING.block_n)[None, :, None]
    acc = tl.zeros((TILING.block_m, TILING.block_n, TILING.step_k // RUN), tl.float32)
    partner_total = acc
    for depth in range(0, k, TILING.step_k):
        depths = depth + tl.arange(0, TILING.step_k)[None, None, :]
        b_tile = _load(b, columns, depths, n, k, PLAN.b)
        a_tile = _load(a, rows, depths, m, k, PLAN.a)
        acc += _summed_runs(a_tile * b_tile)
        if partner is not None:
            partner_total += _summed_runs(a_tile * _load(partner, columns, depths, n, k, PLAN.b))
    accs = (tl.sum(acc, 2),) if partner is None else (tl.sum(acc, 2), tl.sum(partner_total, 2))
    store_tile(accs, (0, left, m, n, 0, 0), out, epi_args, None, plain_axes, None, PLAN.epilogue)
