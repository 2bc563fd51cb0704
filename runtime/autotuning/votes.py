"""Which group of agreeing configs has the most votes: among all of a list, or among a sample of a space."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

_STANDARD_ERRORS = 2.5
POLLED = 64


class Sample(NamedTuple):
    """Configs that were drawn at random. A search gathers where configs are fast, as wrong ones often are."""

    voters: list[Any]
    is_stratified: bool = False  # It has some configs of every vote.


def vote_of(config: Any, parameters: Collection[str]) -> str:
    """Configs that differ only in launch options have one vote. A back end's own options are among `kwargs`."""
    return repr(sorted((name, value) for name, value in config.kwargs.items() if name in parameters))


def poll_of(drawn: Sequence[Any], parameters: Collection[str]) -> Sample:
    """If the votes are few, at least two configs of each, which shows whether launch options are at fault."""
    by_vote = defaultdict(list)
    for config in drawn:
        by_vote[vote_of(config, parameters)].append(config)
    if len(by_vote) > POLLED:
        return Sample([*drawn[:POLLED]])
    of_each = POLLED if len(drawn) <= POLLED else max(2, POLLED // len(by_vote))
    return Sample([config for configs in by_vote.values() for config in configs[:of_each]], is_stratified=True)


def leading(groups: Sequence[Sequence[Any]], parameters: Collection[str], sample: Sample | None) -> list[int]:
    """The places of the group with the most votes and of those that it does not beat, the most votes first.

    In a sample, a vote is shared among the groups as its voters are, and a lead must be more than chance would give.
    """
    votes = [{config: vote_of(config, parameters) for config in group} for group in groups]
    counts: list[float] = [len({*each.values()}) for each in votes]
    if sample:
        cast = [[each[config] for config in sample.voters if config in each] for each in votes]
        sizes = Counter(vote for each in cast for vote in each)
        counts = [math.fsum(1 / sizes[vote] for vote in each) for each in cast]

    def margin(one: int, other: int) -> float:
        if sample is None:
            return 0.0
        if not sample.is_stratified:
            return _STANDARD_ERRORS * math.sqrt(counts[one] + counts[other])
        # Chance then only has a say in votes whose configs disagree.
        split = {*votes[one].values()} & {*votes[other].values()}
        return _STANDARD_ERRORS * math.sqrt(sum(1 / max(1, sizes[vote] - 1) for vote in split))

    first, *rest = sorted(range(len(groups)), key=lambda place: -counts[place])
    return [first, *(other for other in rest if round(counts[first] - counts[other], 9) <= margin(first, other))]
