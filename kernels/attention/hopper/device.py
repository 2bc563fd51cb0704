"""Attention for Hopper: a producer warp fills rings of Q, K and V, and each consumer warpgroup takes 64 rows."""

from functools import partial

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from warptune.kernels.attention.common.sequences import Tables
from warptune.kernels.attention.hopper import ptx
from warptune.kernels.attention.hopper.consumer import consume
from warptune.kernels.attention.hopper.epilogue import Output
from warptune.kernels.attention.hopper.plan import clear_spare_rows, init_ring, write_ones
from warptune.kernels.attention.hopper.producer import Work, produce
from warptune.kernels.common.boxes import jit_with_boxes
from warptune.kernels.common.dependent_launch import let_later_start, wait_for_earlier


@gluon.jit
def _producer(work, q_lengths, kv_lengths, kv_starts, q_offsets, kv_offsets, counter, PLAN: gl.constexpr):
    if ptx.warp() == 0:
        produce(work, Tables(q_lengths, kv_lengths, kv_starts, q_offsets, kv_offsets, None), counter, PLAN)


@gluon.jit
def _consumers(out, strides, lse, sinks, partials, sizes, packing, window, gain, scale, PLAN: gl.constexpr):
    slots, splits, heads, group, q_len = sizes
    output = Output(out, strides, lse, sinks, partials, slots, splits, heads, group, q_len)
    consume(output, packing, window, gain, scale, PLAN)


@partial(jit_with_boxes, first_size="batch")
def hopper_attention(
    q, k, v, out, lse, sinks, partials, q_lengths, kv_lengths, kv_starts, q_offsets, kv_offsets, counter, gain, scale,
    batch, packs, group_packs, rows, splits, band, tile_queries, pack, over_pack, q_len, kv_len, window,
    out_place, out_head, out_query, slots,
    PLAN: gl.constexpr, BOXES: gl.constexpr,
):  # fmt: skip
    """`Work`, `Context` and `Output` say what the arguments mean."""
    # Only a barrier that Gluon sets up and takes down keeps the memory allocated. The build also shows where it lies.
    memory = gl.allocate_shared_memory(gl.int64, [PLAN.shared_bytes // 8, 1], mbarrier.MBarrierLayout())
    mbarrier.init(memory.index(0), count=1)
    if ptx.warp() == 0:
        ptx.check_shared_base()
        for ring in gl.static_range(3):
            ptx.prefetch_descriptor((PLAN.q, PLAN.k, PLAN.v)[ring].descriptor)
            init_ring(4 * PLAN.consumers, (PLAN.q, PLAN.k, PLAN.v)[ring])
        if PLAN.ones:
            write_ones(PLAN)
        clear_spare_rows(tile_queries * pack, PLAN.q)
        ptx.publish_shared()
    let_later_start()
    wait_for_earlier()
    work = Work(batch, packs, group_packs, rows, splits, band, tile_queries, pack, q_len, kv_len, window)
    strides, sizes = (out_place, out_head, out_query), (slots, splits, packs * pack, group_packs * pack, q_len)
    packing = tile_queries, pack, over_pack
    # Two consumers share their code. A partition's warps are a power of two, so a third has a copy.
    WARPS: gl.constexpr = ((4,), (8,), (8, 4))[PLAN.consumers - 1]
    # One expression, as an assignment would turn the constants in the list into run-time values.
    gl.warp_specialize(
        [
            (_producer, (work, q_lengths, kv_lengths, kv_starts, q_offsets, kv_offsets, counter, PLAN)),
            (_consumers, (out, strides, lse, sinks, partials, sizes, packing, window, gain, scale, PLAN)),
            (_consumers, (out, strides, lse, sinks, partials, sizes, packing, window, gain, scale, PLAN)),
        ][: 1 + len(WARPS)],
        WARPS,
        (PLAN.registers,) * len(WARPS),
    )
    mbarrier.invalidate(memory.index(0))
