"""Hopper's main loop: TMA loads the operands into the pipeline's stages, and `wgmma` multiplies them.

`wgmma` takes 64 rows of its left operand at a time, and any multiple of 8 of its right. A is on the left unless the
operands are swapped, which suits a small m. Each operand is a tuple of matrices: two for B under a gated epilogue.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from warptune.kernels.common import pipeline
from warptune.kernels.common.compat import tma_load
from warptune.kernels.common.constants import Constants
from warptune.kernels.common.tile_scheduler import Tiling

PRODUCER_REGISTERS = gl.constexpr(32)


@dataclass(frozen=True)
class OperandPlan(Constants):
    """One operand's share of a stage: for each K tile and matrix, `slabs` buffers of `rows` rows."""

    rows: int
    slabs: int
    transposed: bool


@dataclass(frozen=True)
class RingPlan(Constants):
    tiling: Tiling
    left: OperandPlan
    right: OperandPlan
    stages: int
    k_tiles: int
    overlap: int  # 1 if the next products are started before the last ones are waited for, else 0


class Operand(NamedTuple):
    matrices: Any
    buffers: Any


@gluon.jit
def allocate(matrices, OPERAND: gl.constexpr, PLAN: gl.constexpr):
    COUNT: gl.constexpr = PLAN.stages * PLAN.k_tiles * len(matrices) * OPERAND.slabs
    first = matrices[0]
    shape: gl.constexpr = [COUNT, first.block_type.shape[0], first.block_type.shape[1]]
    return Operand(matrices, gl.allocate_shared_memory(first.dtype, shape, first.layout))


@gluon.jit
def _buffer(operand, k_tile, part, slab, OPERAND: gl.constexpr):
    """`k_tile` counts through the whole ring."""
    return operand.buffers.index((k_tile * len(operand.matrices) + part) * OPERAND.slabs + slab)


@gluon.jit
def fill(operand, stage, barrier, top, depth, OPERAND: gl.constexpr, PLAN: gl.constexpr):
    for k_tile in gl.static_range(PLAN.k_tiles):
        for part in gl.static_range(len(operand.matrices)):
            for slab in gl.static_range(OPERAND.slabs):
                row, column = top + slab * OPERAND.rows, depth + k_tile * (PLAN.tiling.step_k // PLAN.k_tiles)
                buffer = _buffer(operand, stage * PLAN.k_tiles + k_tile, part, slab, OPERAND)
                tma_load(
                    operand.matrices[part], [column, row] if OPERAND.transposed else [row, column], barrier, buffer
                )


@gluon.jit
def zero_accumulator(left, PLAN: gl.constexpr):
    DEPTH: gl.constexpr = 256 // left.buffers.dtype.primitive_bitwidth
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PLAN.right.rows, DEPTH])
    return gl.zeros([PLAN.left.rows, PLAN.right.rows], gl.float32, layout)


@gluon.jit
def multiply(
    acc, left, right, k_tile,
    adds, PART: gl.constexpr, SLAB: gl.constexpr, RIGHT_SLAB: gl.constexpr, PLAN: gl.constexpr,
):  # fmt: skip
    """Starts a product. It replaces `acc` unless it `adds`."""
    x = _buffer(left, k_tile, PART % len(left.matrices), SLAB, PLAN.left)
    y = _buffer(right, k_tile, PART % len(right.matrices), RIGHT_SLAB, PLAN.right)
    rows_by_k = x.permute((1, 0)) if PLAN.left.transposed else x
    k_by_columns = y if PLAN.right.transposed else y.permute((1, 0))
    return hopper.warpgroup_mma(rows_by_k, k_by_columns, acc, use_acc=adds, is_async=True)


@gluon.jit
def wait(accs, PENDING: gl.constexpr):
    """The accumulators, once no more than `PENDING` products are under way."""
    if len(accs) == 1:
        return (hopper.warpgroup_mma_wait(PENDING, deps=[accs[0]]),)
    else:
        return hopper.warpgroup_mma_wait(PENDING, deps=[accs[0], accs[1]])


@gluon.jit
def pinned(values):
    """The same float32 values. LLVM would otherwise put their arithmetic off, past the next wait or product."""
    return gl.inline_asm_elementwise("", "=r,0", [values], gl.float32, is_pure=False, pack=1)


@gluon.jit
def first_step(stages, position, left, right, SLAB: gl.constexpr, PLAN: gl.constexpr):
    unread = hopper.warpgroup_mma_init(zero_accumulator(left, PLAN))
    accs = (unread, unread) if len(left.matrices) * len(right.matrices) == 2 else (unread,)
    return step(accs, stages, position, left, right, SLAB, True, PLAN)


@gluon.jit
def step(accs, stages, position, left, right, SLAB: gl.constexpr, FIRST: gl.constexpr, PLAN: gl.constexpr):
    """Starts one stage's products. With `overlap` they stay under way, and the stage before is released."""
    stage = pipeline.wait(stages, position)
    for offset in gl.static_range(PLAN.k_tiles):
        k_tile = stage * PLAN.k_tiles + offset
        accs = [
            multiply(accs[part], left, right, k_tile, not FIRST or offset > 0, part, SLAB, 0, PLAN)
            for part in (0, 1)[: len(accs)]
        ]
    if not (FIRST and PLAN.overlap):
        accs = [hopper.warpgroup_mma_init(t) for t in wait(accs, len(accs) * PLAN.k_tiles * PLAN.overlap)]
        pipeline.release(stages, position - PLAN.overlap)
    return accs


@gluon.jit
def drain(accs, stages, last_position, PLAN: gl.constexpr):
    sums = wait(accs, 0)
    if PLAN.overlap:
        pipeline.release(stages, last_position)
    return sums
