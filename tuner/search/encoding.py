"""Encodes configs as index vectors and as features, so that a space is sampled and scored without being listed."""

import itertools
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from warptune.kernels.core.scalars import index_of
from warptune.kernels.core.space import Part
from warptune.records import Config, Scalar

# The part's index, then for each parameter of any part the index of its value. It is 0 where the part lacks it.
Point = tuple[int, ...]
Points = NDArray[np.int64]
Floats = NDArray[np.float64]


class Encoding:
    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.names = list(dict.fromkeys(name for part in parts for name in part))
        self._counts = np.array(
            [[len(part.get(name, [None])) for name in self.names] for part in parts], dtype=np.int64
        )
        self._tables = [_feature_table([part.get(name) for part in parts]) for name in self.names]
        self._indices = [
            {name: {(type(value), value): at for at, value in enumerate(values)} for name, values in part.items()}
            for part in parts
        ]
        self.width = 1 + sum(table.shape[2] for table in self._tables)

    def config(self, point: Point) -> Config:
        at = dict(zip(self.names, point[1:], strict=True))
        return {name: values[at[name]] for name, values in self.parts[point[0]].items()}

    def point(self, config: Config) -> Point | None:
        for number, part in enumerate(self.parts):
            if part.keys() == config.keys():
                indices = [self._index(number, name, config[name]) if name in part else 0 for name in self.names]
                if None not in indices:
                    return (number, *(index or 0 for index in indices))
        return None

    def clipped(self, indices: Sequence[int]) -> Point:
        """The point nearest to indices that may lie outside their part."""
        part = min(indices[0], len(self.parts) - 1)
        return (part, *np.minimum(indices[1:], self._counts[part] - 1).tolist())

    def stacked(self, points: Sequence[Point]) -> Points:
        return np.array(points, dtype=np.int64).reshape(len(points), 1 + len(self.names))

    def features(self, points: Points) -> Floats:
        """Coordinates in [0, 1], in which like configs lie close together."""
        parts = points[:, 0]
        columns = [table[parts, points[:, 1 + at]] for at, table in enumerate(self._tables)]
        return np.hstack([np.zeros((len(points), 1)), *columns])

    def random(self, count: int, rng: np.random.Generator) -> Points:
        parts = rng.integers(len(self.parts), size=count)
        return np.column_stack([parts, rng.integers(self._counts[parts])])

    def neighbours(self, point: Point) -> Points:
        """All that differ from `point` in one parameter."""
        changes = [(at + 1, value) for at, count in enumerate(self._counts[point[0]]) for value in range(count)]
        near = np.tile(np.array(point, dtype=np.int64), (len(changes), 1))
        for row, (column, value) in enumerate(changes):
            near[row, column] = value
        return near

    def mutations(self, parents: Points, changes: float, rng: np.random.Generator) -> Points:
        """Each parent with about `changes` parameters moved, most often to a value next to their own."""
        counts = self._counts[parents[:, 0]]
        moved = rng.random(counts.shape) < changes / np.maximum(1, (counts > 1).sum(axis=1, keepdims=True))
        steps = rng.choice([-1, 1], counts.shape) * rng.geometric(0.7, counts.shape)
        values = parents[:, 1:] + moved * steps
        outside = (values < 0) | (values >= counts)
        return np.column_stack([parents[:, 0], np.where(outside, rng.integers(counts), values)])

    def every_point(self) -> Iterator[Point]:
        for number, counts in enumerate(self._counts):
            yield from itertools.product([number], *map(range, counts))

    def _index(self, part: int, name: str, value: Scalar) -> int | None:
        index = self._indices[part][name].get((type(value), value))
        return index_of(value, self.parts[part][name]) if index is None else index


class ListedEncoding(Encoding):
    """For a space whose few legal configs are known. Draws from all combinations would miss them."""

    def __init__(self, parts: Sequence[Part], legal: Iterable[Config]) -> None:
        super().__init__(parts)
        self._legal = self.stacked(sorted(filter(None, map(self.point, legal))))

    def random(self, count: int, rng: np.random.Generator) -> Points:
        return self._legal[rng.integers(len(self._legal), size=count)]

    def every_point(self) -> Iterator[Point]:
        return map(tuple, self._legal.tolist())


def _feature_table(values_by_part: Sequence[list[Scalar] | None]) -> Floats:
    """One parameter's features, by part and value."""
    known = list(dict.fromkeys(value for values in values_by_part for value in values or []))
    codes = _codes(known)
    table = np.tile(codes.mean(axis=0), (len(values_by_part), max(len(values or [0]) for values in values_by_part), 1))
    code_of = dict(zip(known, codes, strict=True))
    for part, values in enumerate(values_by_part):
        for index, value in enumerate(values or []):
            table[part, index] = code_of[value]
    return table


def _codes(values: list[Scalar]) -> Floats:
    """A row for each value. Sizes go by their logarithm, and hardware treats a power of two as a kind of its own."""
    numbers = np.array([value for value in values if isinstance(value, int | float)], dtype=float)
    if len(values) <= 2:
        return np.eye(len(values))[:, 1:]
    if len(numbers) < len(values):
        return np.diag(np.full(len(values), 0.5**0.5))
    scaled = np.log(numbers) if numbers.min() > 0 else numbers.argsort().argsort()
    position = (scaled - scaled.min()) / (np.ptp(scaled) or 1)
    is_power = np.frexp(numbers)[0] == 0.5
    return np.column_stack([position, is_power / 2]) if len(set(is_power[numbers > 0])) == 2 else position[:, None]
