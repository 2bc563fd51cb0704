"""The main loop of Hopper's matmuls: a producer fills the pipeline's stages by TMA, and consumers run `wgmma`.

A tile's size is only known at run time, and so are the stages' size and number. They are carved from one buffer of
swizzle atoms, which starts shared memory. Its first atom holds the barriers. A stage has the left operand's K tiles,
and then the right one's.

A is on the left unless the operands are swapped. Each operand is a tuple of matrices: two for B under a gated epilogue.

With multicast two programs form a cluster, and their tiles share an operand. Each loads half of its boxes' rows into
both, so a stage is empty only once the consumers of both have read it.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from warptune.kernels.common import pipeline, wgmma
from warptune.kernels.common.compat import reinterpret_shared, tma_load
from warptune.kernels.common.constants import Constants
from warptune.kernels.common.epilogue import EpiloguePlan
from warptune.kernels.common.tile_scheduler import Tiling
from warptune.kernels.common.tma import multicast_box
from warptune.kernels.common.wgmma import ATOM_ROWS, SHARED_BASE, Mma

# The barriers of each kind. A position skips those that have no stage.
SLOTS = gl.constexpr(16)

# Of the barrier numbered $1, with the value $2.
_AT = f"{{ .reg .pred p; .reg .b32 at; mad.lo.u32 at, $1, 8, {SHARED_BASE.value}; "
_INIT = gl.constexpr(  # eight of them, but never the very first
    _AT
    + ".reg .pred q; .reg .b32 base, low; mov.u32 base, global_smem; shl.b32 low, base, 8; "
    + f"setp.ne.u32 q, low, {SHARED_BASE.value << 8}; @q trap; "
    + "elect.sync _|p, -1; setp.ne.and.u32 q, at, base, p; @q mbarrier.init.shared::cta.b64 [at], $2; "
    + "".join(f"@p mbarrier.init.shared::cta.b64 [at + {8 * index}], $2; " for index in range(1, 8))
    + "}"
)
_EXPECT = gl.constexpr(_AT + "elect.sync _|p, -1; @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [at], $2; }")
_ARRIVE = gl.constexpr(
    _AT + "elect.sync _|p, -1; setp.ne.and.u32 p, $2, 0, p; @p mbarrier.arrive.shared::cta.b64 _, [at]; }"
)
_ARRIVE_IN_BOTH = gl.constexpr(
    _AT
    + "elect.sync _|p, -1; setp.ne.and.u32 p, $2, 0, p; "
    + "".join(
        f"mapa.shared::cluster.u32 at, at, {rank}; @p mbarrier.arrive.shared::cluster.b64 _, [at]; " for rank in (0, 1)
    )
    + "}"
)
_WAIT = gl.constexpr(_AT + "again: mbarrier.try_wait.parity.shared::cta.b64 p, [at], $2; @!p bra.uni again; }")
_IDLE = gl.constexpr(2 * SLOTS.value)  # a barrier on which nothing arrives
_FIRST_OF_WARP = gl.constexpr(
    "mov.u32 $0, %tid.x; shr.u32 $0, $0, 5; shfl.sync.idx.b32 $0, $0, 0, 31, -1; shl.b32 $0, $0, 3;"
)
# In a cluster an address includes its program's rank. The shuffle keeps ptxas from asking for that at each use.
_ORIGIN = gl.constexpr(
    f"mov.u32 $0, global_smem; shfl.sync.idx.b32 $0, $0, 0, 31, -1; add.s32 $0, $0, -{SHARED_BASE.value}; "
    "shr.u32 $0, $0, 3;"
)
_JOIN = gl.constexpr(
    "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"
)


@dataclass(frozen=True)
class MainloopPlan(Constants):
    tiling: Tiling
    epilogue: EpiloguePlan
    mma: Mma
    atoms: int  # of the whole buffer
    slabs: int  # consumers that share a tile
    k_tiles: int
    many_boxes: bool  # the right operand takes as many loads as its tile's width needs
    overlap: int  # 1 if the next group of `wgmma`s is started before the last one is waited for, else 0
    registers: int
    store_buffers: int
    kernel: str = field(default="", kw_only=True)  # its name, by which PTX finds its descriptors


class Stages(NamedTuple):
    """A box is the rows of one load, and `right_atoms` the room for a part of the right operand's K tile."""

    ring: Any
    atoms: Any
    info: Any
    count: Any
    left_box: Any
    right_box: Any
    right_atoms: Any


@gluon.jit
def _origin(PLAN: gl.constexpr):
    """How many barriers' lengths this program's shared memory lies past `SHARED_BASE`."""
    if PLAN.tiling.multicast == "none":
        return 0
    else:
        return gl.inline_asm_elementwise(_ORIGIN, "=r", [], gl.int32, is_pure=True, pack=1)


@gluon.jit
def _on_barrier(TEXT: gl.constexpr, index, value, PLAN: gl.constexpr):
    """Gluon has no run-time byte count and no arrival by warp, and puts a `bar.sync` between its own operations."""
    operands = _origin(PLAN) + index, value
    gl.inline_asm_elementwise(TEXT, "=r,r,r,~{memory}", operands, gl.int32, is_pure=False, pack=1)


@gluon.jit
def make_stages(matrix, count, left_box, right_box, right_atoms, PRODUCERS: gl.constexpr, PLAN: gl.constexpr):
    """Each stage takes so many arrivals of producers, and one from each warp that reads it."""
    shape: gl.constexpr = [PLAN.atoms, matrix.block_type.shape[0], matrix.block_type.shape[1]]
    atoms = gl.allocate_shared_memory(matrix.dtype, shape, matrix.layout)
    barriers = reinterpret_shared(atoms.index(0), gl.int64, [PLAN.mma.swizzle, 1], mbarrier.MBarrierLayout())
    mbarrier.init(barriers.index(0), count=PRODUCERS)  # by Gluon, so that the build shows where it lies
    first = gl.inline_asm_elementwise(_FIRST_OF_WARP, "=r", [], gl.int32, is_pure=True, pack=1)
    READERS: gl.constexpr = 4 * PLAN.slabs * (1 if PLAN.tiling.multicast == "none" else 2)
    _on_barrier(_INIT, first, gl.where(first < SLOTS, PRODUCERS, READERS), PLAN)
    return Stages(barriers, atoms, pipeline.make_tile_info(SLOTS), count, left_box, right_box, right_atoms)


@gluon.jit
def make_idle_barrier(stages):
    """For `wait_full_if`."""
    mbarrier.init(stages.ring.index(_IDLE), count=1)


@gluon.constexpr_function
def single_warps(producers, multicast):
    """The roles beside the consumers. A cluster's barrier waits for every warp, so there none goes without one."""
    return producers if multicast == "none" else 4


@gluon.jit
def join_cluster(PLAN: gl.constexpr):
    """Each role's first step: the other program's barriers must be ready."""
    if PLAN.tiling.multicast != "none":
        gl.inline_asm_elementwise(_JOIN, "=r,~{memory}", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def leave_cluster(stages, position, PLAN: gl.constexpr):
    """A producer's last step: the program must outlast the other one's arrivals on its barriers."""
    if PLAN.tiling.multicast != "none":
        for _ in range(stages.count):
            wait_empty(position, PLAN)
            position = advanced(stages, position)


@gluon.jit
def position_after(stages, steps):
    return steps // stages.count * SLOTS + steps % stages.count


@gluon.jit
def advanced(stages, position):
    return gl.where(slot(position) + 1 == stages.count, position | (SLOTS - 1), position) + 1


@gluon.jit
def slot(position):
    return position & (SLOTS - 1)


@gluon.jit
def full_barrier(stages, position):
    return stages.ring.index(slot(position))


@gluon.jit
def wait_empty(position, PLAN: gl.constexpr):
    # A new barrier counts as having passed the odd phase, so the first lap does not wait.
    _on_barrier(_WAIT, SLOTS + slot(position), gl.where(position & SLOTS == 0, 1, 0), PLAN)


@gluon.jit
def wait_full(position, PLAN: gl.constexpr):
    _on_barrier(_WAIT, slot(position), gl.where(position & SLOTS == 0, 0, 1), PLAN)


@gluon.jit
def wait_full_if(really, position, PLAN: gl.constexpr):
    """With no branch around it."""
    parity = gl.where(really & (position & SLOTS == 0), 0, 1)
    _on_barrier(_WAIT, gl.where(really, slot(position), _IDLE), parity, PLAN)


@gluon.jit
def release(position, really, PLAN: gl.constexpr):
    TEXT: gl.constexpr = _ARRIVE if PLAN.tiling.multicast == "none" else _ARRIVE_IN_BOTH
    _on_barrier(TEXT, SLOTS + slot(position), gl.cast(really, gl.int32), PLAN)


@gluon.jit
def operands_at(stages, position, PLAN: gl.constexpr):
    """The first atoms of the stage's left and right operands."""
    LEFT: gl.constexpr = PLAN.k_tiles * PLAN.mma.left_parts * PLAN.mma.left_atoms
    left = 1 + slot(position) * (LEFT + PLAN.k_tiles * PLAN.mma.right_parts * stages.right_atoms)
    return left, left + LEFT


@gluon.jit
def address_of(atom, PLAN: gl.constexpr):
    return SHARED_BASE + 8 * _origin(PLAN) + atom * (ATOM_ROWS * PLAN.mma.swizzle)


@gluon.jit
def _load_box(stages, position, matrices, first, room, at, row, LEFT: gl.constexpr, PLAN: gl.constexpr):
    """One box of each K tile and part, from `row` of the tile on."""
    OF_B: gl.constexpr = LEFT == PLAN.epilogue.swapped
    TRANSPOSED: gl.constexpr = PLAN.mma.left_transposed if LEFT else PLAN.mma.right_transposed
    for k_tile in gl.static_range(PLAN.k_tiles):
        for part in gl.static_range(len(matrices)):
            atom = first + (k_tile * len(matrices) + part) * room + row // ATOM_ROWS
            down, across = at[0] + row, at[1] + k_tile * (PLAN.tiling.step_k // PLAN.k_tiles)
            corner = [across, down] if TRANSPOSED else [down, across]
            if PLAN.tiling.multicast == ("b" if OF_B else "a"):
                half = (gl.program_id(0) & 1) * ((stages.left_box if LEFT else stages.right_box) >> 1)
                address, barrier = address_of(atom + half // ATOM_ROWS, PLAN), address_of(0, PLAN) + 8 * slot(position)
                multicast_box(PLAN.kernel, OF_B + part, (corner[0] + half, corner[1]), address, barrier)
            else:
                tma_load(matrices[part], corner, full_barrier(stages, position), stages.atoms.index(atom))


@gluon.jit
def _load(stages, position, matrices, first, at, rows, LEFT: gl.constexpr, PLAN: gl.constexpr):
    MMA: gl.constexpr = PLAN.mma
    HEIGHT: gl.constexpr = MMA.left_atoms * ATOM_ROWS
    if LEFT:
        for top in gl.static_range(0, HEIGHT, MMA.swizzle // 2 if MMA.left_transposed else HEIGHT):
            _load_box(stages, position, matrices, first, MMA.left_atoms, at, top, LEFT, PLAN)
    elif PLAN.many_boxes:
        row = 0
        while row < rows:
            _load_box(stages, position, matrices, first, stages.right_atoms, at, row, LEFT, PLAN)
            row += stages.right_box
    else:
        _load_box(stages, position, matrices, first, stages.right_atoms, at, 0, LEFT, PLAN)


@gluon.jit
def loaded_rows(stages, width, PLAN: gl.constexpr):
    """Of the right operand, for a tile so wide."""
    return gl.cdiv(width, stages.right_box) * stages.right_box if PLAN.many_boxes else stages.right_box


@gluon.jit
def fill(
    stages, position, left, right, left_at, right_at, rows, LEFT: gl.constexpr, RIGHT: gl.constexpr, PLAN: gl.constexpr
):
    """Once the stage is empty. Each operand is loaded from a (row, depth). `rows` are the `loaded_rows`."""
    MMA: gl.constexpr = PLAN.mma
    HEIGHT: gl.constexpr = MMA.left_atoms * ATOM_ROWS
    left_rows = HEIGHT if MMA.left_transposed else stages.left_box
    all_rows = LEFT * MMA.left_parts * left_rows + RIGHT * MMA.right_parts * rows
    _on_barrier(_EXPECT, slot(position), all_rows * (PLAN.k_tiles * MMA.swizzle), PLAN)
    left_atom, right_atom = operands_at(stages, position, PLAN)
    for of_a in gl.static_range(2):  # B first, as weights are the likelier to miss the L2
        if LEFT and of_a != PLAN.epilogue.swapped:
            _load(stages, position, left, left_atom, left_at, rows, True, PLAN)
        elif RIGHT and of_a == PLAN.epilogue.swapped:
            _load(stages, position, right, right_atom, right_at, rows, False, PLAN)


@gluon.jit
def accumulate(stages, position, steps, width, SLAB: gl.constexpr, PLAN: gl.constexpr):
    """Starts all of a tile's `wgmma`s. Returns the accumulators for `drain`, and the last position that they read."""
    MMA: gl.constexpr = PLAN.mma
    accs = [wgmma.zero_accumulator(MMA) for _ in (0, 1)[: MMA.left_parts * MMA.right_parts]]
    last = 0  # not `position`: Triton would take an alias of it for unchanged by the loop
    gl.assume(steps > 0)
    for step in range(steps):
        wait_full(position, PLAN)
        left, right = operands_at(stages, position, PLAN)
        left += SLAB * MMA.rows // ATOM_ROWS
        accs = wgmma.multiply(accs, left, right, stages.right_atoms, width, PLAN.k_tiles, True, MMA)
        accs = wgmma.wait(accs, PLAN.overlap)
        if PLAN.overlap:
            release(last, step > 0, PLAN)
        else:
            release(position, True, PLAN)
        last, position = position, advanced(stages, position)
    return accs, last


@gluon.jit
def drain(accs, last, PLAN: gl.constexpr):
    if PLAN.overlap:
        accs = wgmma.wait(accs, 0)
        release(last, True, PLAN)
    return accs
