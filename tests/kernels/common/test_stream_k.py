"""The stream-K schedule's own source, on the emulator."""

import random
from collections import defaultdict

import pytest
from support.emulator.sm import Emulator
from support.emulator.values import integer

from warptune.kernels.common import stream_k


def segments_by_program(tiles, steps, splits, programs):
    emulator = Emulator(stream_k.schedule_of, [])
    segment_at, emulator._programs = emulator._lowered(stream_k.segment_at), programs
    for emulator._started in range(programs):
        schedule = emulator._kernel(*map(integer, (tiles, steps, splits)))
        found = (segment_at(schedule, integer(index)) for index in range(schedule.segments))
        yield [stream_k.Segment(*map(int, segment)) for segment in found]


@pytest.mark.parametrize("seed", range(30))
def test_every_step_is_taken_once_and_each_part_knows_the_others(seed):
    chance = random.Random(seed)
    programs, steps, splits = chance.randint(1, 12), chance.randint(1, 9), chance.choice([1, 2, 3, 16])
    tiles, parts, loads = chance.randint(0, 2 * programs), defaultdict(list), []
    for program, segments in enumerate(segments_by_program(tiles, steps, splits, programs)):
        loads.append(sum(segment.steps for segment in segments))
        for segment in segments:
            parts[segment.tile].append((program, segment))
    assert sorted(parts) == list(range(tiles))
    slots = []
    for tile, own in parts.items():
        assert [each.first_step + step for _, each in own for step in range(each.steps)] == list(range(steps))
        assert all(each.steps > 0 and each.sharers == len(own) for _, each in own)
        if len(own) > 1:
            assert all(program == each.first_sharer + place for place, (program, each) in enumerate(own))
            slots += [program + tile for program, _ in own]
            assert tile < programs  # its counter
    assert len(set(slots)) == len(slots)
    assert max(slots, default=0) < 2 * programs
    if tiles % programs * min(splits, steps) >= programs:
        assert max(loads) - min(loads) <= 1
