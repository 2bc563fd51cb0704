"""The nearest-neighbour index: k-d trees over the sizes of one family's winners on one device. It ranks nothing."""

import copy
import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import NamedTuple, Self, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

from warptune.errors import InvalidInput
from warptune.kernels.core.problems import doublings, parse_problem, sizes
from warptune.kernels.lookup.calibration import Evidence
from warptune.kernels.lookup.query import Query, Version
from warptune.records import Source

# Its result's id, its problem's id, Triton's version, the fingerprint, problem and config as JSON, source and time,
# and its calibration as JSON if it has one.
Winner = tuple[int, int, str, str, str, str, Source, datetime, str | None]

_SOURCES: tuple[Source, ...] = get_args(Source)
_EPOCH, _MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
# A row has the result's id, the problem's id, the config's number, the source's number, the time, and then the sizes.
_PROBLEM_ID, _SIZES = 1, 5
_ROUNDING = 1e-9
_FIRST_WIDTH, _WIDENING = 4, 8
_MOST_SCANNED = 64  # Sorting so few points is quicker than one query of SciPy's tree.


class Candidate(NamedTuple):
    """What the ranking reads of a result."""

    result_id: int
    sizes: dict[str, int]
    config: str  # JSON
    version: Version
    source: Source
    measured_at: datetime
    by_consensus: bool = False  # Known only of a result for the same problem.


class _Partition(NamedTuple):
    """Winners that share these are all fresh or all stale, for any caller."""

    version: Version
    current_fingerprint: str | None
    size_names: tuple[str, ...]


class _Tree:
    def __init__(self, rows: NDArray[np.int64]) -> None:
        self.rows = rows
        points = np.zeros((len(rows), max(1, rows.shape[1] - _SIZES)))
        for axis, column in enumerate(rows.T[_SIZES:]):
            values, positions = np.unique(column, return_inverse=True)
            points[:, axis] = np.array([doublings(value) for value in values.tolist()])[positions]
        self._points = points
        if len(rows) > _MOST_SCANNED:
            from scipy.spatial import cKDTree  # Slow to import, and few programs need it.

            self._tree = cKDTree(points, leafsize=32, balanced_tree=False)

    def nearest_first(self, point: list[float]) -> Iterable[tuple[float, int]]:
        """The rows' distances and positions."""
        if len(self.rows) > _MOST_SCANNED:
            return self._searched(point)
        return sorted([(math.dist(point, each), position) for position, each in enumerate(self._points.tolist())])

    def _searched(self, point: list[float]) -> Iterator[tuple[float, int]]:
        seen: set[int] = set()  # A wider search may order ties otherwise.
        width = _FIRST_WIDTH
        while len(seen) < len(self.rows):
            distances, positions = self._tree.query(point, width)
            # The tree pads a short list.
            for distance, position in zip(distances.tolist(), positions[: len(self.rows)].tolist(), strict=False):
                if position not in seen:
                    seen.add(position)
                    yield distance, position
            width *= _WIDENING


class FamilyIndex:
    """Immutable, so threads share it with no lock. It holds no records, so a winner takes about 110 bytes."""

    def __init__(self) -> None:
        self._trees: dict[_Partition, _Tree] = {}
        self._configs: list[str] = []
        self._left_out: frozenset[int] = frozenset()
        self._evidence: dict[tuple[int, Version], Evidence] = {}
        # Of the winners that were measured with today's kernel code, under any Triton.
        self.evidence: frozenset[Evidence] = frozenset()

    def neighbours(
        self, wanted: Mapping[str, int], is_too_far: Callable[[float], bool]
    ) -> list[Iterator[tuple[float, Candidate]]]:
        """Streams that are each all fresh or all stale: the nearest first, with a lower bound of its distance."""
        return [self._stream(partition, wanted, is_too_far) for partition in self._trees]

    def _stream(
        self, partition: _Partition, wanted: Mapping[str, int], is_too_far: Callable[[float], bool]
    ) -> Iterator[tuple[float, Candidate]]:
        (version, _, names), tree = partition, self._trees[partition]
        for distance, position in tree.nearest_first([doublings(wanted.get(name, 0)) for name in names] or [0.0]):
            if is_too_far(at_least := distance - _ROUNDING):
                return
            result_id, _, config, source, time, *values = tree.rows[position].tolist()
            if result_id in self._left_out:
                continue
            theirs, measured_at = dict(zip(names, values, strict=True)), _EPOCH + time * _MICROSECOND
            yield at_least, Candidate(result_id, theirs, self._configs[config], version, _SOURCES[source], measured_at)

    def without(self, result_ids: frozenset[int]) -> Self:
        new = copy.copy(self)
        new._left_out = result_ids
        return new

    def with_winners(self, winners: Iterable[Winner], query: Query) -> Self:
        """Each replaces the earlier one for its problem and version. `query` is any of this family."""
        configs = {config: number for number, config in enumerate(self._configs)}
        added: dict[_Partition, array[int]] = defaultdict(lambda: array("q"))
        replaced: dict[Version, array[int]] = defaultdict(lambda: array("q"))
        fingerprints: dict[str, str | None] = {}
        read_sizes = _sizes_reader(query)
        evidence = dict(self._evidence)
        for result_id, problem_id, triton, digest, problem, config, source, measured_at, calibration in winners:
            replaced[version := Version(triton, digest)].append(problem_id)
            evidence.pop((problem_id, version), None)
            if (found := read_sizes(problem)) is None:
                continue
            if config not in fingerprints:
                fingerprints[config] = query.current_fingerprint(config, problem)
            if calibration and digest == fingerprints[config]:
                evidence[problem_id, version] = Evidence(measured_at, tuple(found.values()), calibration)
            number, time = configs.setdefault(config, len(configs)), (measured_at - _EPOCH) // _MICROSECOND
            row = result_id, problem_id, number, _SOURCES.index(source), time, *found.values()
            added[_Partition(version, fingerprints[config], tuple(found))].extend(row)

        trees = dict(self._trees)
        for partition in [each for each in {**trees, **added} if each.version in replaced]:
            rows = np.array(added[partition], np.int64).reshape(-1, _SIZES + len(partition.size_names))
            if old := trees.pop(partition, None):
                rows = np.vstack([old.rows[~np.isin(old.rows[:, _PROBLEM_ID], replaced[partition.version])], rows])
            if len(rows):
                trees[partition] = _Tree(rows)
        new = copy.copy(self)
        if evidence != self._evidence:
            new._evidence, new.evidence = evidence, frozenset(evidence.values())
        # The largest is the likeliest to hold the nearest, which cuts the search of the others short.
        new._trees, new._configs = dict(sorted(trees.items(), key=lambda item: -len(item[1].rows))), list(configs)
        return new


def _sizes_reader(query: Query) -> Callable[[str], dict[str, int] | None]:
    """Gives the sizes of a stored problem's JSON, or None if the schema has lost a field. It parses few of them."""
    size_names: dict[tuple[object, ...], list[str]] = {}

    def read(stored: str) -> dict[str, int] | None:
        fields = from_json(stored)
        if (names := size_names.get(shape := (*fields, *map(type, fields.values())))) is not None:
            return {name: fields[name] for name in names}
        with suppress(InvalidInput):
            found = sizes(parse_problem(query.kernel, fields))
            if found.items() <= fields.items():  # Otherwise the schema has gained a size.
                size_names[shape] = list(found)
            return found
        return None

    return read
