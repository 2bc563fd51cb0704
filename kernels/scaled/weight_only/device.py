"""The device code for 4-bit weights on Hopper.

It is warp-specialised. One producer warp follows the stream-K schedule and fills the pipeline: the weights of a K tile
by bulk copies, as they are packed, and its activations by TMA. Consumer warpgroups each decode their own rows of the
weights into `wgmma`'s left operand, which is the one that may be in registers. The tokens are the right operand, whose
width fits them to within 8.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from warptune.kernels.common import mainloop, pipeline, stream_k, tile_scheduler
from warptune.kernels.common.boxes import jit_with_boxes
from warptune.kernels.common.dependent_launch import let_later_start, wait_for_earlier
from warptune.kernels.common.epilogue import gluon_axes, staging_buffers, store_by_tma, store_tile
from warptune.kernels.common.mainloop import MainloopPlan
from warptune.kernels.common.tile_scheduler import Axis, on_tile_edge
from warptune.kernels.common.tma import prefetch_descriptors
from warptune.kernels.common.wgmma import SHARED_BASE
from warptune.kernels.scaled.formats import packed
from warptune.kernels.scaled.weight_only.decode import Decoding, scale_bytes
from warptune.kernels.scaled.weight_only.mainloop import ATOM_BYTES, accumulate

PRODUCER_REGISTERS = gl.constexpr(40)  # the schedule spills in 32
_ATOM_BYTES = gl.constexpr(ATOM_BYTES)
_ROW_BYTES, _ROW_GRAIN = gl.constexpr(packed.ROW_BYTES), gl.constexpr(packed.ROW_GRAIN)
# So many bytes ($3) from memory ($2) to an offset in the stages ($1), which complete on the barrier numbered $4.
_BULK_COPY = gl.constexpr(
    f"{{ .reg .pred p; .reg .b32 to, at; elect.sync _|p, -1; add.u32 to, $1, {SHARED_BASE.value}; "
    f"mad.lo.u32 at, $4, 8, {SHARED_BASE.value}; "
    "@p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [to], [$2], $3, [at]; }"
)
_PREFETCH = gl.constexpr("{ .reg .pred p; elect.sync _|p, -1; @p cp.async.bulk.prefetch.L2.global [$1], $2; }")
_EXPECT = gl.constexpr(
    f"{{ .reg .pred p; .reg .b32 at; mad.lo.u32 at, $1, 8, {SHARED_BASE.value}; "
    "elect.sync _|p, -1; @p mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [at], $2; }"
)


@dataclass(frozen=True)
class Plan(MainloopPlan):
    decoding: Decoding
    lanes: int
    parts_at_once: int
    prefetched: int  # steps
    reassembled: bool = True  # else the main loop's descriptors pass through vector registers


@gluon.jit
def _tile_count(routing, sizes, PLAN: gl.constexpr):
    m, n, _, _, _, axes = sizes
    return tile_scheduler.tile_count(routing, _lanes(PLAN), m, n, PLAN.tiling, axes)


@gluon.jit
def _lanes(PLAN: gl.constexpr):
    """Each warp holds all of them, so that no sum over the experts crosses warps."""
    COUNT: gl.constexpr = max(32, PLAN.lanes)
    return gl.arange(0, COUNT, gl.BlockedLayout([COUNT // 32], [32], [gl.num_warps()], [0]))


@gluon.jit
def _runs_of(weights, k_tile, work, n, HOW: gl.constexpr):
    """Where a tile's codes, scales and any zero points of a K tile lie, and their bytes. Experts' K tiles add up."""
    rows, k_tile = work.right - work.left, k_tile.to(gl.int64)
    group = (k_tile * (gl.cdiv(n, _ROW_GRAIN) * _ROW_GRAIN) + work.left) * HOW.groups
    groups = gl.cdiv(rows, _ROW_GRAIN) * _ROW_GRAIN * HOW.groups
    runs = ((weights[0] + (k_tile * n + work.left) * _ROW_BYTES, rows * _ROW_BYTES),)
    for part in gl.static_range(1, len(weights)):
        runs += ((weights[part] + group, groups * (weights[part].dtype.element_ty.primitive_bitwidth // 8)),)
    return runs


@gluon.jit
def _prefetch(runs):
    for part in gl.static_range(len(runs)):
        gl.inline_asm_elementwise(_PREFETCH, "=r,l,r", runs[part], gl.int32, is_pure=False, pack=1)


@gluon.jit
def _load_weights(stages, position, runs, PLAN: gl.constexpr):
    HOW: gl.constexpr = PLAN.decoding
    SCALES: gl.constexpr = HOW.height * _ROW_BYTES
    ZERO_POINTS: gl.constexpr = SCALES + HOW.height * scale_bytes(HOW)
    slot, stage = mainloop.slot(position), mainloop.operands_at(stages, position, PLAN)[0] * _ATOM_BYTES
    size = runs[0][1] + runs[1][1] + (runs[2][1] if HOW.zero_points else 0)
    gl.inline_asm_elementwise(_EXPECT, "=r,r,r,~{memory}", [slot, size], gl.int32, is_pure=False, pack=1)
    for part in gl.static_range(len(runs)):
        operands = [stage + (0, SCALES, ZERO_POINTS)[part], runs[part][0], runs[part][1], slot]
        gl.inline_asm_elementwise(_BULK_COPY, "=r,r,l,r,r,~{memory}", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def _produce(stages, a, weights, routing, sizes, PLAN: gl.constexpr):
    m, n, k_tiles, group, splits, axes = sizes
    if routing is not None:
        wait_for_earlier()
    tiles, position = _tile_count(routing, sizes, PLAN), 0
    schedule = stream_k.schedule_of(tiles, k_tiles, splits)
    for index in range(schedule.segments):
        segment = stream_k.segment_at(schedule, index)
        work = tile_scheduler.work_at(segment.tile, tiles, routing, _lanes(PLAN), m, n, 0, group, PLAN.tiling, axes)
        first = work.expert * k_tiles + segment.first_step
        if routing is None and index == 0:  # the kernel before may still be writing, so into the L2 alone
            for step in range(gl.minimum(segment.steps, PLAN.prefetched)):
                _prefetch(_runs_of(weights, first + step, work, n, PLAN.decoding))
            wait_for_earlier()
        mainloop.wait_empty(position, PLAN)
        info = (
            work.top, work.left, work.bottom, work.right,
            segment.tile, segment.steps, segment.first_sharer, segment.sharers,
        )  # fmt: skip
        pipeline.write_tile_info(stages.info, mainloop.slot(position), info)
        loaded = mainloop.loaded_rows(stages, work.bottom - work.top, PLAN)
        for step in range(segment.steps):
            mainloop.wait_empty(position, PLAN)
            _load_weights(stages, position, _runs_of(weights, first + step, work, n, PLAN.decoding), PLAN)
            at = work.top, (segment.first_step + step) * PLAN.tiling.step_k
            mainloop.fill(stages, position, (), (a,), at, at, loaded, False, True, PLAN)
            position = mainloop.advanced(stages, position)


@gluon.jit
def _consume(SLAB: gl.constexpr, stages, staging, routing, out, epi_args, sizes, PLAN: gl.constexpr):
    wait_for_earlier()
    position, done = 0, 0
    for _ in range(stream_k.schedule_of(_tile_count(routing, sizes, PLAN), sizes[2], sizes[4]).segments):
        mainloop.wait_full(position, PLAN)
        info = pipeline.read_tile_info(stages.info, mainloop.slot(position), 8)
        top, left, bottom, right, tile, steps, first_sharer, sharers = info
        acc = accumulate(stages, position, steps, bottom - top, SLAB, PLAN.decoding, PLAN.mma)
        is_last, acc = stream_k.reduced(
            acc, bottom - top, tile, first_sharer, sharers, epi_args.partials, epi_args.arrivals,
            SLAB, PLAN.slabs, PLAN.parts_at_once, gluon_axes,
        )  # fmt: skip
        if is_last:
            coords = top, on_tile_edge(left + SLAB * PLAN.mma.rows), bottom, right, 0, 0
            store_tile(
                (acc,), coords, out, epi_args, (staging, SLAB, PLAN.store_buffers), gluon_axes, store_by_tma,
                PLAN.epilogue,
            )  # fmt: skip
        done = (done + steps) % (2 * stages.count)
        position = mainloop.position_after(stages, done)
    if PLAN.store_buffers > 0:
        hopper.tma.store_wait(0)


@gluon.jit
def _run_role(ROLE: gl.constexpr, stages, staging, a, weights, routing, out, epi_args, sizes, PLAN: gl.constexpr):
    if ROLE < PLAN.slabs:
        _consume(ROLE, stages, staging, routing, out, epi_args, sizes, PLAN)
    else:
        _produce(stages, a, weights, routing, sizes, PLAN)


@jit_with_boxes
def weight_only_matmul(
    a, out, weights, routing, epi_args, m, n, k_tiles, group, splits,
    rows, row_step, larger_rows, row_grain, columns, column_step, larger_columns, column_grain,
    stage_count, left_box, right_box, right_atoms, PLAN: gl.constexpr, BOXES: gl.constexpr,
):  # fmt: skip
    let_later_start()
    prefetch_descriptors("weight_only_matmul", 1 + (PLAN.store_buffers > 0))
    stages = mainloop.make_stages(a, stage_count, left_box, right_box, right_atoms, 1, PLAN)
    staging = staging_buffers(out, PLAN.slabs * PLAN.store_buffers)
    hopper.fence_async_shared()  # TMA must see the barriers initialised
    axes = Axis(rows, row_step, larger_rows, row_grain), Axis(columns, column_step, larger_columns, column_grain)
    sizes = m, n, k_tiles, group, splits, axes
    # One expression, as an assignment would turn the constants in the list into run-time values.
    gl.warp_specialize(
        [
            (_run_role, (role, stages, staging, a, weights, routing, out, epi_args, sizes, PLAN))
            for role in (0, 1, 2, 3)[: PLAN.slabs + 1]
        ],
        (4,) * (PLAN.slabs - 1) + (1,),
        (PLAN.registers,) * (PLAN.slabs - 1) + (PRODUCER_REGISTERS,),
    )
