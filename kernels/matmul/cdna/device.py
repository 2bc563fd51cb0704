"""The CDNA matmul, in Gluon: a ring of swizzled LDS stages, which the waves that multiply also fill.

Triton cannot give waves roles of their own on these targets. So in each step every wave starts the loads of a later
step, and then multiplies the oldest stage. A stage holds a tile of each source: A, B, and under a gate B's partner.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.amd import cdna3
from triton.experimental.gluon.language.amd.cdna4 import async_copy

from warptune.kernels.common.addressing import Access, addressed
from warptune.kernels.common.compat import barrier
from warptune.kernels.common.constants import Constants
from warptune.kernels.common.epilogue import EpiloguePlan, gluon_axes, store_tile
from warptune.kernels.common.tile_scheduler import Tiling, corner_of_work, steps_of_work, tile_and_split, work_count


@dataclass(frozen=True)
class Side(Constants):
    """One operand's [rows, depth] tile, and its layouts: as it is loaded, in LDS, and as MFMA takes it."""

    rows: int
    depth: int
    access: Access
    loaded: Any
    shared: Any
    fragments: Any


@dataclass(frozen=True)
class Plan(Constants):
    tiling: Tiling
    epilogue: EpiloguePlan
    a: Side
    b: Side
    sums: Any  # the accumulators' layout
    stages: int
    direct: bool  # loads go straight to LDS, and not through registers
    persistent: bool


class Source(NamedTuple):
    """The rows of a matrix from `top`, as far along K as `end`."""

    matrix: Any
    top: Any
    height: Any
    end: Any


@gluon.jit
def _window(source, depth, SIDE: gl.constexpr):
    """A buffer load's base, offsets and mask. Offsets have 32 bits, so they count from the tile's own corner."""
    corner, _, _ = addressed(source.matrix, source.top, depth, source.height, source.end, SIDE.access)
    if SIDE.access.vector > 1:
        corner = gl.multiple_of(corner, 2 * SIDE.access.vector)
    rows, columns = gluon_axes(gl.zeros([SIDE.rows, SIDE.depth], gl.int32, SIDE.loaded))
    offsets, inside, inside_k = addressed(
        (0, source.matrix[1], source.matrix[2]),
        rows, columns, source.height - source.top, source.end - depth, SIDE.access,
    )  # fmt: skip
    return corner, offsets.to(gl.int32), inside & inside_k


@gluon.jit
def _fetch(sources, depth, PLAN: gl.constexpr):
    """One step's tiles, on their way into registers. A masked buffer load touches no memory, and gives zeros."""
    tiles = ()
    if not PLAN.direct:
        for index in gl.static_range(len(sources)):
            corner, offsets, inside = _window(sources[index], depth, PLAN.a if index == 0 else PLAN.b)
            tiles += (cdna3.buffer_load(corner, offsets, inside),)
    return tiles


@gluon.jit
def _fill(stage, fetched, sources, depth, PLAN: gl.constexpr):
    """Starts the tiles at `depth` into the stage. Through registers they are `fetched`, and the next are returned."""
    for index in gl.static_range(len(sources)):
        if PLAN.direct:
            corner, offsets, inside = _window(sources[index], depth, PLAN.a if index == 0 else PLAN.b)
            async_copy.buffer_load_to_shared(stage[index], corner, offsets, inside)
        else:
            stage[index].store(fetched[index])
    if PLAN.direct:
        async_copy.commit_group()
    return _fetch(sources, depth + PLAN.tiling.step_k, PLAN)


@gluon.jit
def _settle(PENDING: gl.constexpr, PLAN: gl.constexpr):
    """After it, all but the last `PENDING` fills can be read, and no wave still reads an earlier stage."""
    if PLAN.direct:
        # The compiler puts a barrier after the wait. One of ours would, in Triton 3.6, wait for every fill.
        async_copy.wait_group(PENDING)
    else:
        barrier()


@gluon.jit
def _read(buffer, SIDE: gl.constexpr, PLAN: gl.constexpr):
    if PLAN.direct:
        # A plain load would wait for the fills of all the other stages too.
        return async_copy.load_shared_relaxed(buffer, SIDE.fragments)
    else:
        return buffer.load(SIDE.fragments)


@gluon.jit
def _multiply(stage, accs, PLAN: gl.constexpr):
    a = _read(stage[0], PLAN.a, PLAN)
    sums = ()
    for part in gl.static_range(len(accs)):
        sums += (cdna3.mfma(a, _read(stage[1 + part].permute((1, 0)), PLAN.b, PLAN), accs[part]),)
    return sums


@gluon.jit
def _accumulate(sources, depth, steps, PLAN: gl.constexpr):
    """Step `s` goes through stage `s % stages`, which is filled `stages - 1` steps before."""
    AHEAD: gl.constexpr = PLAN.stages - 1
    # Separate allocations let the compiler see that stages do not overlap, or it would add a barrier to each step.
    ring = ()
    for _ in gl.static_range(PLAN.stages):
        stage = ()
        for index in gl.static_range(len(sources)):
            stage += (_buffer(sources[index], PLAN.a if index == 0 else PLAN.b),)
        ring += (stage,)
    zeros = gl.zeros([PLAN.a.rows, PLAN.b.rows], gl.float32, PLAN.sums)
    accs = (zeros, zeros) if len(sources) == 3 else (zeros,)

    fetched = _fetch(sources, depth, PLAN)
    for slot in gl.static_range(AHEAD):
        fetched = _fill(ring[slot], fetched, sources, depth, PLAN)
        depth += PLAN.tiling.step_k
    for _lap in range(steps // PLAN.stages):
        for slot in gl.static_range(PLAN.stages):
            _settle(AHEAD - 1, PLAN)
            fetched = _fill(ring[(slot + AHEAD) % PLAN.stages], fetched, sources, depth, PLAN)
            depth += PLAN.tiling.step_k
            if AHEAD == 0:
                barrier()
            accs = _multiply(ring[slot], accs, PLAN)
    # What is left of a lap is in the ring already. Fills past the end must land too, before the LDS is used again.
    _settle(0, PLAN)
    for slot in gl.static_range(AHEAD):
        if slot < steps % PLAN.stages:
            accs = _multiply(ring[slot], accs, PLAN)
    return accs


@gluon.jit
def _buffer(source, SIDE: gl.constexpr):
    return gl.allocate_shared_memory(source.matrix[0].dtype.element_ty, [SIDE.rows, SIDE.depth], SIDE.shared)


@gluon.jit
def _compute(work, a, b, partner, out, epi_args, sizes, PLAN: gl.constexpr):
    m, n, k, group = sizes
    TILING: gl.constexpr = PLAN.tiling
    top, left, depth = corner_of_work(work, m, n, k, group, TILING)
    steps = steps_of_work(k, TILING)
    end = gl.minimum(k, depth + steps * TILING.step_k)
    sources = Source(a, top, m, end), Source(b, left, n, end)
    if partner is not None:
        sources += (Source(partner, left, n, end),)
    accs = _accumulate(sources, depth, steps, PLAN)
    tile, split = tile_and_split(work, m, n, TILING)
    coords = top, left, m, n, tile, split
    store_tile(accs, coords, out, epi_args, None, gluon_axes, None, PLAN.epilogue)


@gluon.jit(do_not_specialize=["m", "n", "k", "group"])
def cdna_matmul(a, b, partner, out, epi_args, m, n, k, group, PLAN: gl.constexpr):
    sizes = m, n, k, group
    if PLAN.persistent:
        for work in range(gl.program_id(0), work_count(m, n, PLAN.tiling), gl.num_programs(0)):
            _compute(work, a, b, partner, out, epi_args, sizes, PLAN)
            barrier()  # the next tile's first fills overwrite what slower waves may still be reading
    else:
        _compute(gl.program_id(0), a, b, partner, out, epi_args, sizes, PLAN)
