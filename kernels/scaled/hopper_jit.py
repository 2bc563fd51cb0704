"""The scaled and grouped matmul for Hopper, in Gluon.

One producer warp finds each tile and fills the ring by TMA; with block scales a second one adds those to each stage.
Consumer warpgroups multiply, each on its own rows of the left operand.
"""

from dataclasses import dataclass

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from warptune.kernels.parts import experts, notes, products, ring
from warptune.kernels.parts.products import PRODUCER_REGISTERS, RingPlan
from warptune.kernels.parts.staging import staging_buffers, write_rows
from warptune.kernels.parts.tiles import on_tile_edge, steps_of_work
from warptune.kernels.parts.writer import Writing
from warptune.kernels.scaled.decoding_jit import tensor_factor
from warptune.kernels.scaled.hopper_scales_jit import BLOCK, Scales, fill_scales, scale_buffers, scaled_by_rows, summed


@dataclass(frozen=True)
class Plan(RingPlan):
    writing: Writing
    edge_writing: Writing | None  # for a tile that overhangs its expert's rows, if `writing` would not stop there
    scaling: str  # in 16 bits "none" or "tensor", in FP8 "row" or "block"
    lanes: int
    registers: int
    store_buffers: int


@gluon.jit
def _lanes(PLAN: gl.constexpr):
    """Each warp holds all of them, so that no sum over the experts crosses warps."""
    COUNT: gl.constexpr = max(32, PLAN.lanes)
    return gl.arange(0, COUNT, gl.BlockedLayout([COUNT // 32], [32], [gl.num_warps()], [0]))


@gluon.jit
def _produce(stages, places, left, right, routing, sizes, PLAN: gl.constexpr):
    m, n, k, group = sizes
    BYTES: gl.constexpr = PLAN.k_tiles * (
        PLAN.left.slabs * left.matrices[0].block_type.nbytes + PLAN.right.slabs * right.matrices[0].block_type.nbytes
    )
    B: gl.constexpr = PLAN.left if PLAN.writing.swapped else PLAN.right
    A: gl.constexpr = PLAN.right if PLAN.writing.swapped else PLAN.left
    a, b = (right, left) if PLAN.writing.swapped else (left, right)
    tiles, position = experts.tile_count(routing, _lanes(PLAN), m, n, PLAN.tiling), 0
    for index in range(gl.program_id(0), tiles * PLAN.tiling.splits, gl.num_programs(0)):
        work = experts.located(index, tiles, routing, _lanes(PLAN), m, n, k, group, PLAN.tiling)
        place = work.top, work.left, work.end, work.tile, work.split, work.expert
        notes.post(places, ring.wait_empty(stages, position), place)
        b_top, b_depth = (work.left, work.expert * k) if B.transposed else (work.expert * n + work.left, 0)
        for step in range(steps_of_work(k, PLAN.tiling)):
            stage, barrier = ring.acquire(stages, position, BYTES)
            depth = work.depth + step * PLAN.tiling.step_k
            products.fill(b, stage, barrier, b_top, b_depth + depth, B, PLAN)
            products.fill(a, stage, barrier, work.top, depth, A, PLAN)
            position += 1


@gluon.jit
def _produce_scales(stages, buffers, scales, routing, sizes, PLAN: gl.constexpr):
    m, n, k, group = sizes
    B: gl.constexpr = PLAN.left if PLAN.writing.swapped else PLAN.right
    A: gl.constexpr = PLAN.right if PLAN.writing.swapped else PLAN.left
    tiles, position = experts.tile_count(routing, _lanes(PLAN), m, n, PLAN.tiling), 0
    for index in range(gl.program_id(0), tiles * PLAN.tiling.splits, gl.num_programs(0)):
        work = experts.located(index, tiles, routing, _lanes(PLAN), m, n, k, group, PLAN.tiling)
        for step in range(steps_of_work(k, PLAN.tiling)):
            block = work.depth // BLOCK + step * PLAN.k_tiles
            fill_scales(stages, position, buffers, scales, work, block, n, k, A, B, PLAN)
            position += 1


@gluon.jit
def _total(stages, first, steps, left, right, buffers, SLAB: gl.constexpr, PLAN: gl.constexpr):
    if PLAN.scaling == "none" or PLAN.scaling == "tensor":
        pending = products.first_step(stages, first, left, right, SLAB, PLAN)
        for position in range(first + 1, first + steps):
            pending = products.step(pending, stages, position, left, right, SLAB, False, PLAN)
        return products.finished(pending, stages, first + steps - 1, PLAN)[0]
    else:
        return summed(stages, first, steps, left, right, buffers if PLAN.scaling == "block" else None, SLAB, PLAN)


@gluon.jit
def _consume(SLAB: gl.constexpr, shared, left, right, scales, routing, out, edge, finishing, sizes, PLAN: gl.constexpr):
    stages, places, buffers, staging = shared
    m, n, k, _ = sizes
    SWAPPED: gl.constexpr = PLAN.writing.swapped
    steps = steps_of_work(k, PLAN.tiling)
    gl.assume(steps > 0)
    works = experts.tile_count(routing, _lanes(PLAN), m, n, PLAN.tiling) * PLAN.tiling.splits
    for index in range(gl.cdiv(works - gl.program_id(0), gl.num_programs(0))):
        top, column, end, tile, split, expert = notes.read(places, ring.wait(stages, index * steps), 6)
        top, column = top + SLAB * PLAN.left.rows * (1 - SWAPPED), column + SLAB * PLAN.left.rows * SWAPPED
        # Also where none of these rows is the expert's: skipping those gained nothing clear on an H100.
        total = _total(stages, index * steps, steps, left, right, buffers, SLAB, PLAN)
        if PLAN.scaling == "row":
            total = scaled_by_rows(total, scales, expert, top, column, end, n, SWAPPED)
        elif PLAN.scaling == "tensor":
            total *= tensor_factor(scales, expert)
        place = top, on_tile_edge(column), end, n, tile * PLAN.left.slabs + SLAB, split
        write_rows(
            (total,), place, out, edge, finishing, (staging, SLAB, PLAN.store_buffers), PLAN.writing, PLAN.edge_writing
        )
    if PLAN.store_buffers > 0:
        hopper.tma.store_wait(0)


@gluon.jit
def _play(ROLE: gl.constexpr, shared, left, right, scales, routing, out, edge, finishing, sizes, PLAN: gl.constexpr):
    if ROLE < PLAN.left.slabs:
        _consume(ROLE, shared, left, right, scales, routing, out, edge, finishing, sizes, PLAN)
    elif ROLE == PLAN.left.slabs:
        _produce(shared[0], shared[1], left, right, routing, sizes, PLAN)
    else:
        _produce_scales(shared[0], shared[2], scales, routing, sizes, PLAN)


@gluon.jit(do_not_specialize=["m", "n", "k", "group", "a_outer", "b_outer", "b_expert"])
def hopper_scaled_matmul(
    a, b, out, edge, scales, a_outer, b_outer, b_expert, routing, finishing, m, n, k, group, PLAN: gl.constexpr
):
    SWAPPED: gl.constexpr = PLAN.writing.swapped
    CONSUMERS: gl.constexpr = PLAN.left.slabs
    BLOCKS: gl.constexpr = 1 if PLAN.scaling == "block" else 0
    left = products.allocated((b,) if SWAPPED else (a,), PLAN.left, PLAN)
    right = products.allocated((a,) if SWAPPED else (b,), PLAN.right, PLAN)
    staging = staging_buffers(out, CONSUMERS * PLAN.store_buffers)
    buffers = ()
    if BLOCKS:
        buffers = scale_buffers(PLAN.right if SWAPPED else PLAN.left, PLAN.left if SWAPPED else PLAN.right, PLAN)
    # Each lane of the scales' warp arrives once its own copies have landed.
    shared = ring.make_ring(PLAN.stages, 1 + 32 * BLOCKS, CONSUMERS), notes.make_notes(PLAN.stages), buffers, staging
    hopper.fence_async_shared()  # the copy engine must see the barriers initialised
    sizes = m, n, k, group
    factors = () if scales is None else scales
    if PLAN.scaling == "row" or PLAN.scaling == "block":
        factors = Scales(scales[0], scales[1], scales[2], scales[3], a_outer, b_outer, b_expert)
    # One expression, as an assignment would turn the constants in the list into run-time values.
    gl.warp_specialize(
        [
            (_play, (role, shared, left, right, factors, routing, out, edge, finishing, sizes, PLAN))
            for role in (0, 1, 2, 3, 4)[: CONSUMERS + 1 + BLOCKS]
        ],
        (4,) * (CONSUMERS - 1) + (1,) * (1 + BLOCKS),
        (PLAN.registers,) * (CONSUMERS - 1) + (PRODUCER_REGISTERS,) * (1 + BLOCKS),
    )
