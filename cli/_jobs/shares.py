"""Which of a recording's problems are tuned, and the share of the budget that each gets. It goes where the time goes.

Routing looks a bucket of token counts up at its end, and takes a result from up to one doubling away. So a few such
ends stand for all the counts that a layer has seen.
"""

import heapq
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from warptune._buckets import bucket_end, token_fields
from warptune._recordings import CountedProblem
from warptune.records import Problem

# The lookup's reach, in doublings.
REACH = 1.0
# A bucket with this much of its layer's time is tuned itself, whatever lies near it.
_HOT = 1 / 8
# Up to so many rows a matmul may have a matrix-vector kernel, which takes no more.
_VECTOR_ROWS = 2
_MOST_HALVINGS = 3
# What the halvings start from where no budget is given. The heaviest problems then stop by themselves.
_USUAL_TRIALS = 128

_Counts = tuple[int, ...]


class Share(NamedTuple):
    """`of_time` is the part of the program's estimated time for which this problem stands."""

    kernel: str
    problem: Problem
    of_time: float
    of_budget: float


def shares_of(recorded: Mapping[str, Sequence[CountedProblem]]) -> list[Share]:
    """The heaviest first. The budget halves with each quartering of the time."""
    layers: defaultdict[Any, defaultdict[_Counts, float]] = defaultdict(lambda: defaultdict(float))
    for kernel, listed in recorded.items():
        for each in listed:
            problem: Any = each.problem
            names = tuple(name for name in token_fields(kernel, problem) if problem[name] > 0)
            ends = tuple(bucket_end(kernel, name, problem[name]) for name in names)
            layer = tuple((problem | dict.fromkeys(names)).items())
            layers[kernel, names, layer][ends] += each.count * each.estimated_us
    timed = [
        (time, kernel, dict(layer) | dict(zip(names, ends, strict=True)))
        for (kernel, names, layer), buckets in layers.items()
        for ends, time in sorted(_representatives(buckets).items())
    ]
    timed.sort(key=lambda each: -each[0])
    total = sum(time for time, *_ in timed)
    return [
        Share(kernel, problem, time / total, 2.0 ** -min(_MOST_HALVINGS, int(math.log2(timed[0][0] / time) / 2)))
        for time, kernel, problem in timed
    ]


def _representatives(times: Mapping[_Counts, float]) -> dict[_Counts, float]:
    """A greedy cover of the buckets, each with the time of those that it is the nearest to."""
    places = {ends: tuple(map(math.log2, ends)) for ends in times}

    def distance(one: _Counts, other: _Counts) -> float:
        return math.dist(places[one], places[other])

    def within_reach(ends: _Counts) -> list[_Counts]:
        is_vector = len(ends) == 1 and ends[0] <= _VECTOR_ROWS
        return [other for other in left if distance(ends, other) <= REACH and not (is_vector and other > ends)]

    def gain(ends: _Counts) -> float:
        return sum(times[other] * (1 - distance(ends, other) / 2) for other in within_reach(ends))

    left, hot = set(times), _HOT * sum(times.values())
    chosen = [ends for ends, time in times.items() if time >= hot]
    for ends in chosen:
        left.difference_update(within_reach(ends))
    # Gains only fall, so one that still leads when it is worked out again is the greatest.
    queue = sorted((-gain(ends), ends) for ends in times)
    while left:
        ends = heapq.heappop(queue)[1]
        if queue and -(now := gain(ends)) > queue[0][0]:
            heapq.heappush(queue, (-now, ends))
        else:
            chosen.append(ends)
            left.difference_update(within_reach(ends))
    stood_for = dict.fromkeys(chosen, 0.0)
    for ends, time in times.items():
        stood_for[min(chosen, key=lambda own: distance(ends, own))] += time
    return stood_for


def budget_of(share: float, trials: int | None, seconds: float | None) -> dict[str, Any]:
    """`trials` and `seconds` are what the heaviest problems get."""
    if share < 1 and trials is None and seconds is None:
        trials = _USUAL_TRIALS
    return {"trials": trials and math.ceil(trials * share), "seconds": seconds and seconds * share}
