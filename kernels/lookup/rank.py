"""The one rule that says which config answers a lookup: for the API, the command, the tuned ops and `autotune`."""

import json
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from pydantic import BaseModel

from warptune.kernels.core.kernel import Kernel
from warptune.kernels.core.problems import distance
from warptune.kernels.lookup.index import Candidate
from warptune.kernels.lookup.query import AnyQuery, Query, Version
from warptune.kernels.lookup.store import MemoryStore, Store
from warptune.kernels.lookup.withheld import Withheld
from warptune.records import Answer, Config, Device, Match, Result, ResultStatus, Source, WrongConfig

# In doublings of the sizes. A kernel's default follows the sizes, so it beats a winner from further away.
MAX_DISTANCE = 1.0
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

    It gives no config that was found wrong, and raises `NothingLeft` if all were.
    """
    withheld = Withheld(query, stores)
    choices = list(_for_same_problem(query, stores, withheld))
    if not choices and isinstance(query, Query):
        choices = list(_for_other_sizes(query, stores, withheld))
    name, fields, device = query.kernel_name, query.fields, query.device.name
    if not choices:
        return Answer(kernel=name, problem=fields, device=device, config=withheld.default(), match="default")
    first, config, found = min(choices, key=lambda choice: choice.rank)
    result = stores[first.store].result(found) if isinstance(found, int) else found
    return Answer(kernel=name, problem=fields, device=device, config=config, match=first.match, result=result)


def best_of(query: AnyQuery, results: Iterable[Result], wrong: Iterable[WrongConfig] = ()) -> Answer:
    return best(query, [MemoryStore(query, lambda: results, lambda: wrong)])


def status_of(query: AnyQuery, result: Result, winners: Sequence[Result], wrong: Sequence[WrongConfig]) -> ResultStatus:
    """What a lookup of a result's own problem makes of it, given that problem's winners."""
    store = MemoryStore(query, lambda: winners, lambda: wrong)
    withheld, candidate = Withheld(query, [store]), _candidate(query, result)
    if (config := query.legal(candidate.config)) is None:
        return "illegal"
    if withheld.bars(config, query.sizes, candidate.version):
        return "wrong"
    if list(winners) != [result]:
        first = min(_for_same_problem(query, [store], withheld), key=lambda choice: choice.rank, default=None)
        if first is None or first.result != result:
            return "superseded"
    return "served" if query.is_fresh(candidate.version, config) else "stale"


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
    if other_sizes and (not isinstance(query, Query) or _is_too_far(query, away) or not query.allows(theirs)):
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


def _for_same_problem(query: AnyQuery, stores: Sequence[Store], withheld: Withheld) -> Iterator[_Choice]:
    for number, store in enumerate(stores):
        is_settled = False
        for result in store.same_problem(query):
            if ranked := rank(query, _candidate(query, result), number, withheld):
                yield _Choice(*ranked, result)
                is_settled |= not (ranked[0].stale or ranked[0].by_consensus or ranked[0].shipped)
        if is_settled:  # No later store can do better, so none is read.
            return


def _for_other_sizes(query: Query, stores: Sequence[Store], withheld: Withheld) -> Iterator[_Choice]:
    """The neighbours that may rank first: each stream's nearest, unless a fresh one is known to be nearer."""
    nearest_fresh = math.inf
    for number, store in enumerate(stores):
        for stream in store.neighbours(query):
            bound = nearest_fresh
            for at_least, candidate in stream:
                if at_least > bound or _is_too_far(query, at_least):
                    break
                if ranked := rank(query, candidate, number, withheld):
                    yield _Choice(*ranked, candidate.result_id)
                    bound = min(bound, ranked[0].distance)
                    if not ranked[0].stale:
                        nearest_fresh = bound


def _is_too_far(query: Query, away: float) -> bool:
    """A kernel that declares no default would run its first legal config, which any winner is likely to beat."""
    return away > MAX_DISTANCE and query.has_default
