"""Lists many problems by their distance from another.

The winners of one family on one device, indexed. `Shelf.pick` agrees with `choose`, which a test holds.
"""

import copy
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Mapping
from datetime import datetime
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray
from scipy.spatial import cKDTree

from warptune.kernels.core.problems import doublings
from warptune.kernels.lookup.query import Question
from warptune.kernels.lookup.rank import Rank, Version, rank, standing_of
from warptune.records import Config, Source

Numbers = NDArray[np.int64]

_ROUNDING = 1e-9
_WIDTHS = (4, 48)


class TooSlow(Exception):
    """The search would hold up an event loop."""


class Neighbours:
    """Numbered problems that have the same size fields, each with a numbered config. It never changes."""

    def __init__(self, names: tuple[str, ...], numbers: Numbers, sizes: Numbers, configs: Numbers) -> None:
        self._names, self.numbers = names, numbers.astype(np.int32)
        points = np.zeros((len(numbers), len(names) or 1))
        for column in range(len(names)):
            values, places = np.unique(sizes[:, column], return_inverse=True)
            points[:, column] = np.array([doublings(value) for value in values.tolist()])[places]
        self._tree = cKDTree(points, leafsize=32, balanced_tree=False)
        self._configs = configs.astype(np.int32)
        self.configs: list[int] = np.unique(configs).tolist()

    def outward(
        self, sizes: Mapping[str, int], wanted: Callable[[int], bool], hurry: bool
    ) -> Iterator[tuple[float, int]]:
        """Each problem's number, the nearest first, with a distance that is never more than the true one.

        Those whose config is not `wanted` may be left out, and some come twice.
        """
        point = [doublings(sizes.get(name, 0)) for name in self._names] or [0.0]
        for width in _WIDTHS:
            yield from self._numbered(*self._tree.query(point, width))
            if width >= len(self.numbers):
                return
        if hurry:
            raise TooSlow
        # Few configs are legal here, as at a size that breaks their alignment. Each is asked about once.
        places = np.flatnonzero(np.isin(self._configs, list(filter(wanted, self.configs))))
        distances = np.linalg.norm(self._tree.data[places] - point, axis=1)
        order = np.argsort(distances)
        yield from self._numbered(distances[order], places[order])

    def _numbered(self, distances: NDArray[np.float64], places: Numbers) -> Iterator[tuple[float, int]]:
        # The tree pads a short list.
        for at in range(min(len(places), len(self.numbers))):
            yield distances.item(at) - _ROUNDING, self.numbers.item(places.item(at))


# Its result's id, its problem's id, Triton's version, the fingerprint, problem and config as JSON, source and time.
Winner = tuple[int, int, str, str, str, str, Source, datetime]

# The columns of a row. Its sizes come last, padded with zeros.
_RESULT, _PROBLEM, _HASH, _KIND, _CONFIG, _TRUST, _TIME, _SIZES = range(8)


class Pick(NamedTuple):
    rank: Rank
    result_id: int
    config: Config


class _Kind(NamedTuple):
    """The winners of one kind are all fresh or all stale, so only the nearest legal one can answer."""

    version: Version
    code: str | None  # Today's fingerprint of their configs.
    names: tuple[str, ...]
    parses: bool  # If not, they never answer, but they have displaced others.


class Shelf:
    """It never changes, so threads share it with no lock. A winner takes about 140 bytes, as it holds no record."""

    def __init__(self) -> None:
        self._rows = np.empty((0, _SIZES), np.int64)
        self._kinds: list[_Kind] = []
        self._configs: list[str] = []
        self._neighbours: dict[int, Neighbours] = {}  # By kind. A row that is in none has been displaced.
        self._hashes = self._by_hash = memoryview(b"")

    def pick(self, question: Question, *, hurry: bool = False) -> Pick | None:
        """In a `hurry` it raises `TooSlow` rather than search the whole shelf."""
        wanted, picks = _hash(question.sizes), []
        at = bisect_left(self._hashes, wanted)
        while at < len(self._hashes) and self._hashes[at] == wanted:
            if (found := self._judge(self._by_hash[at], question)) and found.rank.sizes == sorted(
                question.sizes.items()
            ):
                picks.append(found)
            at += 1
        if picks:
            return min(picks)
        fresh = [kind for kind in self._neighbours if self._is_fresh(kind, question)]
        return self._nearest(fresh, question, hurry) or self._nearest(self._neighbours.keys() - fresh, question, hurry)

    def with_winners(self, winners: Iterable[Winner], question: Question) -> Self:
        """Each displaces the one for its problem and version. `question` is any about this shelf."""
        new = copy.copy(self)
        added = new._add_rows(winners, question)
        if not len(added):
            return self
        rows, new._neighbours = new._rows, dict(self._neighbours)
        added_kinds = rows[added, _KIND]
        changed = {new._kinds[kind].version for kind in np.unique(added_kinds).tolist()}
        for number, kind in enumerate(new._kinds):
            if kind.version not in changed or not kind.parses:
                continue
            rivals = added[np.isin(added_kinds, [n for n, each in enumerate(new._kinds) if each[0] == kind.version])]
            before = self._neighbours[number].numbers if number in self._neighbours else added[:0]
            kept = before[~np.isin(rows[before, _PROBLEM], rows[rivals, _PROBLEM])]
            members = np.concatenate([kept, added[added_kinds == number]])
            if not len(members):
                new._neighbours.pop(number, None)
            elif not np.array_equal(members, before):
                sizes = rows[members, _SIZES : _SIZES + len(kind.names)]
                new._neighbours[number] = Neighbours(kind.names, members, sizes, rows[members, _CONFIG])
        # The largest is the likeliest to hold the nearest, which cuts the search of the others short.
        new._neighbours = dict(sorted(new._neighbours.items(), key=lambda item: -len(item[1].numbers)))
        new._sort(np.concatenate([np.asarray(self._by_hash, np.int64), added]))
        return new

    def _add_rows(self, winners: Iterable[Winner], question: Question) -> Numbers:
        kinds = {kind: number for number, kind in enumerate(self._kinds)}
        configs = {config: number for number, config in enumerate(self._configs)}
        codes: dict[str, str | None] = {}
        read_sizes = question.sizes_reader()
        width, cells = len(question.fields), array("q")
        for result_id, problem_id, triton, digest, problem, config, source, measured_at in winners:
            found = read_sizes(problem)
            sizes = found or {}
            if config not in codes:
                codes[config] = question.code_of(config, problem)
            described = _Kind(Version(triton, digest), codes[config], tuple(sizes), found is not None)
            kind = kinds.setdefault(described, len(kinds))
            head = result_id, problem_id, _hash(sizes), kind, configs.setdefault(config, len(configs))
            cells.extend((*head, *standing_of(source, measured_at), *sizes.values(), *[0] * (width - len(sizes))))
        self._kinds, self._configs, earlier = list(kinds), list(configs), len(self._rows)
        columns = _SIZES + max((len(kind.names) for kind in kinds), default=0)
        rows = np.zeros((earlier + len(cells) // (_SIZES + width), columns), np.int64)
        rows[:earlier, : self._rows.shape[1]] = self._rows
        rows[earlier:] = np.frombuffer(cells, np.int64).reshape(-1, _SIZES + width)[:, :columns]
        self._rows = rows
        return np.arange(earlier, len(rows))

    def _sort(self, numbers: Numbers) -> None:
        """`numbers` are mostly in order already, and include the displaced."""
        live = np.zeros(len(self._rows), bool)
        for neighbours in self._neighbours.values():
            live[neighbours.numbers] = True
        hashes = self._rows[numbers := numbers[live[numbers]], _HASH]
        order = np.argsort(hashes, kind="stable")
        self._hashes, self._by_hash = hashes[order].data, numbers[order].astype(np.int32).data

    def _judge(self, number: int, question: Question) -> Pick | None:
        row = self._rows[number].tolist()
        if (config := question.legal(self._configs[row[_CONFIG]])) is None:
            return None
        version, _, names, _ = self._kinds[row[_KIND]]
        theirs = dict(zip(names, row[_SIZES:], strict=False))
        if theirs != question.sizes and not question.allows(theirs):
            return None
        fresh = question.caller.has(version, question.kernel, question.problem, config)
        return Pick(rank(question.sizes, theirs, (row[_TRUST], row[_TIME]), version, fresh), row[_RESULT], config)

    def _is_fresh(self, kind: int, question: Question) -> bool:
        if self._kinds[kind].version.triton != question.caller.triton_version:
            return False
        for number in self._neighbours[kind].configs:
            if (config := question.member(self._configs[number])) is not None:
                return question.caller.has(self._kinds[kind].version, question.kernel, question.problem, config)
        return False

    def _nearest(self, kinds: Iterable[int], question: Question, hurry: bool) -> Pick | None:
        def is_legal(config: int) -> bool:
            return question.legal(self._configs[config]) is not None

        best = None
        for kind in kinds:
            for distance, number in self._neighbours[kind].outward(question.sizes, is_legal, hurry):
                if best and distance > best.rank.distance:
                    break
                if (found := self._judge(number, question)) and (not best or found.rank < best.rank):
                    best = found
        return best


def _hash(sizes: dict[str, int]) -> int:
    return hash(frozenset(sizes.items()))
