"""The epilogue: from accumulators to memory, through the split-K reduction, the fused function and the conversion.

It serves plain Triton and Gluon alike. The two things that differ come in as functions: `AXES(tile)` gives a column
of the tile's row numbers and a row of its column numbers, and `STORE` sends a chunk out by TMA.
"""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from warptune.kernels.common.addressing import Access, addressed
from warptune.kernels.common.compat import tma_store
from warptune.kernels.common.constants import Constants
from warptune.kernels.common.sizes import LARGEST_SIZE
from warptune.kernels.common.tma import clipped

_PAST_ANY_SIZE = tl.constexpr(LARGEST_SIZE)


class EpilogueArgs(NamedTuple):
    """What the epilogue needs beside the output. What a problem does not have is None."""

    scale: Any
    bias: Any
    residual: Any
    function: Any
    extras: Any
    partials: Any
    arrivals: Any


@dataclass(frozen=True)
class EpiloguePlan(Constants):
    out: Access | None  # None where the epilogue does the storing
    bias: Access | None
    residual: Access | None
    splits: int
    chunks: int
    swapped: bool  # the accumulators hold the tile transposed
    widest: int = 0  # the most columns of the accumulators that count, if the tile's ends may cut them short

    def through(self, out: Access) -> "EpiloguePlan":
        """The same, with another way to the output."""
        return replace(self, out=out)


@triton.jit
def plain_axes(tile):
    return tl.arange(0, tile.shape[0])[:, None], tl.arange(0, tile.shape[1])[None, :]


@triton.jit
def store_tile(
    accs, coords, out, epi_args, staging, AXES: tl.constexpr, STORE: tl.constexpr, EPILOGUE: tl.constexpr, biases=None
):
    """`accs` holds one accumulator, or a gate's and its partner's. `coords` is (top, left, m, n, slot, split).
    `biases` is for a caller that asked `load_biases` earlier, so as not to wait for them now.

    With split-K each split leaves its sums in the slot. The last to arrive adds them all in a fixed order, so the
    result is the same in every run, and no program ever waits for another.
    """
    top, left, m, n, slot, split = coords
    if EPILOGUE.splits == 1:
        _store_whole(accs, biases, top, left, m, n, out, epi_args, staging, AXES, STORE, EPILOGUE)
    else:
        SIZE: tl.constexpr = accs[0].shape[0] * accs[0].shape[1]
        STRIDE: tl.constexpr = SIZE * len(accs)
        rows, columns = AXES(accs[0])
        # In strips of eight columns, as the matrix units hold them, so that a warp's accesses are contiguous.
        offsets = columns // 8 * (8 * accs[0].shape[0]) + rows * 8 + columns % 8
        sums = epi_args.partials + tl.cast(slot, tl.int64) * (EPILOGUE.splits * STRIDE) + offsets
        used = None if EPILOGUE.widest == 0 else (columns < EPILOGUE.widest) & (
            columns // 8 * 8 < (m - top if EPILOGUE.swapped else n - left)
        )  # fmt: skip
        for part in tl.static_range(len(accs)):
            tl.store(sums + (split * STRIDE + part * SIZE), accs[part], used)
        tl.debug_barrier()  # one thread signals for all
        if tl.atomic_add(epi_args.arrivals + slot, 1, sem="acq_rel") == EPILOGUE.splits - 1:
            summed = [
                _sum_of_splits(accs[part], sums + part * SIZE, used, split, STRIDE, EPILOGUE.splits)
                for part in (0, 1)[: len(accs)]
            ]
            _store_whole(summed, biases, top, left, m, n, out, epi_args, staging, AXES, STORE, EPILOGUE)
            tl.store(epi_args.arrivals + slot, 0)


@triton.jit
def _sum_of_splits(own, sums, used, own_split, STRIDE: tl.constexpr, SPLITS: tl.constexpr):
    if SPLITS == 2:  # either order gives the same bits
        acc = own + tl.load(sums + (1 - own_split) * STRIDE, used, cache_modifier=".cg")
    else:
        acc = tl.load(sums, used, cache_modifier=".cg")
        for split in tl.static_range(1, SPLITS):
            acc += tl.load(sums + split * STRIDE, used, cache_modifier=".cg")
    return acc


@triton.jit
def _store_whole(
    accs, biases, top, left, m, n, out, epi_args, staging,
    AXES: tl.constexpr, STORE: tl.constexpr, EPILOGUE: tl.constexpr,
):  # fmt: skip
    # The bias is added before the tile is cut up, so that its loads are waited for once and not for each chunk.
    loaded = load_biases(accs[0], left, n, epi_args, AXES, EPILOGUE) if biases is None else biases
    biased = [_scaled_and_biased(accs[part], loaded, part, epi_args) for part in (0, 1)[: len(accs)]]
    _store_chunks(biased, top, left, m, n, out, epi_args, staging, 0, EPILOGUE.chunks, AXES, STORE, EPILOGUE)


@triton.jit
def _store_chunks(
    accs, top, left, m, n, out, epi_args, staging,
    FIRST: tl.constexpr, COUNT: tl.constexpr, AXES: tl.constexpr, STORE: tl.constexpr, EPILOGUE: tl.constexpr,
):  # fmt: skip
    """Column chunks need less shared memory than a whole tile, which leaves room for more stages."""
    if COUNT > 1:
        HALF: tl.constexpr = accs[0].shape[1] // 2
        halves = [acc.reshape(acc.shape[0], 2, HALF).permute(0, 2, 1).split() for acc in accs]
        for side in tl.static_range(2):
            down, across = top + side * HALF * EPILOGUE.swapped, left + side * HALF * (1 - EPILOGUE.swapped)
            _store_chunks(
                [pair[side] for pair in halves], down, across, m, n, out, epi_args, staging,
                FIRST + side * COUNT // 2, COUNT // 2, AXES, STORE, EPILOGUE,
            )  # fmt: skip
    elif EPILOGUE.widest == 0:
        _store_chunk(accs, top, left, m, n, out, epi_args, staging, FIRST, AXES, STORE, EPILOGUE)
    elif FIRST * accs[0].shape[1] < EPILOGUE.widest:  # noqa: SIM102 (decided when it is built)
        if top < m if EPILOGUE.swapped else left < n:
            _store_chunk(accs, top, left, m, n, out, epi_args, staging, FIRST, AXES, STORE, EPILOGUE)


@triton.jit
def _store_chunk(
    accs, top, left, m, n, out, epi_args, staging,
    CHUNK: tl.constexpr, AXES: tl.constexpr, STORE: tl.constexpr, EPILOGUE: tl.constexpr,
):  # fmt: skip
    upright = [acc.permute(1, 0) for acc in accs] if EPILOGUE.swapped else accs
    rows, columns = AXES(upright[0])
    values = _fused(upright, top + rows, left + columns, m, n, out, epi_args, EPILOGUE)
    if EPILOGUE.out is not None:
        if EPILOGUE.out.tma:
            if EPILOGUE.out.transposed:
                STORE(out, staging, values.to(out.dtype).permute(1, 0), (left, top, n, m), CHUNK)
            else:
                STORE(out, staging, values.to(out.dtype), (top, left, m, n), CHUNK)
        else:
            pointers, in_m, in_n = addressed(out, top + rows, left + columns, m, n, EPILOGUE.out)
            tl.store(pointers, _detached(values), in_m & in_n)


@triton.jit
def _detached(values):
    """ptxas runs every wgmma alone if an accumulator itself is converted element by element."""
    return values + 0.0


@triton.jit
def _fused(accs, rows, columns, m, n, out, epi_args, EPILOGUE: tl.constexpr):
    """The function of the total, times its partner if it is a gate, plus the residual."""
    values = accs[0]
    inside = (rows < m) & (columns < n)
    own_rows, own_columns = rows.to(tl.int64), columns.to(tl.int64)
    if EPILOGUE.widest > 0:  # a function that masks by the product's sizes must not reach into the next tile
        own_rows += tl.where(rows < m, 0, _PAST_ANY_SIZE)
        own_columns += tl.where(columns < n, 0, _PAST_ANY_SIZE)
    if EPILOGUE.out is None:
        # Outside the tile an accumulator may hold anything, which would survive a product with the mask.
        epi_args.function(tl.where(inside, _detached(values), 0.0), own_rows, own_columns, inside, out, epi_args.extras)
    elif epi_args.function is not None:
        values = epi_args.function(values, own_rows, own_columns, inside, epi_args.extras)
    if len(accs) == 2:
        values *= accs[1]
    if epi_args.residual is not None:
        pointers, in_m, in_n = addressed(epi_args.residual, rows, columns, m, n, EPILOGUE.residual)
        values += tl.load(pointers, in_m & in_n).to(tl.float32)
    return values


@triton.jit
def load_biases(tile, left, n, epi_args, AXES: tl.constexpr, EPILOGUE: tl.constexpr):
    """One for each accumulator that is laid out like `tile`, or none."""
    biases = ()
    if epi_args.bias is not None:
        rows, columns = AXES(tile)
        along = left + (rows if EPILOGUE.swapped else columns)
        for part in tl.static_range(len(epi_args.bias)):
            pointers, _, inside = addressed(epi_args.bias[part], tl.cast(0, tl.int32), along, 1, n, EPILOGUE.bias)
            biases += (tl.load(pointers, inside),)
    return biases


@triton.jit
def _scaled_and_biased(acc, biases, PART: tl.constexpr, epi_args):
    if epi_args.scale is not None:
        acc *= tl.load(epi_args.scale).to(tl.float32)
    if epi_args.bias is not None:
        acc += biases[PART].to(tl.float32)
    return acc


@gluon.jit
def gluon_axes(tile):
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, tile.type.layout))
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, tile.type.layout))
    return rows[:, None], columns[None, :]


@gluon.jit
def staging_buffers(out, COUNT: gl.constexpr):
    if COUNT > 0:
        return gl.allocate_shared_memory(out.dtype, [COUNT] + out.block_type.shape, out.layout)  # noqa: RUF005
    else:
        return ()


@gluon.jit
def store_by_tma(out, staging, values, bounds, CHUNK: gl.constexpr):
    """`staging` is (buffers, which writer this is, how many buffers each has). The chunks take those in turn.

    `bounds` are the chunk's first row and column, and where it must end, which only a `clipping_descriptor` heeds.
    """
    COUNT: gl.constexpr = staging[2]
    buffer = staging[0].index(staging[1] * COUNT + CHUNK % COUNT)
    hopper.tma.store_wait(COUNT - 1 if CHUNK > 0 else 0)  # the tile before may have ended in any buffer
    if len(buffer.shape) == 2:
        buffer.store(values)
        at = bounds[0], bounds[1]
    else:
        buffer.reshape(values.shape).store(values)
        at = clipped(out, bounds[0], bounds[1], bounds[2], bounds[3])
    hopper.fence_async_shared()
    tma_store(out, at, buffer)


@gluon.jit
def store_rows(accs, coords, out, edge, epi_args, staging, EPILOGUE: gl.constexpr, EDGE: gl.constexpr):
    """`store_tile`, for rows that may end inside the output. TMA would not stop there, so `edge` takes those."""
    if EDGE is None or coords[0] + accs[0].shape[1 if EPILOGUE.swapped else 0] <= coords[2]:
        store_tile(accs, coords, out, epi_args, staging, gluon_axes, store_by_tma, EPILOGUE)
    else:
        store_tile(accs, coords, edge, epi_args, staging, gluon_axes, store_by_tma, EDGE)
