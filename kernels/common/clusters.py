"""How a cluster of one, two or four CTAs shares out a tile. Neighbours are pairs, and each CTA has 128 rows.

A spread gives, for each bit of a CTA's number, the step between blocks that it stands for. Zeros mean a copy.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.blackwell import TensorMemoryLayout, TensorMemoryScalesLayout


@gluon.constexpr_function
def divided(ctas, rank, axis):
    """Each CTA has a share of its own along `axis`."""
    return [[1 << bit if each == axis else 0 for each in range(rank)] for bit in range(ctas.bit_length() - 1)]


@gluon.constexpr_function
def copied(ctas, rank):
    return divided(ctas, rank, None)


@gluon.constexpr_function
def halved(ctas, rank, axis):
    """Divided within a pair, and the same in every pair."""
    return divided(ctas, rank, axis)[:1] + copied(ctas, rank)[1:]


@gluon.constexpr_function
def accumulator_layout(ctas, columns):
    if ctas == 1:  # a Triton without pairs takes no spread
        return TensorMemoryLayout((128, columns), 1)
    return TensorMemoryLayout((128, columns), 1, cga_layout=divided(ctas, 2, 0), two_ctas=True)


@gluon.constexpr_function
def scales_layout(ctas, of_a):
    if ctas == 1:
        return TensorMemoryScalesLayout()
    return TensorMemoryScalesLayout(cga_layout=divided(ctas, 2, 0) if of_a else copied(ctas, 2))


@gluon.constexpr_function
def lanes_layout(ctas, warps, lanes):
    """For the tile scheduler. Every warp of every CTA has all the lanes."""
    return gl.BlockedLayout([lanes // 32], [32], [warps], [0], copied(ctas, 1))
