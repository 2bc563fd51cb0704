"""The producer-consumer pipeline: a ring of shared-memory stages, each with a "full" and an "empty" mbarrier.

Both sides count the stages that they have passed; that position gives the stage and the barriers' phase.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


class Ring(NamedTuple):
    full: Any
    empty: Any


@gluon.jit
def make_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr):
    """Make none that goes unused: Triton would reuse its memory, which is undefined for a barrier not invalidated."""
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def make_ring(STAGES: gl.constexpr, PRODUCERS: gl.constexpr, CONSUMERS: gl.constexpr):
    """For so many producers filling, and so many consumers reading, each stage."""
    return Ring(make_barriers(STAGES, PRODUCERS), make_barriers(STAGES, CONSUMERS))


@gluon.jit
def wait_empty(ring, position):
    """Waits until the stage is empty, and returns it."""
    STAGES: gl.constexpr = ring.full.shape[0]
    stage = position % STAGES
    # A new barrier counts as having passed the odd phase, so the first lap does not wait.
    mbarrier.wait(ring.empty.index(stage), (position // STAGES & 1) ^ 1)
    return stage


@gluon.jit
def acquire(ring, position, BYTES: gl.constexpr):
    """Waits until the stage is empty. Returns it, and the barrier on which this producer's copies must complete."""
    stage = wait_empty(ring, position)
    mbarrier.expect(ring.full.index(stage), BYTES)
    return stage, ring.full.index(stage)


@gluon.jit
def wait(ring, position):
    """Waits until the stage is full, and returns it."""
    STAGES: gl.constexpr = ring.full.shape[0]
    stage = position % STAGES
    mbarrier.wait(ring.full.index(stage), position // STAGES & 1)
    return stage


@gluon.jit
def release(ring, position):
    STAGES: gl.constexpr = ring.full.shape[0]
    mbarrier.arrive(ring.empty.index(position % STAGES))


_INFO_WORDS = gl.constexpr(8)


@gluon.jit
def make_tile_info(STAGES: gl.constexpr):
    """Room for the coordinates that a producer leaves with a stage, so that consumers need not work them out again."""
    return gl.allocate_shared_memory(gl.int32, [STAGES * _INFO_WORDS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def write_tile_info(info, stage, values):
    """Between waiting for the stage to be empty and arriving on its full barrier."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    for index in gl.static_range(len(values)):
        info.index(stage * _INFO_WORDS + index).store(gl.zeros([1], gl.int32, layout) + values[index])


@gluon.jit
def read_tile_info(info, stage, COUNT: gl.constexpr):
    """While the stage is full."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    return [
        gl.sum(info.index(stage * _INFO_WORDS + index).load(layout), 0) for index in (0, 1, 2, 3, 4, 5, 6, 7)[:COUNT]
    ]
