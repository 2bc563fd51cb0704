"""The prefill kernels' tile scheduler: which queries come next, which blocks of keys they visit, and the mask.

Key blocks count down from the last key that the tile sees. So none reaches past a sequence's keys, where memory may
hold NaN; the lowest may start below zero, where TMA reads zeros.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from warptune.kernels.common.constants import Constants


@dataclass(frozen=True)
class Schedule(Constants):
    block_m: int
    block_n: int
    causal: bool
    windowed: bool
    paired: bool  # a long and a short tile follow each other; else the longest of each band of heads go first


class Sizes(NamedTuple):
    """Pass each to the kernel as an argument that it is not specialised on, and make this there."""

    batch: Any
    heads: Any
    group: Any
    q_len: Any
    kv_len: Any
    window: Any
    band: Any


class Tile(NamedTuple):
    """`queries` and `keys` are its sequence's lengths. It has `steps` blocks, at least one, which end at `key_end`."""

    batch: Any
    head: Any
    top: Any
    queries: Any
    keys: Any
    key_end: Any
    steps: Any


@triton.jit
def _slot(turn):
    """Programs take their turns back and forth, which evens out tiles that get shorter."""
    return tl.where(turn % 2 == 0, tl.program_id(0), tl.num_programs(0) - 1 - tl.program_id(0))


@triton.jit
def own_tiles(sizes, SCHEDULE: tl.constexpr):
    tiles, programs = sizes.batch * sizes.heads * tl.cdiv(sizes.q_len, SCHEDULE.block_m), tl.num_programs(0)
    if SCHEDULE.paired:
        last_round = tl.minimum(tl.maximum(tiles % (2 * programs) - 2 * tl.program_id(0), 0), 2)
        return tiles // (2 * programs) * 2 + last_round
    else:
        return tiles // programs + (_slot(tiles // programs) < tiles % programs).to(tl.int32)


@triton.jit
def _head_and_row(turn, sizes, SCHEDULE: tl.constexpr):
    rows = tl.cdiv(sizes.q_len, SCHEDULE.block_m)
    if SCHEDULE.paired:
        index = (tl.program_id(0) + turn // 2 * tl.num_programs(0)) * 2 + turn % 2
        inside = index % rows
        return index // rows, tl.where(inside % 2 == 0, rows - 1 - inside // 2, inside // 2)
    else:
        index, band = turn * tl.num_programs(0) + _slot(turn), tl.minimum(sizes.band, sizes.batch * sizes.heads)
        first, inside = index // (band * rows) * band, index % (band * rows)
        width = tl.minimum(band, sizes.batch * sizes.heads - first)
        return first + inside % width, rows - 1 - inside // width


@triton.jit
def visible_keys(row, queries, keys, window, SCHEDULE: tl.constexpr):
    """The first key that the query sees, and the one after its last. Both grow with `row`."""
    behind = queries - 1 - row  # how far its position lies before the last key
    first, end = behind * 0, behind * 0 + keys
    if SCHEDULE.windowed:
        first = tl.maximum(keys - behind, window) - window
    if SCHEDULE.causal:
        end = keys - tl.maximum(behind, 0)
    elif SCHEDULE.windowed:
        end = keys - (tl.maximum(behind, window - 1) - (window - 1))
    return first, end


@triton.jit
def length_of(lengths, batch, most):
    if lengths is None:
        return most
    else:
        return tl.minimum(tl.maximum(tl.load(lengths + batch), 0), most)


@triton.jit
def tile_at(turn, sizes, q_lengths, kv_lengths, SCHEDULE: tl.constexpr):
    """`turn` is below `own_tiles`."""
    head, row = _head_and_row(turn, sizes, SCHEDULE)
    batch, top = head // sizes.heads, row * SCHEDULE.block_m
    queries, keys = length_of(q_lengths, batch, sizes.q_len), length_of(kv_lengths, batch, sizes.kv_len)
    first, _ = visible_keys(top, queries, keys, sizes.window, SCHEDULE)
    _, end = visible_keys(top + SCHEDULE.block_m - 1, queries, keys, sizes.window, SCHEDULE)
    end = tl.where(top < queries, tl.maximum(end, 0), 0)
    steps = tl.maximum(tl.cdiv(tl.maximum(end - first, 0), SCHEDULE.block_n), 1)
    return Tile(batch, head % sizes.heads, top, queries, keys, end, steps)


@triton.jit
def first_key(tile, step, SCHEDULE: tl.constexpr):
    return tile.key_end - (step + 1) * SCHEDULE.block_n


@triton.jit
def unmasked_keys(tile, top, ROWS: tl.constexpr, window, SCHEDULE: tl.constexpr):
    """The range of keys that all of these rows see. A block inside it needs no mask."""
    first, _ = visible_keys(top + ROWS - 1, tile.queries, tile.keys, window, SCHEDULE)
    _, end = visible_keys(top, tile.queries, tile.keys, window, SCHEDULE)
    return first, end


@triton.jit
def masked(scores, rows, columns, key, tile, window, SCHEDULE: tl.constexpr):
    """`rows` count from the sequence's start, and `columns` from `key`. Rows past its queries are left undefined."""
    first, end = visible_keys(rows, tile.queries, tile.keys, window, SCHEDULE)
    return tl.where((columns >= first - key) & (columns < end - key), scores, float("-inf"))
