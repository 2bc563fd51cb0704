"""The portable backward pass, as two kernels with no atomics: one holds keys for dK and dV, one queries for dQ.

Both recompute the scores, so there are seven products where five would do, but the results repeat bit for bit.
"""

from dataclasses import dataclass

import triton
import triton.language as tl

from warptune.kernels.attention.common.softmax import probabilities, tanh
from warptune.kernels.attention.common.strided import row_pointers
from warptune.kernels.attention_backward.common.sequences import (
    Sizes,
    first_query,
    locate,
    query_blocks,
    span_of,
    workspace_row,
)
from warptune.kernels.attention_backward.common.softmax import capped_probabilities
from warptune.kernels.attention_backward.common.splits import store_rows
from warptune.kernels.common.constants import Constants


@dataclass(frozen=True)
class Plan(Constants):
    held: int  # the rows of a program's tile
    streamed: int  # and of each block of the other side
    dim: int
    v_dim: int
    width: int  # `dim`, padded
    v_width: int
    upcast: bool  # the interpreter's bfloat16 dot is wrong


@triton.jit
def _load(tensor, span, head, indices, DIM: tl.constexpr, WIDTH: tl.constexpr):
    """With zeros for padding, where memory may hold NaN."""
    columns = tl.arange(0, WIDTH)[None, :]
    pointers = row_pointers(tensor, span.batch, head, span.base + span.start + indices)[:, None] + columns
    return tl.load(pointers, (indices < span.length)[:, None] & (columns < DIM), 0.0)


@triton.jit
def _dot(a, b, total, PLAN: tl.constexpr):
    if PLAN.upcast:
        return tl.dot(a.to(tl.float32), b.to(tl.float32), total)
    else:
        return tl.dot(a, b, total)


@triton.jit
def _softmax(scores, lse, factor, cap):
    """P, and the weights that turn dP - delta into dS."""
    if cap is None:
        probs = probabilities(scores, factor, lse)
        return probs, probs
    else:
        return capped_probabilities(tl.where(scores == float("-inf"), scores, tanh(scores * factor)), cap, lse)


@triton.jit
def _is_cut(top, key, queries, keys, sizes, QUERIES: tl.constexpr, KEYS: tl.constexpr):
    """Whether any of these queries does not see one of these keys."""
    ahead_of_first = top - first_query(key, queries, keys, sizes)
    outside = (ahead_of_first < KEYS - 1) | (ahead_of_first + QUERIES > sizes.ahead + sizes.behind)
    return outside | (key + KEYS > keys.length)


@triton.jit
def _mask(rows, indices, queries, keys, sizes):
    """-inf where the query does not see the key."""
    after = (rows - first_query(indices, queries, keys, sizes)).to(tl.uint32)
    seeing = tl.where(indices < keys.length, sizes.ahead + sizes.behind, 0).to(tl.uint32)
    return tl.where(after < seeing, 0.0, float("-inf"))


@triton.jit(do_not_specialize=[*Sizes._fields, "slots", "splits"])
def portable_key_gradients(
    q, k, v, d_out, statistics, dk, dv, q_tables, kv_tables, scale, factor, cap,
    batch, kv_heads, group, q_rows, kv_rows, workspace_rows, ahead, behind, slots, splits, PLAN: tl.constexpr,
):  # fmt: skip
    """The scores are transposed, so that P and dS are left operands as they stand."""
    sizes = Sizes(batch, kv_heads, group, q_rows, kv_rows, workspace_rows, ahead, behind)
    share, slot = tl.program_id(0) // slots, tl.program_id(0) % slots
    kv_head, split, heads = share // splits, share % splits, group // splits
    sequence, block = locate(kv_tables, slot, batch, kv_rows, PLAN.held)
    queries, keys = span_of(q_tables, sequence, batch, q_rows), span_of(kv_tables, sequence, batch, kv_rows)
    key, statistics = block * PLAN.held, statistics + workspace_row(q_tables, sequence, queries)
    indices = key + tl.arange(0, PLAN.held)
    held_k = _load(k, keys, kv_head, indices, PLAN.dim, PLAN.width)
    held_v = _load(v, keys, kv_head, indices, PLAN.v_dim, PLAN.v_width)
    dk_sum, dv_sum = tl.zeros(held_k.shape, tl.float32), tl.zeros(held_v.shape, tl.float32)
    first, blocks = query_blocks(key, queries, keys, sizes, PLAN.held, PLAN.streamed)
    # From the last query back, so that a head's programs read the same blocks at about the same time.
    for step in range(blocks * heads):
        top, head = (first + blocks - 1 - step // heads) * PLAN.streamed, share * heads + step % heads
        rows = top + tl.arange(0, PLAN.streamed)
        q_block = _load(q, queries, head, rows, PLAN.dim, PLAN.width)
        d_out_block = _load(d_out, queries, head, rows, PLAN.v_dim, PLAN.v_width)
        at = statistics + head * workspace_rows + rows
        lse, delta = tl.load(at)[None, :], tl.load(at + kv_heads * group * workspace_rows)[None, :]
        # The scores start from the mask. A branch between two products would hide from Triton that one feeds the other.
        mask = tl.zeros([PLAN.held, PLAN.streamed], tl.float32)
        if _is_cut(top, key, queries, keys, sizes, PLAN.streamed, PLAN.held):
            mask = _mask(rows[None, :], indices[:, None], queries, keys, sizes)
        probs, weights = _softmax(_dot(held_k, q_block.T, mask, PLAN), lse, factor, cap)
        dv_sum = _dot(probs.to(q_block.dtype), d_out_block, dv_sum, PLAN)
        d_scores = weights * (_dot(held_v, d_out_block.T, None, PLAN) - delta)
        dk_sum = _dot(d_scores.to(q_block.dtype), q_block, dk_sum, PLAN)
    store_rows(dk, dk_sum * scale, indices[:, None], tl.arange(0, PLAN.width)[None, :], keys, kv_head, split, PLAN.dim)
    store_rows(dv, dv_sum, indices[:, None], tl.arange(0, PLAN.v_width)[None, :], keys, kv_head, split, PLAN.v_dim)


@triton.jit(do_not_specialize=[*Sizes._fields, "slots"])
def portable_query_gradients(
    q, k, v, d_out, statistics, dq, q_tables, kv_tables, scale, factor, cap,
    batch, kv_heads, group, q_rows, kv_rows, workspace_rows, ahead, behind, slots, PLAN: tl.constexpr,
):  # fmt: skip
    sizes = Sizes(batch, kv_heads, group, q_rows, kv_rows, workspace_rows, ahead, behind)
    # The longest causal rows go first.
    head, slot = tl.program_id(0) // slots, slots - 1 - tl.program_id(0) % slots
    sequence, block = locate(q_tables, slot, batch, q_rows, PLAN.held)
    queries, keys = span_of(q_tables, sequence, batch, q_rows), span_of(kv_tables, sequence, batch, kv_rows)
    top = block * PLAN.held
    rows = top + tl.arange(0, PLAN.held)
    held_q = _load(q, queries, head, rows, PLAN.dim, PLAN.width)
    held_d_out = _load(d_out, queries, head, rows, PLAN.v_dim, PLAN.v_width)
    at = statistics + head * workspace_rows + workspace_row(q_tables, sequence, queries) + rows
    lse = tl.load(at, rows < queries.length, float("inf"))[:, None]
    delta = tl.load(at + kv_heads * group * workspace_rows, rows < queries.length, 0.0)[:, None]
    shift = keys.length - queries.length
    first = tl.maximum(top + shift - behind + 1, 0)
    end = tl.minimum(tl.minimum(top + PLAN.held, queries.length) + shift + ahead, keys.length)
    dq_sum = tl.zeros(held_q.shape, tl.float32)
    for key in range(first, tl.where(top < queries.length, end, 0), PLAN.streamed):
        indices = key + tl.arange(0, PLAN.streamed)
        k_block = _load(k, keys, head // group, indices, PLAN.dim, PLAN.width)
        v_block = _load(v, keys, head // group, indices, PLAN.v_dim, PLAN.v_width)
        mask = tl.zeros([PLAN.held, PLAN.streamed], tl.float32)
        if _is_cut(top, key, queries, keys, sizes, PLAN.held, PLAN.streamed):
            mask = _mask(rows[:, None], indices[None, :], queries, keys, sizes)
        _, weights = _softmax(_dot(held_q, k_block.T, mask, PLAN), lse, factor, cap)
        d_scores = weights * (_dot(held_d_out, v_block.T, None, PLAN) - delta)
        dq_sum = _dot(d_scores.to(k_block.dtype), k_block, dq_sum, PLAN)
    store_rows(dq, dq_sum * scale, rows[:, None], tl.arange(0, PLAN.width)[None, :], queries, head, 0, PLAN.dim)
