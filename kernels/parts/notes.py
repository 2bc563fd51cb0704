"""A few integers that a producer leaves with a stage, so that its consumers need not work them out again."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_ROOM = gl.constexpr(8)


@gluon.jit
def make_notes(STAGES: gl.constexpr):
    return gl.allocate_shared_memory(gl.int32, [STAGES * _ROOM, 1], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def post(notes, stage, values):
    """Between waiting for the stage to be empty and arriving on its full barrier."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    for index in gl.static_range(len(values)):
        notes.index(stage * _ROOM + index).store(gl.zeros([1], gl.int32, layout) + values[index])


@gluon.jit
def read(notes, stage, COUNT: gl.constexpr):
    """While the stage is full."""
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    return [gl.sum(notes.index(stage * _ROOM + index).load(layout), 0) for index in (0, 1, 2, 3, 4, 5, 6, 7)[:COUNT]]
