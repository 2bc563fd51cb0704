"""The portable matmul, in plain Triton. B is seen as [n, k], so that both operands are loaded alike."""

from dataclasses import dataclass

import triton
import triton.language as tl

from warptune.kernels.parts.constants import Constants
from warptune.kernels.parts.tiles import grouped_tile


@dataclass(frozen=True)
class Access(Constants):
    """How the kernel reaches one matrix: by a descriptor, or by (pointer, row stride, column stride)."""

    tma: bool
    transposed: bool
    vector: int


@dataclass(frozen=True)
class Plan(Constants):
    """All that is fixed when the kernel is built."""

    block_m: int
    block_n: int
    block_k: int
    splits: int
    persistent: bool
    store_chunks: int
    a: Access
    b: Access
    out: Access
    ragged_k: bool
    wide: bool
    precision: str
    upcast: bool  # the interpreter's bfloat16 dot is wrong


@triton.jit
def _multiple(value, OF: tl.constexpr):
    """The same value, in a form that tells the compiler what divides it, so that it can vectorise."""
    return value // OF * OF


@triton.jit
def _addressed(matrix, rows, columns, height, width, ACCESS: tl.constexpr, WIDE: tl.constexpr):
    """A tile's pointers, and which of its rows and columns lie inside the matrix."""
    base, row_stride, column_stride = matrix
    if WIDE:
        rows, columns = rows.to(tl.int64), columns.to(tl.int64)
    if ACCESS.vector == 0:
        pointers = base + rows[:, None] * row_stride + columns[None, :] * column_stride
    elif ACCESS.transposed:
        pointers = base + rows[:, None] + columns[None, :] * _multiple(column_stride, ACCESS.vector)
        height = _multiple(height, ACCESS.vector)
    else:
        pointers = base + rows[:, None] * _multiple(row_stride, ACCESS.vector) + columns[None, :]
        width = _multiple(width, ACCESS.vector)
    return pointers, rows[:, None] < height, columns[None, :] < width


@triton.jit
def _load(operand, top, left, height, k, ROWS: tl.constexpr, ACCESS: tl.constexpr, PLAN: tl.constexpr):
    if ACCESS.tma:
        tile = operand.load([left, top]).T if ACCESS.transposed else operand.load([top, left])
    else:
        rows, columns = top + tl.arange(0, ROWS), left + tl.arange(0, PLAN.block_k)
        pointers, inside, inside_k = _addressed(operand, rows, columns, height, k, ACCESS, PLAN.wide)
        tile = tl.load(pointers, inside & inside_k if PLAN.ragged_k else inside, 0.0)
    return tile.to(tl.float32) if PLAN.upcast else tile


@triton.jit
def _store_chunk(out, values, top, left, m, n, PLAN: tl.constexpr):
    if PLAN.out.tma and PLAN.out.transposed:
        out.store([left, top], values.to(out.dtype).T)
    elif PLAN.out.tma:
        out.store([top, left], values.to(out.dtype))
    else:
        rows, columns = top + tl.arange(0, values.shape[0]), left + tl.arange(0, values.shape[1])
        pointers, inside_m, inside_n = _addressed(out, rows, columns, m, n, PLAN.out, PLAN.wide)
        tl.store(pointers, values, inside_m & inside_n)


@triton.jit
def _store(out, values, top, left, m, n, CHUNKS: tl.constexpr, PLAN: tl.constexpr):
    """Writes the tile in column chunks, which need less shared memory and so leave room for another stage."""
    if CHUNKS == 1:
        _store_chunk(out, values, top, left, m, n, PLAN)
    else:
        HALF: tl.constexpr = values.shape[1] // 2
        first, second = values.reshape(values.shape[0], 2, HALF).permute(0, 2, 1).split()
        _store(out, first, top, left, m, n, CHUNKS // 2, PLAN)
        _store(out, second, top, left + HALF, m, n, CHUNKS // 2, PLAN)


@triton.jit
def _store_split(out, partial, partials, arrivals, tile, split, top, left, m, n, PLAN: tl.constexpr):
    """The last split to arrive sums them all in a fixed order, so the result is the same in every run."""
    SIZE: tl.constexpr = PLAN.block_m * PLAN.block_n
    rows = tl.arange(0, PLAN.block_m)[:, None]
    slots = partials + tl.cast(tile, tl.int64) * (PLAN.splits * SIZE) + rows * PLAN.block_n + tl.arange(0, PLAN.block_n)
    inside = top + rows < m
    tl.store(slots + split * SIZE, partial, inside)
    tl.debug_barrier()  # one thread signals for all
    if tl.atomic_add(arrivals + tile, 1, sem="acq_rel") == PLAN.splits - 1:
        total = tl.zeros_like(partial)
        for other in tl.static_range(PLAN.splits):
            total += tl.load(slots + other * SIZE, inside, 0.0, cache_modifier=".cg")
        _store(out, total, top, left, m, n, PLAN.store_chunks, PLAN)
        tl.store(arrivals + tile, 0)


@triton.jit
def _compute(work, a, b, out, partials, arrivals, m, n, k, group, PLAN: tl.constexpr):
    tile, split = work // PLAN.splits, work % PLAN.splits
    row, column = grouped_tile(tile, tl.cdiv(m, PLAN.block_m), tl.cdiv(n, PLAN.block_n), group)
    top, left = row * PLAN.block_m, column * PLAN.block_n
    steps = tl.cdiv(k, PLAN.block_k * PLAN.splits)
    total = tl.zeros((PLAN.block_m, PLAN.block_n), tl.float32)
    for step in range(steps):
        depth = (split * steps + step) * PLAN.block_k
        a_tile = _load(a, top, depth, m, k, PLAN.block_m, PLAN.a, PLAN)
        b_tile = _load(b, left, depth, n, k, PLAN.block_n, PLAN.b, PLAN)
        total = tl.dot(a_tile, b_tile.T, total, input_precision=PLAN.precision)
    if PLAN.splits == 1:
        _store(out, total, top, left, m, n, PLAN.store_chunks, PLAN)
    else:
        _store_split(out, total, partials, arrivals, tile, split, top, left, m, n, PLAN)


# Sizes are not specialised on, so that problems share builds.
@triton.jit(do_not_specialize=["m", "n", "k", "group"])
def portable_matmul(a, b, out, partials, arrivals, m, n, k, group, PLAN: tl.constexpr):
    if PLAN.persistent:
        works = tl.cdiv(m, PLAN.block_m) * tl.cdiv(n, PLAN.block_n) * PLAN.splits
        # Flattening lets the next tile's loads start under this tile's store.
        for work in tl.range(tl.program_id(0), works, tl.num_programs(0), flatten=PLAN.splits == 1):
            _compute(work, a, b, out, partials, arrivals, m, n, k, group, PLAN)
    else:
        _compute(tl.program_id(0), a, b, out, partials, arrivals, m, n, k, group, PLAN)
