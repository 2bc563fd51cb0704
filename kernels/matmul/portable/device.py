"""The portable matmul, in plain Triton."""

from dataclasses import dataclass

import triton
import triton.language as tl

from warptune.kernels.common.addressing import Access, addressed
from warptune.kernels.common.constants import Constants
from warptune.kernels.common.epilogue import EpiloguePlan, plain_axes, store_tile
from warptune.kernels.common.tile_scheduler import Tiling, corner_of_work, steps_of_work, tile_and_split, work_count


@dataclass(frozen=True)
class Plan(Constants):
    """All that is fixed when the kernel is built."""

    tiling: Tiling
    epilogue: EpiloguePlan
    a: Access
    b: Access
    persistent: bool
    ragged_k: bool
    precision: str
    upcast: bool  # the interpreter's bfloat16 dot is wrong


@triton.jit
def _store_by_tma(out, staging, values, bounds, CHUNK: tl.constexpr):
    out.store([bounds[0], bounds[1]], values)


@triton.jit
def _load(operand, top, depth, height, k, ROWS: tl.constexpr, ACCESS: tl.constexpr, PLAN: tl.constexpr):
    if ACCESS.tma:
        tile = operand.load([depth, top]).T if ACCESS.transposed else operand.load([top, depth])
    else:
        rows, columns = top + tl.arange(0, ROWS)[:, None], depth + tl.arange(0, PLAN.tiling.step_k)[None, :]
        pointers, inside, inside_k = addressed(operand, rows, columns, height, k, ACCESS)
        tile = tl.load(pointers, inside & inside_k if PLAN.ragged_k else inside, 0.0)
    return tile.to(tl.float32) if PLAN.upcast else tile


@triton.jit
def _compute(work, a, b, partner, out, epi_args, m, n, k, group, PLAN: tl.constexpr):
    TILING: tl.constexpr = PLAN.tiling
    top, left, first = corner_of_work(work, m, n, k, group, TILING)
    acc = tl.zeros((TILING.block_m, TILING.block_n), tl.float32)
    partner_total = tl.zeros((TILING.block_m, TILING.block_n), tl.float32)
    for step in range(steps_of_work(k, TILING)):
        depth = first + step * TILING.step_k
        a_tile = _load(a, top, depth, m, k, TILING.block_m, PLAN.a, PLAN)
        b_tile = _load(b, left, depth, n, k, TILING.block_n, PLAN.b, PLAN)
        acc = tl.dot(a_tile, b_tile.T, acc, input_precision=PLAN.precision)
        if partner is not None:
            b_tile = _load(partner, left, depth, n, k, TILING.block_n, PLAN.b, PLAN)
            partner_total = tl.dot(a_tile, b_tile.T, partner_total, input_precision=PLAN.precision)
    tile, split = tile_and_split(work, m, n, TILING)
    coords = top, left, m, n, tile, split
    accs = (acc,) if partner is None else (acc, partner_total)
    store_tile(accs, coords, out, epi_args, None, plain_axes, _store_by_tma, PLAN.epilogue)


# Sizes are not specialised on, so that problems share builds.
@triton.jit(do_not_specialize=["m", "n", "k", "group"])
def portable_matmul(a, b, partner, out, epi_args, m, n, k, group, PLAN: tl.constexpr):
    if PLAN.persistent:
        # Flattening lets the next tile's loads start under this tile's store.
        FLATTEN: tl.constexpr = PLAN.tiling.splits == 1
        for work in tl.range(tl.program_id(0), work_count(m, n, PLAN.tiling), tl.num_programs(0), flatten=FLATTEN):
            _compute(work, a, b, partner, out, epi_args, m, n, k, group, PLAN)
    else:
        _compute(tl.program_id(0), a, b, partner, out, epi_args, m, n, k, group, PLAN)
