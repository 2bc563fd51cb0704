"""Scores the search with no GPU, on a recorded space: a CSV file of every legal config's status and time.

The search sees a config's time only once it has tried it.
"""

import csv
import io
import json
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NoReturn, get_args

from pydantic import BaseModel

from warptune._text import read_text
from warptune.errors import InvalidInput, unknown_name
from warptune.kernels.core.kernel import Kernel
from warptune.kernels.core.problems import distance
from warptune.kernels.core.space import Part, Space, combinations, config_key
from warptune.kernels.core.targets import INTERPRETER_DEVICE
from warptune.records import Config, Device, Sampler, Scalar, Status, Trial
from warptune.tuner.search.encoding import ListedEncoding
from warptune.tuner.search.stopping import unbudgeted_trials
from warptune.tuner.search.study import Search
from warptune.tuner.task import Observation, Precedent, Task

_MEASUREMENTS = ("status", "compile_s", "time_us")
_MOST_MIB = 64
_SPARSE = 256  # combinations for each row, as in the export of a search


@dataclass(frozen=True)
class RecordedSpace:
    """`sizes` come from a file name such as `matmul_16x4096x4096.csv`."""

    sizes: dict[str, int]
    observations: list[Observation]


def read_recorded(path: Path) -> RecordedSpace:
    text = read_text(path, _MOST_MIB)
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader if "".join(row).strip()]
    except csv.Error as error:
        raise InvalidInput(f"{path}, line {reader.line_num}: {error}") from None
    header = [name.lower() if name.lower() in _MEASUREMENTS else name for name in rows[0][1]] if rows else []
    if "status" not in header or "time_us" not in header or set(header) <= set(_MEASUREMENTS):
        raise InvalidInput(f"{path} needs a header with the parameters, status and time_us")
    if twice := [name for name in header if header.count(name) > 1]:
        raise InvalidInput(f"{path}: the column {twice[0]!r} is there twice")
    observations = []
    for line, cells in rows[1:]:
        try:
            observations.append(_observation(header, cells))
        except ValueError as error:
            raise InvalidInput(f"{path}, line {line}: {error}") from None
    if not any(observation.time_us for observation in observations):
        raise InvalidInput(f"{path} has no config with the status ok")
    named = re.search(r"_(\d+(?:x\d+)*)\.csv(?:\.gz)?$", path.name, re.IGNORECASE)
    sizes = map(int, named[1].lower().split("x")) if named else ()
    return RecordedSpace({f"size {place}": size for place, size in enumerate(sizes)}, observations)


def _observation(header: list[str], cells: list[str]) -> Observation:
    if len(cells) != len(header):
        raise ValueError(f"it has {len(cells)} cells, and the header has {len(header)}")
    row = dict(zip(header, cells, strict=True))
    if (status := row["status"].lower()) not in get_args(Status):
        if not status or row["time_us"]:
            raise ValueError(unknown_name("status", status, get_args(Status)))
        status = "crashed"  # other tuners have their own words for a failure
    time_us = _value(row["time_us"]) if status == "ok" else None
    if status == "ok" and not (isinstance(time_us, int | float) and time_us > 0):
        raise ValueError(f"time_us must be a positive number with a decimal point, not {row['time_us']!r}")
    # An empty cell is a parameter that this config's implementation does not have.
    config = {name: _value(cell) for name, cell in row.items() if name not in _MEASUREMENTS and cell}
    compile_s = _value(row.get("compile_s", ""))
    measured = {"time_us": time_us, "compile_s": compile_s if isinstance(compile_s, int | float) else None}
    return Observation.model_validate({"config": config, "status": status, **measured})


def _value(cell: str) -> Scalar:
    try:
        value = json.loads(cell.lower())
    except (ValueError, RecursionError):
        return cell
    return value if value is None or (isinstance(value, int | float) and abs(value) <= sys.float_info.max) else cell


class ReplayRun(NamedTuple):
    seed: int
    tried: list[Observation]
    best_us: float

    @property
    def fraction_of_best(self) -> float:
        return self.fraction_after(len(self.tried))

    def fraction_after(self, trials: int) -> float:
        return self.best_us / _least_time(self.tried[:trials])


class SearchReplay:
    def __init__(self, recorded: RecordedSpace, history: Sequence[RecordedSpace] = ()) -> None:
        self._outcomes = {config_key(seen.config): seen for seen in recorded.observations}
        self._best_us = _least_time(list(self._outcomes.values()))
        self._space = Space(_RecordedKernel(self._outcomes), _NoProblem(), INTERPRETER_DEVICE)
        self._encoding = None
        if sum(map(combinations, self._space.parts)) > _SPARSE * len(self._outcomes):
            self._encoding = ListedEncoding(self._space.parts, (seen.config for seen in recorded.observations))
        nearest_first = sorted(history, key=lambda earlier: distance(recorded.sizes, earlier.sizes))
        self._history = [_precedent(earlier) for earlier in nearest_first]

    def run(self, trials: int | None, seed: int, sampler: Sampler = "auto") -> ReplayRun:
        """With no `trials`, the search stops as that of a job with no budget does."""
        task = Task(kernel="recorded", problem={}, trials=trials, seed=seed, sampler=sampler, history=self._history)
        search, most = Search(self._space, task, self._encoding), trials or unbudgeted_trials(sampler)
        tried: list[Observation] = []
        while len(tried) < most and (config := search.ask()) is not None:
            tried.append(seen := self._outcomes[config_key(config)])
            search.tell(Trial(problem={}, config=config, status=seen.status, time_us=seen.time_us))
        return ReplayRun(seed, tried, self._best_us)


def _least_time(observations: Sequence[Observation]) -> float:
    return min((seen.time_us for seen in observations if seen.time_us), default=float("inf"))


def _precedent(earlier: RecordedSpace) -> Precedent:
    winner = min(earlier.observations, key=lambda seen: seen.time_us or float("inf")).config
    return Precedent(
        problem=dict(earlier.sizes), device=INTERPRETER_DEVICE.name, observations=earlier.observations, winner=winner
    )


class _NoProblem(BaseModel):
    pass


class _RecordedKernel(Kernel):
    """Has a space and knows what is legal, and nothing of times."""

    name = "recorded"
    Problem = _NoProblem

    def __init__(self, outcomes: dict[str, Observation]) -> None:
        self._legal = set(outcomes)
        self._configs = [seen.config for seen in outcomes.values()]

    def space(self, problem: Any, device: Device) -> list[Part]:
        """A part for each implementation. Values are sorted, so that the order of the rows tells nothing."""
        parts: dict[str, dict[str, set[Any]]] = {}
        for config in self._configs:
            part = parts.setdefault(repr((config.get("implementation"), sorted(config))), {})
            for name, value in config.items():
                part.setdefault(name, set()).add(value)
        return [{name: sorted(values, key=_order) for name, values in parts[key].items()} for key in sorted(parts)]

    def default(self, problem: Any, device: Device) -> Config:
        """The first row in the space's order."""
        listed = ListedEncoding(self.space(problem, device), self._configs)
        return listed.config(next(listed.every_point()))

    def rejects(self, problem: Any, config: Config, device: Device) -> str | None:
        return None if config_key(config) in self._legal else "it has no row"

    def _cannot_run(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("a recorded space has no code")

    inputs = output = reference = launch = _cannot_run


def _order(value: object) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (float("inf"), str(value))
