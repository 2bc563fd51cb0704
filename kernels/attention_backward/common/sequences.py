"""Padded and packed sequences under one description, and the mask between their queries and keys.

A head's rows are cut into slots of one block each, and each sequence starts a new slot. The slots cover the padding
too, since its gradients must be written as zeros.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from warptune.kernels.attention.common.sequences import clamped, packed_slots, packed_span, packed_tile
from warptune.kernels.attention.tensors import Tensors
from warptune.kernels.attention_backward.problem import LONGEST, BackwardProblem
from warptune.kernels.common.sizes import ceil_div

# The slot of the workspaces that have something for each query. Every block of queries divides it.
WORKSPACE_BLOCK = tl.constexpr(128)


class Tables(NamedTuple):
    """Of the queries or of the keys. Any may be None."""

    lengths: Any
    starts: Any
    offsets: Any


class Sizes(NamedTuple):
    """Pass each to a kernel as an argument that it is not specialised on, and make this there.

    The rows are the tensors' third axis. A query sees the keys from less than `behind` before its position to `ahead`
    after it.
    """

    batch: Any
    kv_heads: Any
    group: Any
    q_rows: Any
    kv_rows: Any
    workspace_rows: Any  # of each head
    ahead: Any
    behind: Any


class Span(NamedTuple):
    """A sequence owns `room` rows from `base`, at `batch` on the first axis. `length` of them from `start` are real."""

    batch: Any
    base: Any
    room: Any
    start: Any
    length: Any


def tables_of(tensors: Tensors) -> tuple[Tables, Tables]:
    return (
        Tables(tensors.q_lengths, None, tensors.q_offsets),
        Tables(tensors.kv_lengths, tensors.kv_starts, tensors.kv_offsets),
    )


def slot_count(problem: BackwardProblem, rows: int, block: int) -> int:
    return packed_slots(problem.batch, rows, block) if problem.packed else problem.batch * ceil_div(rows, block)


def sizes_of(problem: BackwardProblem, tensors: Tensors) -> Sizes:
    q_rows, kv_rows = tensors.q.shape[2], tensors.k.shape[2]
    workspace_rows = slot_count(problem, q_rows, WORKSPACE_BLOCK.value) * WORKSPACE_BLOCK.value
    if max(kv_rows, problem.heads * workspace_rows) > LONGEST:
        raise ValueError(f"the gradient takes at most {LONGEST:,} keys, and as many queries of all heads together")
    behind = min(problem.window or LONGEST, LONGEST)
    ahead = 0 if problem.causal else behind - 1
    return Sizes(problem.batch, problem.kv_heads, problem.group, q_rows, kv_rows, workspace_rows, ahead, behind)


@triton.jit
def locate(tables, slot, batch, rows, BLOCK: tl.constexpr):
    """A slot's sequence, and which of its blocks it is. That may lie past the sequence's room."""
    if tables.offsets is None:
        return slot // tl.cdiv(rows, BLOCK), slot % tl.cdiv(rows, BLOCK)
    else:
        return packed_tile(tables.offsets, slot, batch, rows, 1, BLOCK)


@triton.jit
def span_of(tables, sequence, batch, rows):
    zero = sequence * 0
    if tables.offsets is None:
        end = rows if tables.lengths is None else clamped(tables.lengths, sequence, rows)
        start = zero if tables.starts is None else clamped(tables.starts, sequence, end)
        return Span(sequence, zero, rows, start, end - start)
    else:
        base, room = packed_span(tables.offsets, sequence, batch, rows)
        return Span(zero, base, room, zero, tl.where((sequence >= 0) & (sequence < batch), room, 0))


@triton.jit
def rows_of(span, indices):
    """Indices count from the first real row, and wrap round to the left padding. They are valid below the room."""
    rows = span.start + indices
    return span.base + tl.where(rows < span.room, rows, rows - span.room)


@triton.jit
def workspace_row(q_tables, sequence, queries):
    """Where the sequence's queries begin, within a head."""
    if q_tables.offsets is None:
        return sequence * tl.cdiv(queries.room, WORKSPACE_BLOCK) * WORKSPACE_BLOCK
    else:
        return (queries.base // WORKSPACE_BLOCK + sequence + 1) * WORKSPACE_BLOCK


@triton.jit
def first_query(key, queries, keys, sizes):
    """A key is seen by `ahead + behind` queries from this one on, as far as they exist."""
    return key + queries.length - keys.length - sizes.ahead


@triton.jit
def query_blocks(key, queries, keys, sizes, KEYS: tl.constexpr, BLOCK: tl.constexpr):
    """The first block of queries that sees any of so many keys from `key`, and how many do."""
    first = tl.maximum(first_query(key, queries, keys, sizes), 0)
    last = first_query(tl.minimum(key + KEYS, keys.length) - 1, queries, keys, sizes)
    end = tl.minimum(last + sizes.ahead + sizes.behind, queries.length)
    return first // BLOCK, tl.where((key < keys.length) & (first < end), tl.cdiv(end, BLOCK) - first // BLOCK, 0)
