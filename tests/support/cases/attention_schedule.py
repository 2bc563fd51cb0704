"""Walks the prefill kernels' schedule in the interpreter, and compares what it visits with the mask's definition."""

import random

import torch
import triton
import triton.language as tl

from warptune.kernels.attention.common import tile_scheduler as schedule
from warptune.kernels.attention.common.tile_scheduler import Schedule, Sizes


@triton.jit
def walk(visits, seen, q_lengths, kv_lengths, batch, heads, q_len, kv_len, window, band, SCHEDULE: tl.constexpr):
    sizes = Sizes(batch, heads, 1, q_len, kv_len, window, band)
    for turn in range(schedule.own_tiles(sizes, SCHEDULE)):
        tile = schedule.tile_at(tl.cast(turn, tl.int32), sizes, q_lengths, kv_lengths, SCHEDULE)
        rows, columns = tile.top + tl.arange(0, SCHEDULE.block_m)[:, None], tl.arange(0, SCHEDULE.block_n)[None, :]
        at = (tile.batch * heads + tile.head) * q_len + rows
        tl.atomic_add(visits + at, 1, rows < q_len)
        first, end = schedule.unmasked_keys(tile, tile.top, SCHEDULE.block_m, window, SCHEDULE)
        for step in range(tile.steps):
            key = schedule.first_key(tile, step, SCHEDULE)
            assert key + SCHEDULE.block_n <= tile.keys
            scores = tl.zeros([SCHEDULE.block_m, SCHEDULE.block_n], tl.float32)
            if (key < first) | (key + SCHEDULE.block_n > end):
                scores = schedule.masked(scores, rows, columns, key, tile, window, SCHEDULE)
            tl.atomic_add(seen + at * kv_len + key + columns, 1, (scores == 0) & (rows < tile.queries))


def check(seed):
    chance = random.Random(seed)
    batch, heads, q_len, kv_len = (chance.randint(2, most) for most in (3, 3, 21, 30))
    causal, window, paired = seed % 2 == 0, chance.choice([0, chance.randint(2, 12)]), seed // 2 % 2 == 0
    queries, keys = (
        torch.tensor([most, *(chance.randint(0, most) for _ in range(batch - 1))]).int() for most in (q_len, kv_len)
    )
    visits, seen = torch.zeros(batch, heads, q_len).int(), torch.zeros(batch, heads, q_len, kv_len).int()
    plan = Schedule(chance.choice([4, 8]), chance.choice([4, 8]), causal, window > 0, paired)
    sizes = batch, heads, q_len, kv_len, window, chance.choice([2, 4, 128])
    walk[(chance.randint(1, 7),)](visits, seen, queries, keys, *sizes, plan)

    queries, keys = queries.view(-1, 1, 1, 1), keys.view(-1, 1, 1, 1)
    row, key = torch.arange(q_len)[:, None], torch.arange(kv_len)
    ahead = key - (row + keys - queries)
    expected = (row < queries) & (key < keys) & (ahead <= (0 if causal else kv_len + q_len))
    expected &= ahead.abs() < (window or kv_len + q_len)
    assert (visits == 1).all(), seed
    assert torch.equal(seen, expected.int().expand_as(seen)), seed
