"""What the ranking needs of a place that holds results, and such a place in memory."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Protocol

from warptune.errors import InvalidInput
from warptune.kernels.core.problems import family_key, parse_problem, sizes
from warptune.kernels.lookup.index import FamilyIndex, Winner
from warptune.kernels.lookup.query import AnyQuery, OpaqueQuery, Query
from warptune.records import Problem, Result, WrongConfig, device_key

_EMPTY = FamilyIndex()


class Store(Protocol):
    """It supplies candidates, and judges none."""

    def same_problem(self, query: AnyQuery) -> Iterable[Result]:
        """The eligible results for the query's own problem and device."""

    def family(self, query: Query) -> FamilyIndex:
        """Those of its family."""

    def result(self, result_id: int) -> Result:
        """A candidate's record."""

    def wrong_configs(self, query: Query, sizes: Mapping[str, int]) -> Iterable[WrongConfig]:
        """Those of the kernel's problems with these sizes, on any device."""


class MemoryStore:
    """For the lookups of one kernel on one device. Each reader is called once, at need, and may give others."""

    def __init__(
        self,
        like: AnyQuery,
        read: Callable[[], Iterable[Result]],
        read_wrong: Callable[[], Iterable[WrongConfig]] = tuple,
    ) -> None:
        self._like, self._read, self._read_wrong = like, read, read_wrong
        self._indexes: dict[str, FamilyIndex] = {}

    def same_problem(self, query: AnyQuery) -> list[Result]:
        if isinstance(query, OpaqueQuery):
            return [result for result in self._results if result.problem == query.fields]
        family = self._families.get(query.family, {})
        return [self._results[number] for number in family.get(tuple(query.sizes.items()), ())]

    def family(self, query: Query) -> FamilyIndex:
        if query.family not in self._families:
            return _EMPTY
        if query.family not in self._indexes:
            winners = (self._winner(number) for same in self._families[query.family].values() for number in same)
            self._indexes[query.family] = FamilyIndex().with_winners(winners, query)
        return self._indexes[query.family]

    def result(self, result_id: int) -> Result:
        return self._results[result_id]

    def wrong_configs(self, query: Query, sizes: Mapping[str, int]) -> list[WrongConfig]:
        return self._wrong_by_sizes.get(tuple(sizes.items()), [])

    def sizes_in_family(self, query: Query) -> list[dict[str, int]]:
        return [dict(each) for each in self._families.get(query.family, ())]

    def records(self) -> list[Result | WrongConfig]:
        """All that its lookups can depend on."""
        return [*self._results, *self.all_wrong_configs]

    def problems(self) -> list[Problem]:
        """Of all its results and wrong configs."""
        return [each.problem for each in self.records()]

    @cached_property
    def all_wrong_configs(self) -> list[WrongConfig]:
        ours = self._like.kernel_name, self._like.device.target
        return [found for found in self._read_wrong() if (found.kernel, found.target) == ours]

    @cached_property
    def _wrong_by_sizes(self) -> dict[object, list[WrongConfig]]:
        assert isinstance(self._like, Query)
        by_sizes: dict[object, list[WrongConfig]] = {}
        for found in self.all_wrong_configs:
            with suppress(InvalidInput):
                problem = parse_problem(self._like.kernel, found.problem)
                by_sizes.setdefault(tuple(sizes(problem).items()), []).append(found)
        return by_sizes

    @cached_property
    def _results(self) -> list[Result]:
        ours = self._like.kernel_name, device_key(self._like.device.name)
        return [each for each in self._read() if each.eligible and (each.kernel, device_key(each.device)) == ours]

    @cached_property
    def _families(self) -> dict[str, dict[tuple[tuple[str, int], ...], list[int]]]:
        """The results' positions, by family and sizes."""
        assert isinstance(self._like, Query)
        families: dict[str, dict[tuple[tuple[str, int], ...], list[int]]] = defaultdict(dict)
        for number, result in enumerate(self._results):
            with suppress(InvalidInput):  # It names a field or an epilogue that this process does not have.
                problem = parse_problem(self._like.kernel, result.problem)
                families[family_key(problem)].setdefault(tuple(sizes(problem).items()), []).append(number)
        return families

    def _winner(self, number: int) -> Winner:
        result = self._results[number]
        origin, problem, config = result.provenance, json.dumps(result.problem), json.dumps(result.config)
        text = result.calibration.model_dump_json() if result.calibration else None
        version = origin.triton, origin.fingerprint
        return number, number, *version, problem, config, result.source, origin.measured_at, text
