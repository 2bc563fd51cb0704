"""The scaled and grouped matmul's device code for Blackwell. Compiled, not run on hardware.

It is warp-specialised. A producer warp fills the operands' pipeline by TMA. An MMA warp copies each K tile's scale
factors to tensor memory and issues `tcgen05.mma`. The accumulators form a second pipeline, which the epilogue warps
drain. All three run the same tile scheduler.

The epilogue reads all subtiles of an accumulator before it stores any, so that the next tile's MMAs can start.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell

from warptune.kernels.common import clusters, pipeline, tensor_memory, tile_scheduler
from warptune.kernels.common.compat import tma_load
from warptune.kernels.common.constants import Constants
from warptune.kernels.common.epilogue import EpiloguePlan, gluon_axes, staging_buffers, store_rows
from warptune.kernels.common.tensor_memory import read_columns, zeros_like_columns
from warptune.kernels.common.tile_scheduler import Tiling, steps_of_work
from warptune.kernels.scaled.formats.microscaled import TILE_COLUMNS, TILE_ROWS

PROMOTED_BLOCK = gl.constexpr(128)
SCALE_ROWS = gl.constexpr(TILE_ROWS)
SCALE_BLOCKS = gl.constexpr(TILE_COLUMNS)


@dataclass(frozen=True)
class Plan(Constants):
    tiling: Tiling
    epilogue: EpiloguePlan
    edge_epilogue: EpiloguePlan | None  # for a tile that overhangs its expert's rows, if TMA stores the others
    stages: int
    k_tiles: int
    accumulator_stages: int
    subtiles: int
    stage_bytes: int  # of one CTA
    b_transposed: bool
    element: str | None  # as the block-scaled MMA calls it, or None for the plain MMA
    promotes: bool  # each K tile has an accumulator of its own, which the epilogue scales and adds up
    per_channel: bool  # the epilogue's scales for B differ from column to column
    lanes: int


class Staged(NamedTuple):
    """A tensor that travels through the pipeline, with a buffer for each K tile of each stage."""

    source: Any
    buffers: Any


class EpilogueScales(NamedTuple):
    """One operand's float32 scales. B's rows are the output's columns."""

    base: Any
    expert_stride: Any
    row_stride: Any
    k_stride: Any


@gluon.jit
def _allocate_stages(source, PLAN: gl.constexpr):
    shape: gl.constexpr = [PLAN.stages * PLAN.k_tiles] + source.block_type.shape  # noqa: RUF005
    return Staged(source, gl.allocate_shared_memory(source.dtype, shape, source.layout))


@gluon.jit
def _schedule(routing, sizes, PLAN: gl.constexpr):
    """The tile scheduler's lanes, and the number of tiles."""
    lanes = gl.arange(0, PLAN.lanes, clusters.lanes_layout(gl.num_ctas(), gl.num_warps(), PLAN.lanes))
    return lanes, tile_scheduler.tile_count(routing, lanes, sizes[0], sizes[1], PLAN.tiling)


@gluon.jit
def _load(staged, corner, barrier, slot, MULTICAST: gl.constexpr):
    if MULTICAST:
        tma_load(staged.source, corner, barrier, staged.buffers.index(slot), multicast=True)
    else:
        tma_load(staged.source, corner, barrier, staged.buffers.index(slot))


@gluon.jit
def _produce(operands, smem, routing, sizes, PLAN: gl.constexpr):
    m, n, k, group = sizes
    lanes, tiles = _schedule(routing, sizes, PLAN)
    position = 0
    for tile in range(gl.program_id(0), tiles, gl.num_programs(0)):
        work = tile_scheduler.work_at(tile, tiles, routing, lanes, m, n, k, group, PLAN.tiling)
        scale_top = (work.top - work.start) // SCALE_ROWS
        if routing is not None and PLAN.element is not None:
            scale_top += tile_scheduler.blocks_before(work.expert, routing, lanes, m, SCALE_ROWS)
        for step in range(steps_of_work(k, PLAN.tiling)):
            stage, barrier = pipeline.acquire(operands, position, PLAN.stage_bytes)
            for offset in gl.static_range(PLAN.k_tiles):
                k_tile, slot = step * PLAN.k_tiles + offset, stage * PLAN.k_tiles + offset
                depth = k_tile * smem[0].buffers.shape[2]
                _load(smem[0], [work.top, depth], barrier, slot, False)
                if PLAN.b_transposed:
                    _load(smem[1], [work.expert * n + work.left, depth], barrier, slot, gl.num_ctas() > 2)
                else:
                    _load(smem[1], [work.expert * k + depth, work.left], barrier, slot, gl.num_ctas() > 2)
                if PLAN.element is not None:
                    across = k_tile * smem[2].buffers.shape[3]
                    _load(smem[2], [0, scale_top, across, 0, 0], barrier, slot, False)
                    corner = [work.expert, work.left // SCALE_ROWS, across, 0, 0]
                    _load(smem[3], corner, barrier, slot, gl.num_ctas() > 1)
            position += 1


@gluon.jit
def _issue_mma(smem, slot, tmem_scales, accumulator, adds, PLAN: gl.constexpr):
    a, b = smem[0].buffers.index(slot), smem[1].buffers.index(slot)
    k_by_n = b.permute((1, 0)) if PLAN.b_transposed else b
    if PLAN.element is None:
        blackwell.tcgen05_mma(a, k_by_n, accumulator, use_acc=adds)
    else:
        # `tcgen05` runs copies and MMAs in order, so one place for the scales is enough.
        for side in gl.static_range(2):
            scales = tensor_memory.scales_by_row(smem[2 + side].buffers.index(slot))
            blackwell.tcgen05_copy(scales, tmem_scales[side])
        blackwell.tcgen05_mma_scaled(
            a, k_by_n, accumulator, tmem_scales[0], tmem_scales[1], PLAN.element, PLAN.element, use_acc=adds
        )


@gluon.jit
def _mma(operands, smem, tmem_scales, accumulators, tmem, routing, sizes, PLAN: gl.constexpr):
    tiles, steps = _schedule(routing, sizes, PLAN)[1], steps_of_work(sizes[2], PLAN.tiling)
    for index in range(gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0))):
        if not PLAN.promotes:
            whole = pipeline.wait_empty(accumulators, index)
        for step in range(steps):
            position = index * steps + step
            stage = pipeline.wait(operands, position)
            for offset in gl.static_range(PLAN.k_tiles):
                slot = stage * PLAN.k_tiles + offset
                if PLAN.promotes:
                    partial = pipeline.wait_empty(accumulators, position * PLAN.k_tiles + offset)
                    _issue_mma(smem, slot, tmem_scales, tmem.index(partial), False, PLAN)
                    if offset < PLAN.k_tiles - 1:
                        tensor_memory.publish_when_written(accumulators, partial)
                else:
                    _issue_mma(smem, slot, tmem_scales, tmem.index(whole), step + offset > 0, PLAN)
            tensor_memory.release_when_read(operands, stage, [smem[0].buffers.index(0), smem[1].buffers.index(0)])
            if PLAN.promotes:
                # Last, as the epilogue waits for this commit and the program must not end with one in flight.
                tensor_memory.publish_when_written(accumulators, partial)
        if not PLAN.promotes:
            tensor_memory.publish_when_written(accumulators, whole)


@gluon.jit
def _load_scale(factors, expert, row, block, mask):
    first = factors.base + gl.cast(expert, gl.int64) * factors.expert_stride
    first += gl.cast(block, gl.int64) * factors.k_stride
    return gl.load(first + gl.cast(row, gl.int64) * factors.row_stride, mask, 0.0)


@gluon.jit
def _load_block_scales(factors, work, rows, block, n, k, PLAN: gl.constexpr):
    """A's for each row, and B's for each 128 columns. Past the end of either they are zero, and nothing is read."""
    BLOCKS: gl.constexpr = (PLAN.tiling.block_n + PROMOTED_BLOCK - 1) // PROMOTED_BLOCK
    in_k, first = block < gl.cdiv(k, PROMOTED_BLOCK), work.left // PROMOTED_BLOCK
    return _load_scale(factors[0], work.expert, rows, block, (rows < work.end) & in_k), [
        _load_scale(factors[1], work.expert, first + each, block, ((first + each) * PROMOTED_BLOCK < n) & in_k)
        for each in (0, 1)[:BLOCKS]
    ]


@gluon.jit
def _promote(index, work, accumulators, tmem, factors, n, k, PLAN: gl.constexpr):
    WIDTH: gl.constexpr = PLAN.tiling.block_n // PLAN.subtiles
    zeros = zeros_like_columns(tmem.index(0), WIDTH)
    rows, blocks = work.top + gluon_axes(zeros)[0], steps_of_work(k, PLAN.tiling) * PLAN.k_tiles
    subtiles = [zeros for _ in (0, 1, 2, 3, 4, 5, 6, 7)[: PLAN.subtiles]]
    of_rows, of_columns = _load_block_scales(factors, work, rows, 0, n, k, PLAN)
    for block in range(blocks):
        # A block ahead, as a load takes longer than a block's MMAs.
        prefetched = _load_block_scales(factors, work, rows, block + 1, n, k, PLAN)
        partial = tmem.index(pipeline.wait(accumulators, index * blocks + block))
        subtiles = [
            subtiles[each]
            + read_columns(partial, each * WIDTH, WIDTH) * (of_rows * of_columns[each * WIDTH // PROMOTED_BLOCK])
            for each in (0, 1, 2, 3, 4, 5, 6, 7)[: PLAN.subtiles]
        ]
        pipeline.release(accumulators, index * blocks + block)
        of_rows, of_columns = prefetched
    return subtiles


@gluon.jit
def _apply_scales(subtile, left, work, factors, n, PLAN: gl.constexpr):
    rows, columns = gluon_axes(subtile)
    of_rows = _load_scale(factors[0], work.expert, work.top + rows, 0, work.top + rows < work.end)
    if PLAN.per_channel:
        scaled = subtile * of_rows * _load_scale(factors[1], work.expert, left + columns, 0, left + columns < n)
    else:
        scaled = subtile * (of_rows * _load_scale(factors[1], work.expert, 0, 0, True))
    return scaled


@gluon.jit
def _epilogue(accumulators, tmem, factors, output, routing, sizes, PLAN: gl.constexpr):
    m, n, k, group = sizes
    out, edge, epi_args, staging = output
    WIDTH: gl.constexpr = PLAN.tiling.block_n // PLAN.subtiles
    lanes, tiles = _schedule(routing, sizes, PLAN)
    for index in range(gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0))):
        tile = gl.program_id(0) + index * gl.num_programs(0)
        work = tile_scheduler.work_at(tile, tiles, routing, lanes, m, n, k, group, PLAN.tiling)
        if PLAN.promotes:
            subtiles = _promote(index, work, accumulators, tmem, factors, n, k, PLAN)
        else:
            whole = tmem.index(pipeline.wait(accumulators, index))
            subtiles = [read_columns(whole, each * WIDTH, WIDTH) for each in (0, 1, 2, 3, 4, 5, 6, 7)[: PLAN.subtiles]]
            pipeline.release(accumulators, index)
        for each in gl.static_range(len(subtiles)):
            subtile, left = subtiles[each], work.left + each * WIDTH
            if factors is not None and not PLAN.promotes:
                subtile = _apply_scales(subtile, left, work, factors, n, PLAN)
            place = work.top, left, work.end, n, 0, 0
            store_rows((subtile,), place, out, edge, epi_args, (staging, 0, 1), PLAN.epilogue, PLAN.edge_epilogue)
    if PLAN.epilogue.out.tma:
        blackwell.tma.store_wait(0)


@gluon.jit
def _allocate_scales(source, OF_A: gl.constexpr):
    shape: gl.constexpr = [source.block_type.shape[1] * SCALE_ROWS, source.block_type.shape[2] * SCALE_BLOCKS]
    return blackwell.allocate_tensor_memory(source.dtype, shape, clusters.scales_layout(gl.num_ctas(), OF_A))


@gluon.jit(do_not_specialize=["m", "n", "k", "group"])
def blackwell_matmul(a, b, scale_a, scale_b, factors, out, edge, epi_args, routing, m, n, k, group, PLAN: gl.constexpr):
    """`scale_a` and `scale_b` are the MMA's scale factors, and `factors` the epilogue's."""
    shape: gl.constexpr = [PLAN.accumulator_stages, PLAN.tiling.block_m, PLAN.tiling.block_n]
    tmem = blackwell.allocate_tensor_memory(gl.float32, shape, clusters.accumulator_layout(gl.num_ctas(), shape[2]))
    smem, tmem_scales = (_allocate_stages(a, PLAN), _allocate_stages(b, PLAN)), ()
    if PLAN.element is not None:
        smem = smem[0], smem[1], _allocate_stages(scale_a, PLAN), _allocate_stages(scale_b, PLAN)
        tmem_scales = _allocate_scales(scale_a, True), _allocate_scales(scale_b, False)
    output = out, edge, epi_args, staging_buffers(out, 1 if PLAN.epilogue.out.tma else 0)
    operands = tensor_memory.make_operand_ring(PLAN.stages)
    accumulators = tensor_memory.make_accumulator_ring(PLAN.accumulator_stages)
    blackwell.fence_async_shared()  # TMA must see the barriers initialised
    sizes = m, n, k, group
    # Eight warps of epilogue need the registers that the scheduler could use for many experts.
    REGISTERS: gl.constexpr = 56 if gl.num_warps() == 8 else 128
    gl.warp_specialize(
        [
            (_epilogue, (accumulators, tmem, factors, output, routing, sizes, PLAN)),
            (_mma, (operands, smem, tmem_scales, accumulators, tmem, routing, sizes, PLAN)),
            (_produce, (operands, smem, routing, sizes, PLAN)),
        ],
        [1, 1],
        [REGISTERS, REGISTERS],
    )
