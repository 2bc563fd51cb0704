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
from typing import NamedTuple, get_args

from warptune._text import read_text
from warptune.errors import InvalidInput, unknown_name
from warptune.kernels.core.problems import distance
from warptune.kernels.core.space import config_key
from warptune.kernels.core.targets import INTERPRETER_DEVICE
from warptune.records import Sampler, Scalar, Status, Trial
from warptune.tuner.search.plain import PlainSpace, parts_of
from warptune.tuner.search.stopping import unbudgeted_trials
from warptune.tuner.task import Observation, Precedent, Task

_MEASUREMENTS = ("status", "compile_s", "time_us")
_MOST_MIB = 64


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
        configs = [seen.config for seen in self._outcomes.values()]
        self._space = PlainSpace(parts_of(configs), INTERPRETER_DEVICE, configs)
        nearest_first = sorted(history, key=lambda earlier: distance(recorded.sizes, earlier.sizes))
        self._history = [_precedent(earlier) for earlier in nearest_first]

    def run(self, trials: int | None, seed: int, sampler: Sampler = "auto") -> ReplayRun:
        """With no `trials`, the search stops as that of a job with no budget does."""
        task = Task(kernel="recorded", problem={}, trials=trials, seed=seed, sampler=sampler, history=self._history)
        search, most = self._space.search(task), trials or unbudgeted_trials(sampler)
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
