"""Recognises a buffer of partial sums, whose contents depend on the config although its totals do not.

Equal totals are not enough, as misplaced values have them too. The number of slots that a config writes must also
follow its grid, or its block size, in every config. The totals are then compared for each row that the slots make up.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from warptune.runtime.autotuning.compare import Expected, relative_part, tolerance_for
from warptune.runtime.autotuning.sandbox import Buffer
from warptune.runtime.autotuning.trials import Trials


class _Footprint(NamedTuple):
    """The slots that one config writes, by one way of counting them."""

    slots: int
    box: tuple[int, ...]  # the smallest that holds them and the buffer's first element
    grid: tuple[int, ...]


def classify_by_totals(trials: Trials, buffer: Buffer, configs: Sequence[Any]) -> list[int] | None:
    """A number for each config, the same where their totals agree. None if the buffer holds no partial sums."""
    if buffer.dtype == torch.bool:
        return None
    ways = list(zip(*([each for each, _ in _slots(trials, buffer, config)] for config in configs), strict=True))
    best = None
    for way, footprints in enumerate(ways):
        for parts in _numbers_of_parts(footprints, configs):
            # They are kept on the host, as a workspace for split-K is large.
            values = [_slots(trials, buffer, config)[way][1]().cpu() for config in configs]
            if [len(each) for each in values] != [each.slots for each in footprints]:
                return None  # They differ from launch to launch.
            for inner in _divisors(footprints[0].slots // parts[0]):
                stacks = [each.view(-1, number, inner) for each, number in zip(values, parts, strict=True)]
                classes = _classes(trials, buffer, stacks)
                if not any(classes):
                    return classes
                if best is None or max(classes) < max(best):
                    best = classes
    if best is None and (axis := _axis_of_programs(ways[0], buffer.live.shape)) is not None:
        bits = (trials.outputs(config, {buffer: 0}).bits(buffer).cpu() for config in configs)
        stacks = [each.view(buffer.dtype).movedim(axis, 0).reshape(1, each.shape[axis], -1) for each in bits]
        return _classes(trials, buffer, stacks)
    return best


def _axis_of_programs(footprints: Sequence[_Footprint], shape: Sequence[int]) -> int | None:
    """The axis that has a slot for each program, where slots cannot be counted because a part of 0 leaves no trace."""
    for axis, size in enumerate(shape):
        extents = [each.box[axis] for each in footprints]
        for programs in _numbers_of_programs(footprints) if all(extents) and len(set(extents)) > 1 else ():
            pairs = list(zip(extents, programs, strict=True))
            if min(programs) < max(extents) and all(extent <= count <= size for extent, count in pairs):
                # The last part that is not 0 must cover the same place in the data. The last block may be short.
                start = max((extent - 1) / count for extent, count in pairs)
                if all(start * (count - 1) < extent for extent, count in pairs):
                    return axis
    return None


def _numbers_of_programs(footprints: Sequence[_Footprint]) -> Iterator[list[int]]:
    """Of each config, along each set of the grid's axes."""
    for axes in ((0,), (1,), (2,), (0, 1), (0, 2), (1, 2), (0, 1, 2)):
        yield [math.prod(each.grid[axis] for axis in axes) for each in footprints]


def _slots(trials: Trials, buffer: Buffer, config: Any) -> list[tuple[_Footprint, Callable[[], torch.Tensor]]]:
    """The footprint and the values, counting the slots that are written, those that are not zero, or their box."""
    outputs = trials.outputs(config, {buffer: 0})
    bits = outputs.bits(buffer).reshape(buffer.live.shape or (1,))
    written = nonzero = bits != 0
    if buffer.dtype.is_floating_point:  # Integers may be locks, on which a kernel would wait for ever.
        again = trials.outputs(config, {buffer: 1}).bits(buffer)
        written = nonzero | (again.view(buffer.dtype).float() != 1)
    boxed = torch.zeros_like(written)
    boxed[tuple(map(slice, _box(written)))] = True

    def values(mask: torch.Tensor) -> torch.Tensor:
        return bits.flatten()[mask.flatten()].view(buffer.dtype)

    return [
        (_Footprint(int(mask.sum()), _box(mask), outputs.grid), partial(values, mask))
        for mask in (written, nonzero, boxed)
    ]


def _box(mask: torch.Tensor) -> tuple[int, ...]:
    used = (mask.movedim(axis, 0).reshape(size, -1).any(1).nonzero() for axis, size in enumerate(mask.shape))
    return tuple(int(places[-1]) + 1 if len(places) else 0 for places in used)


def _numbers_of_parts(footprints: Sequence[_Footprint], configs: Sequence[Any]) -> Iterator[list[int]]:
    """Into how many parts each config may split each total."""
    counts = [each.slots for each in footprints]
    if len(set(counts)) == 1 or not all(counts):
        return

    def is_proportional(numbers: Sequence[int]) -> bool:
        rows = counts[0] // max(1, numbers[0])
        return all(count == rows * number for count, number in zip(counts, numbers, strict=True))

    if (parts := next(filter(is_proportional, _numbers_of_programs(footprints)), None)) is not None:
        # A flat grid does not show the rows, but the buffer's shape may.
        extents = [list(each) for each in zip(*(each.box for each in footprints), strict=True)]
        yield min([parts, *filter(is_proportional, extents)])
        return
    # A persistent kernel keeps its grid, and has cdiv(n, block) parts for some n.
    for rows in _divisors(math.gcd(*counts)):
        parts = [count // rows for count in counts]
        for blocks in ([config.kwargs.get(name) for config in configs] for name in configs[0].kwargs):
            if len({each.grid for each in footprints}) == 1 and all(type(block) is int for block in blocks):
                ends = [(number * block - block, number * block) for number, block in zip(parts, blocks, strict=True)]
                if max(low for low, _ in ends) < min(high for _, high in ends):
                    yield parts
                    break


def _divisors(number: int) -> list[int]:
    """The largest first, and then 1: parts are most often stacked, or side by side."""
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return list(dict.fromkeys([number, *small, *(number // each for each in reversed(small))]))


def _classes(trials: Trials, buffer: Buffer, stacks: Sequence[torch.Tensor]) -> list[int]:
    """Each stack is [rows, parts, columns]."""
    tolerance, slack = tolerance_for(trials.call, buffer.dtype), None
    wide = torch.float64 if buffer.dtype.is_floating_point else torch.int64
    if buffer.dtype.is_floating_point:
        # A total that cancels keeps the rounding errors of its parts.
        finest = max(stacks, key=torch.numel).to(wide)
        slack = relative_part(tolerance) * finest.square().sum(1).sqrt().nan_to_num(posinf=0.0)
    known: list[Expected] = []
    classes = []
    for stack in stacks:
        totals = stack.to(wide).sum(1)
        classes.append(next((at for at, each in enumerate(known) if not each.mismatch(totals)), len(known)))
        if classes[-1] == len(known):
            known.append(Expected(buffer.label, totals, tolerance, slack=slack))
    return classes
