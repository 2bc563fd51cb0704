"""The scaled and grouped matmul's device code for Blackwell. Compiled, not run on hardware.

A tile is held as strips of columns. All are read before any is written, so that the next tile's products can start.

A producer warp fills a ring by TMA. A second warp moves each K tile's scales to tensor memory and starts its products.
Their accumulators form a second ring, which the epilogue's warps empty. All three walk the same tiles.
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
from warptune.kernels.scaled.formats import layouts

PROMOTED_BLOCK = gl.constexpr(128)


class Factors(NamedTuple):
    """One operand's float32 scales, and their strides: by expert, by row of A or column of B, and along K."""

    base: Any
    by_expert: Any
    by_place: Any
    by_depth: Any


@gluon.jit
def _factor(factors, expert, place, depth, inside):
    first = factors.base + gl.cast(expert, gl.int64) * factors.by_expert + gl.cast(depth, gl.int64) * factors.by_depth
    return gl.load(first + gl.cast(place, gl.int64) * factors.by_place, inside, 0.0)


@gluon.jit
def _block_factors(factors, work, rows, block, n, k, PLAN: gl.constexpr):
    """A's for each row, and B's for each 128 columns. Past the end of either they are zero, and nothing is read."""
    BLOCKS: gl.constexpr = (PLAN.tiling.block_n + PROMOTED_BLOCK - 1) // PROMOTED_BLOCK
    in_k, first = block < gl.cdiv(k, PROMOTED_BLOCK), work.left // PROMOTED_BLOCK
    return _factor(factors[0], work.expert, rows, block, (rows < work.end) & in_k), [
        _factor(factors[1], work.expert, first + each, block, ((first + each) * PROMOTED_BLOCK < n) & in_k)
        for each in (0, 1)[:BLOCKS]
    ]


@gluon.jit
def _promoted(index, work, accumulators, sums, factors, n, k, PLAN: gl.constexpr):
    WIDTH: gl.constexpr = PLAN.tiling.block_n // PLAN.strips
    zeros = zeros_like_columns(sums.index(0), WIDTH)
    rows, blocks = work.top + gluon_axes(zeros)[0], steps_of_work(k, PLAN.tiling) * PLAN.k_tiles
    strips = [zeros for _ in (0, 1, 2, 3, 4, 5, 6, 7)[: PLAN.strips]]
    of_rows, of_columns = _block_factors(factors, work, rows, 0, n, k, PLAN)
    for block in range(blocks):
        # A block ahead, as a load takes longer than a block's products.
        coming = _block_factors(factors, work, rows, block + 1, n, k, PLAN)
        part = sums.index(pipeline.wait(accumulators, index * blocks + block))
        strips = [
            strips[each]
            + read_columns(part, each * WIDTH, WIDTH) * (of_rows * of_columns[each * WIDTH // PROMOTED_BLOCK])
            for each in (0, 1, 2, 3, 4, 5, 6, 7)[: PLAN.strips]
        ]
        pipeline.release(accumulators, index * blocks + block)
        of_rows, of_columns = coming
    return strips


@gluon.jit
def _scaled(strip, left, work, factors, n, PLAN: gl.constexpr):
    rows, columns = gluon_axes(strip)
    of_rows = _factor(factors[0], work.expert, work.top + rows, 0, work.top + rows < work.end)
    if PLAN.by_channel:
        scaled = strip * of_rows * _factor(factors[1], work.expert, left + columns, 0, left + columns < n)
    else:
        scaled = strip * (of_rows * _factor(factors[1], work.expert, 0, 0, True))
    return scaled


@gluon.jit
def finish_tile(index, work, accumulators, sums, factors, output, n, k, PLAN: gl.constexpr):
    """`index` counts this program's tiles."""
    out, edge, epi_args, staging = output
    WIDTH: gl.constexpr = PLAN.tiling.block_n // PLAN.strips
    if PLAN.promotes:
        strips = _promoted(index, work, accumulators, sums, factors, n, k, PLAN)
    else:
        whole = sums.index(pipeline.wait(accumulators, index))
        strips = [read_columns(whole, each * WIDTH, WIDTH) for each in (0, 1, 2, 3, 4, 5, 6, 7)[: PLAN.strips]]
        pipeline.release(accumulators, index)
    for each in gl.static_range(len(strips)):
        strip, left = strips[each], work.left + each * WIDTH
        if factors is not None and not PLAN.promotes:
            strip = _scaled(strip, left, work, factors, n, PLAN)
        place = work.top, left, work.end, n, 0, 0
        store_rows((strip,), place, out, edge, epi_args, (staging, 0, 1), PLAN.epilogue, PLAN.edge_epilogue)


SCALE_ROWS = gl.constexpr(layouts.TILE_ROWS)
SCALE_BLOCKS = gl.constexpr(layouts.TILE_COLUMNS)


@dataclass(frozen=True)
class Plan(Constants):
    tiling: Tiling
    epilogue: EpiloguePlan
    edge_epilogue: EpiloguePlan | None  # for a tile that overhangs its expert's rows, if TMA stores the others
    stages: int
    k_tiles: int
    accumulator_stages: int
    strips: int
    stage_bytes: int  # of one CTA
    b_transposed: bool
    element: str | None  # as the block-scaled MMA calls it, or None for the plain MMA
    promotes: bool  # each K tile has an accumulator of its own, which the epilogue scales and adds up
    by_channel: bool  # the epilogue's factors for B differ from column to column
    lanes: int


class Stream(NamedTuple):
    """A tensor that travels through the ring, with a buffer for each K tile of each stage."""

    source: Any
    buffers: Any


@gluon.jit
def _stream(source, PLAN: gl.constexpr):
    shape: gl.constexpr = [PLAN.stages * PLAN.k_tiles] + source.block_type.shape  # noqa: RUF005
    return Stream(source, gl.allocate_shared_memory(source.dtype, shape, source.layout))


@gluon.jit
def _schedule(routing, sizes, PLAN: gl.constexpr):
    """The tile scheduler's lanes, and the number of tiles."""
    lanes = gl.arange(0, PLAN.lanes, clusters.lanes_layout(gl.num_ctas(), gl.num_warps(), PLAN.lanes))
    return lanes, tile_scheduler.tile_count(routing, lanes, sizes[0], sizes[1], PLAN.tiling)


@gluon.jit
def _load(stream, corner, barrier, slot, MULTICAST: gl.constexpr):
    if MULTICAST:
        tma_load(stream.source, corner, barrier, stream.buffers.index(slot), multicast=True)
    else:
        tma_load(stream.source, corner, barrier, stream.buffers.index(slot))


@gluon.jit
def _produce(operands, streams, routing, sizes, PLAN: gl.constexpr):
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
                depth = k_tile * streams[0].buffers.shape[2]
                _load(streams[0], [work.top, depth], barrier, slot, False)
                if PLAN.b_transposed:
                    _load(streams[1], [work.expert * n + work.left, depth], barrier, slot, gl.num_ctas() > 2)
                else:
                    _load(streams[1], [work.expert * k + depth, work.left], barrier, slot, gl.num_ctas() > 2)
                if PLAN.element is not None:
                    across = k_tile * streams[2].buffers.shape[3]
                    _load(streams[2], [0, scale_top, across, 0, 0], barrier, slot, False)
                    corner = [work.expert, work.left // SCALE_ROWS, across, 0, 0]
                    _load(streams[3], corner, barrier, slot, gl.num_ctas() > 1)
            position += 1


@gluon.jit
def _start_product(streams, slot, held_scales, accumulator, adds, PLAN: gl.constexpr):
    a, b = streams[0].buffers.index(slot), streams[1].buffers.index(slot)
    k_by_n = b.permute((1, 0)) if PLAN.b_transposed else b
    if PLAN.element is None:
        blackwell.tcgen05_mma(a, k_by_n, accumulator, use_acc=adds)
    else:
        # The matrix unit takes copies and products in order, so one place for the scales is enough.
        for side in gl.static_range(2):
            scales = tensor_memory.scales_by_row(streams[2 + side].buffers.index(slot))
            blackwell.tcgen05_copy(scales, held_scales[side])
        blackwell.tcgen05_mma_scaled(
            a, k_by_n, accumulator, held_scales[0], held_scales[1], PLAN.element, PLAN.element, use_acc=adds
        )


@gluon.jit
def _multiply(operands, streams, held_scales, accumulators, sums, routing, sizes, PLAN: gl.constexpr):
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
                    part = pipeline.wait_empty(accumulators, position * PLAN.k_tiles + offset)
                    _start_product(streams, slot, held_scales, sums.index(part), False, PLAN)
                    if offset < PLAN.k_tiles - 1:
                        tensor_memory.publish_when_written(accumulators, part)
                else:
                    _start_product(streams, slot, held_scales, sums.index(whole), step + offset > 0, PLAN)
            tensor_memory.release_when_read(operands, stage, [streams[0].buffers.index(0), streams[1].buffers.index(0)])
            if PLAN.promotes:
                # Last, as the epilogue waits for this commit and the program must not end with one in flight.
                tensor_memory.publish_when_written(accumulators, part)
        if not PLAN.promotes:
            tensor_memory.publish_when_written(accumulators, whole)


@gluon.jit
def _finish(accumulators, sums, factors, output, routing, sizes, PLAN: gl.constexpr):
    m, n, k, group = sizes
    lanes, tiles = _schedule(routing, sizes, PLAN)
    for index in range(gl.cdiv(tiles - gl.program_id(0), gl.num_programs(0))):
        tile = gl.program_id(0) + index * gl.num_programs(0)
        work = tile_scheduler.work_at(tile, tiles, routing, lanes, m, n, k, group, PLAN.tiling)
        finish_tile(index, work, accumulators, sums, factors, output, n, k, PLAN)
    if PLAN.epilogue.out.tma:
        blackwell.tma.store_wait(0)


@gluon.jit
def _held_scales(source, OF_A: gl.constexpr):
    shape: gl.constexpr = [source.block_type.shape[1] * SCALE_ROWS, source.block_type.shape[2] * SCALE_BLOCKS]
    return blackwell.allocate_tensor_memory(source.dtype, shape, clusters.scales_layout(gl.num_ctas(), OF_A))


@gluon.jit(do_not_specialize=["m", "n", "k", "group"])
def blackwell_matmul(a, b, scale_a, scale_b, factors, out, edge, epi_args, routing, m, n, k, group, PLAN: gl.constexpr):
    """`scale_a` and `scale_b` are the matrix unit's scales, and `factors` the epilogue's."""
    shape: gl.constexpr = [PLAN.accumulator_stages, PLAN.tiling.block_m, PLAN.tiling.block_n]
    sums = blackwell.allocate_tensor_memory(gl.float32, shape, clusters.accumulator_layout(gl.num_ctas(), shape[2]))
    if PLAN.element is None:
        streams, held_scales = (_stream(a, PLAN), _stream(b, PLAN)), ()
    else:
        streams = _stream(a, PLAN), _stream(b, PLAN), _stream(scale_a, PLAN), _stream(scale_b, PLAN)
        held_scales = _held_scales(scale_a, True), _held_scales(scale_b, False)
    output = out, edge, epi_args, staging_buffers(out, 1 if PLAN.epilogue.out.tma else 0)
    operands = tensor_memory.make_operand_ring(PLAN.stages)
    accumulators = tensor_memory.make_accumulator_ring(PLAN.accumulator_stages)
    blackwell.fence_async_shared()  # the copy engine must see the barriers initialised
    sizes = m, n, k, group
    # Eight warps of epilogue need the registers that the scheduler could use for many experts.
    REGISTERS: gl.constexpr = 56 if gl.num_warps() == 8 else 128
    gl.warp_specialize(
        [
            (_finish, (accumulators, sums, factors, output, routing, sizes, PLAN)),
            (_multiply, (operands, streams, held_scales, accumulators, sums, routing, sizes, PLAN)),
            (_produce, (operands, streams, routing, sizes, PLAN)),
        ],
        [1, 1],
        [REGISTERS, REGISTERS],
    )
