"""The one rule that says which config answers a lookup: for the API, the command, the tuned ops and `autotune`."""

import json
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from datetime import datetime
from functools import partial
from itertools import chain
from typing import NamedTuple

from pydantic import BaseModel

from warptune.kernels.core.estimates import estimated_seconds, has_estimate
from warptune.kernels.core.kernel import Kernel
from warptune.kernels.core.problems import distance
from warptune.kernels.lookup.calibration import calibrated
from warptune.kernels.lookup.index import Candidate, FamilyIndex
from warptune.kernels.lookup.query import AnyQuery, Query, Version
from warptune.kernels.lookup.store import MemoryStore, Store
from warptune.kernels.lookup.withheld import Withheld
from warptune.records import Answer, Config, Device, Match, Result, ResultStatus, Source, WrongConfig

# In doublings of the sizes. A kernel's default follows the sizes, so it beats a winner from further away.
MAX_DISTANCE = 1.0
_NEIGHBOURS = 3
_TRUST = {"tuned": 2, "published": 1, "imported": 1, "shipped": 0, "bench": -1}


class Rank(NamedTuple):
    """The least answers. No two winners have the same rank, so their order in storage does not matter."""

    other_sizes: bool
    stale: bool
    distance: float
    by_consensus: bool
    shipped: bool
    store: int
    distrust: int
    age: float
    sizes: list[tuple[str, int]]
    version: Version

    @property
    def match(self) -> Match:
        return "stale" if self.stale else "nearest" if self.other_sizes else "exact"


class _Choice(NamedTuple):
    rank: Rank
    config: Config
    result: Result | int  # Or its id in the store.


def best(query: AnyQuery, stores: Sequence[Store]) -> Answer:
    """Exact, stale for the same problem, nearest, stale for other sizes, default. An earlier store wins a tie.

    Unless this problem was measured with this kernel code, the kernel's estimate overrules that order.
    It gives no config that was found wrong, and raises `NothingLeft` if all were.
    """
    withheld = Withheld(query, stores)
    own = _own_choice(query, stores, withheld)
    chosen: _Choice | Config | None = own
    if isinstance(query, Query):
        if has_estimate(query.kernel) and (own is None or _yields_to_estimate(query, own.rank.version, own.config)):
            chosen = _by_estimate(query, stores, [own] if own else [], withheld)
        elif own is None:
            chosen = next(iter(_nearest(query, [store.family(query) for store in stores], 1, withheld)), None)
    name, fields, device = query.kernel_name, query.fields, query.device.name
    if not isinstance(chosen, _Choice):
        return Answer(kernel=name, problem=fields, device=device, config=chosen or withheld.default(), match="default")
    first, config, found = chosen
    result = stores[first.store].result(found) if isinstance(found, int) else found
    return Answer(kernel=name, problem=fields, device=device, config=config, match=first.match, result=result)


def best_of(query: AnyQuery, results: Iterable[Result], wrong: Iterable[WrongConfig] = ()) -> Answer:
    return best(query, [MemoryStore(query, lambda: results, lambda: wrong)])


def status_of(
    query: AnyQuery,
    result: Result,
    winners: Sequence[Result],
    wrong: Sequence[WrongConfig],
    look_up: Callable[[AnyQuery], Answer] | None = None,
) -> ResultStatus:
    """What a lookup of a result's own problem makes of it, given that problem's winners.

    The estimate weighs the whole family, so it takes `look_up` to tell an `overruled` result from a `stale` one.
    """
    store = MemoryStore(query, lambda: winners, lambda: wrong)
    withheld, candidate = Withheld(query, [store]), _candidate(query, result)
    if (config := query.legal(candidate.config)) is None:
        return "illegal"
    if withheld.bars(config, query.sizes, candidate.version):
        return "wrong"
    if list(winners) != [result]:
        first = _own_choice(query, [store], withheld)
        if first is None or first.result != result:
            return "superseded"
    if query.is_fresh(candidate.version, config):
        return "served"
    is_open = _yields_to_estimate(query, candidate.version, config)
    return "overruled" if look_up and is_open and look_up(query).result != result else "stale"


def choose(
    kernel: Kernel,
    problem: BaseModel,
    device: Device,
    results: Iterable[Result],
    triton: str | None = None,
    fingerprints: Collection[str] | None = None,
) -> Answer:
    return best_of(Query(kernel, problem, device, triton, fingerprints), results)


def rank(
    query: AnyQuery, candidate: Candidate, store: int = 0, withheld: Withheld | None = None
) -> tuple[Rank, Config] | None:
    """With its config in today's form, or None if it may not answer. Every stored config that is served passes here."""
    if (config := query.legal(candidate.config)) is None:
        return None
    _, theirs, _, version, source, measured_at, by_consensus = candidate
    other_sizes, away = theirs != query.sizes, distance(query.sizes, theirs)
    if other_sizes and (
        not isinstance(query, Query) or _is_too_far(query, away) or not query.allows(theirs, candidate.config)
    ):
        return None
    if withheld is not None and withheld.bars(config, theirs, version):
        return None
    stale, (trust, time) = not query.is_fresh(version, config), precedence_of(source, measured_at)
    tie_breaks = by_consensus, source == "shipped", store, -trust, -time, sorted(theirs.items()), version
    return Rank(other_sizes, stale, away, *tie_breaks), config


def precedence(result: Result) -> tuple[bool, int, float]:
    """Orders results for one problem and version; the greatest is the winner.

    Times from different runs cannot be compared, but a newer search raced the older winner, so the newest wins.
    Agreement among configs proves less than a reference, whatever its source and age.
    """
    return result.provenance.verified == "reference", *precedence_of(result.source, result.provenance.measured_at)


def precedence_of(source: Source, measured_at: datetime) -> tuple[int, float]:
    return _TRUST[source], measured_at.timestamp()


def _candidate(query: AnyQuery, result: Result) -> Candidate:
    """Of a result for the query's own problem."""
    origin = result.provenance
    config, version = json.dumps(result.config), Version(origin.triton, origin.fingerprint)
    return Candidate(0, query.sizes, config, version, result.source, origin.measured_at, origin.verified == "consensus")


def _yields_to_estimate(query: AnyQuery, version: Version, config: Config) -> bool:
    """A time that other kernel code took says less than the estimate."""
    return isinstance(query, Query) and has_estimate(query.kernel) and not query.runs(version.fingerprint, config)


def _own_choice(query: AnyQuery, stores: Sequence[Store], withheld: Withheld) -> _Choice | None:
    """Among the problem's own winners: the first that the estimate cannot overrule, else the first."""
    choices = sorted(_for_same_problem(query, stores, withheld), key=_rank_of)
    firm = (each for each in choices if not _yields_to_estimate(query, each.rank.version, each.config))
    return next(chain(firm, choices), None)


def _for_same_problem(query: AnyQuery, stores: Sequence[Store], withheld: Withheld) -> Iterator[_Choice]:
    for number, store in enumerate(stores):
        is_settled = False
        for result in store.same_problem(query):
            if ranked := rank(query, _candidate(query, result), number, withheld):
                yield _Choice(*ranked, result)
                is_settled |= not (ranked[0].stale or ranked[0].by_consensus or ranked[0].shipped)
        if is_settled:  # No later store can do better, so none is read.
            return


def _by_estimate(
    query: Query, stores: Sequence[Store], own: list[_Choice], withheld: Withheld
) -> _Choice | Config | None:
    """A candidate without an estimate beats none that has one, and a tie goes to the earlier in the usual order."""
    kernel, families = query.kernel, [store.family(query) for store in stores]
    weights = calibrated(kernel, *(family.evidence for family in families))

    def seconds(candidate: _Choice | Config) -> float:
        config = candidate.config if isinstance(candidate, _Choice) else candidate
        return estimated_seconds(kernel, query.problem, config, query.device, weights) or math.inf

    candidates: list[_Choice | Config] = [*own, *_nearest(query, families, _NEIGHBOURS, withheld)]
    candidates += query.unmeasured(bool(weights))
    for candidate in sorted(candidates, key=seconds) if len(candidates) > 1 else candidates:
        if isinstance(candidate, _Choice):
            return candidate
        if (config := query.legal(json.dumps(candidate))) is not None and config not in withheld:
            return config
    return None


def _nearest(query: Query, families: Sequence[FamilyIndex], count: int, withheld: Withheld) -> list[_Choice]:
    """The first in rank of each of `count` other sizes. A stream is read until it or the fresh ones give that many."""
    found: list[_Choice] = []
    fresh_bound = math.inf
    for number, family in enumerate(families):
        for stream in family.neighbours(query.sizes, partial(_is_too_far, query)):
            bound, own = fresh_bound, []
            for at_least, candidate in stream:
                if at_least > bound:
                    break
                if candidate.sizes != query.sizes and (ranked := rank(query, candidate, number, withheld)):
                    own.append(_Choice(*ranked, candidate.result_id))
                    if len(own) == count:
                        bound = min(bound, max(each.rank.distance for each in own))
            found += own
            if own and not own[0].rank.stale:
                fresh_bound = bound
    by_sizes: dict[object, _Choice] = {}
    for choice in sorted(found, key=_rank_of):
        by_sizes.setdefault(tuple(choice.rank.sizes), choice)
    return list(by_sizes.values())[:count]


def _rank_of(choice: _Choice) -> Rank:
    return choice.rank


def _is_too_far(query: Query, away: float) -> bool:
    """A kernel that declares no default would run its first legal config, which any winner is likely to beat."""
    return away > MAX_DISTANCE and query.has_default
