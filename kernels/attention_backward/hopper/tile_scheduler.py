"""Which tile a program holds next, and in what order the other side streams past it.

The names are those of the pass that holds keys. The pass that holds queries is given the transposed problem.

Each step reads Q and dO and adds to dQ, which is more than memory can bear unless L2 serves it. So a head's programs
must be at the same queries at the same time. Unpaired tiles all start at the last query and go back. Under a causal
mask a program takes a long tile backwards and then a short one forwards, from the query that the others have reached.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from warptune.kernels.attention_backward.common.sequences import Span, locate, query_blocks, span_of


class Work(NamedTuple):
    """Each head of keys has `splits` shares of its group, and each share `slots` of one tile, or of two if `paired`."""

    q_tables: Any
    kv_tables: Any
    sizes: Any
    slots: Any
    splits: Any
    paired: Any


class Tile(NamedTuple):
    """Its blocks of queries start at `top` and are `stride` apart. Each is visited for `heads` heads from `head`."""

    sequence: Any
    queries: Span
    keys: Span
    key: Any
    kv_head: Any
    split: Any
    head: Any
    heads: Any
    top: Any
    stride: Any
    blocks: Any


@triton.jit
def own_tiles(work):
    slots = work.sizes.kv_heads * work.splits * work.slots
    return tl.cdiv(slots - tl.program_id(0), tl.num_programs(0)) << work.paired


@triton.jit
def tile_at(turn, work, HELD: tl.constexpr, STREAMED: tl.constexpr):
    """`turn` is below `own_tiles`. A tile may have no blocks, and may lie past its sequence's room."""
    index, second = tl.program_id(0) + (turn >> work.paired) * tl.num_programs(0), turn & work.paired
    sizes, share, slot_keys = work.sizes, index // work.slots, (1 + work.paired) * HELD
    sequence, slot = locate(work.kv_tables, index % work.slots, sizes.batch, sizes.kv_rows, slot_keys)
    queries = span_of(work.q_tables, sequence, sizes.batch, sizes.q_rows)
    keys = span_of(work.kv_tables, sequence, sizes.batch, sizes.kv_rows)
    # Real keys are paired among themselves, and so is the padding after them.
    real = tl.cdiv(keys.length, slot_keys)
    block = tl.where(slot < real, tl.where(second == 0, slot, 2 * real - 1 - slot), (slot << work.paired) + second)
    first, blocks = query_blocks(block * HELD, queries, keys, sizes, HELD, STREAMED)
    top, heads = tl.where(second == 0, first + blocks - 1, first) * STREAMED, sizes.group // work.splits
    return Tile(
        sequence, queries, keys, block * HELD, share // work.splits, share % work.splits, share * heads, heads,
        top, (2 * second - 1) * STREAMED, blocks,
    )  # fmt: skip
