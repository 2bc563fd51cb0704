"""Blackwell's tensor memory, and rings whose stages the matrix unit reads or fills.

One warp starts the products and does not wait for them. So it never arrives at a barrier itself: it commits, and the
matrix unit arrives once all that the warp has started is done. In a pair of CTAs only the first starts products.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell

from warptune.kernels.common import pipeline
from warptune.kernels.common.compat import allocate_cluster_barriers, tensor_memory_registers


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr, ONE_FOR_A_PAIR: gl.constexpr):
    """Both CTAs arrive at a pair's barrier, and the compiler doubles its count. Only the first CTA waits there."""
    if gl.num_ctas() == 1:
        return pipeline.make_barriers(COUNT, ARRIVALS)
    else:
        barriers = allocate_cluster_barriers(COUNT, ONE_FOR_A_PAIR)
        for index in gl.static_range(COUNT):
            blackwell.mbarrier.init(barriers.index(index), count=ARRIVALS)
        return barriers


@gluon.jit
def make_operand_ring(STAGES: gl.constexpr):
    """A cluster's pairs load B for each other, so a stage is empty once every pair has committed."""
    return pipeline.Ring(_barriers(STAGES, 1, True), _barriers(STAGES, (gl.num_ctas() + 1) // 2, False))


@gluon.jit
def make_accumulator_ring(STAGES: gl.constexpr):
    return pipeline.Ring(_barriers(STAGES, 1, False), _barriers(STAGES, 1, True))


@gluon.jit
def release_when_read(operands, stage, buffers):
    """The layouts of `buffers` tell which of a cluster's CTAs fill this stage."""
    if gl.num_ctas() == 1:
        blackwell.tcgen05_commit(operands.empty.index(stage))
    else:
        blackwell.tcgen05_commit(operands.empty.index(stage), descs=buffers)


@gluon.jit
def publish_when_written(accumulators, stage):
    blackwell.tcgen05_commit(accumulators.full.index(stage))


@gluon.jit
def read_columns(accumulator, FIRST: gl.constexpr, COUNT: gl.constexpr):
    columns = accumulator.slice(FIRST, COUNT)
    return columns.load(tensor_memory_registers(columns.type, gl.num_warps()))


@gluon.jit
def write_columns(held, FIRST: gl.constexpr, values):
    columns = held.slice(FIRST, values.shape[1])
    columns.store(gl.convert_layout(values, tensor_memory_registers(columns.type, gl.num_warps()), assert_trivial=True))


@gluon.jit
def zeros_like_columns(accumulator, COUNT: gl.constexpr):
    columns = accumulator.slice(0, COUNT)
    return gl.zeros([columns.shape[0], COUNT], gl.float32, tensor_memory_registers(columns.type, gl.num_warps()))


@gluon.jit
def scales_by_row(tiles):
    """A view as [row, block along K] of [1, down, across, 2, 256]: swizzled tiles of 128 rows and 4 blocks.

    In a tile, each 16 bytes hold the scales of four rows that are 32 apart.
    """
    DOWN: gl.constexpr = tiles.shape[1]
    ACROSS: gl.constexpr = tiles.shape[2]
    return tiles.reshape((DOWN, ACROSS, 32, 4, 4)).permute((0, 3, 2, 1, 4)).reshape((DOWN * 128, ACROSS * 4))
