"""Compares two sets of results, by device, Triton version, date or job, to find regressions.

Times drift between runs and cards, so each side's time is taken as a ratio to baselines that both sides raced.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, date, datetime, time
from typing import NamedTuple, get_args

import numpy as np
from numpy.typing import NDArray
from sqlalchemy import select

from warptune.db.core.database import Database
from warptune.db.core.tables import results, tasks
from warptune.db.devices import read_inventory
from warptune.db.jobs import read_state
from warptune.db.reports.measurements import Measurements, Rows, measurements
from warptune.db.reports.results import Entry, entries, version_order
from warptune.errors import InvalidInput, NotFound, unknown_name
from warptune.records import Verdict, device_key

# Runs and cards differ by this much even where each race was steady.
LEAST_NOISE = 0.02
_DIGITS = 3  # A change and its noise are shown to a tenth of a percent, and judged as shown.
_VERDICTS: tuple[Verdict, ...] = get_args(Verdict)
# A verdict is its place in `_VERDICTS`. An id that is lacking is 0, and a figure NaN.
_LISTED = np.dtype([("verdict", "i1"), ("a", "i8"), ("b", "i8"), ("change", "f8"), ("noise", "f8")])


@dataclass(frozen=True)
class Side:
    """Each problem's newest result among these."""

    device: str | None = None
    triton: str | None = None
    until: datetime | None = None
    job_id: int | None = None


def parse_side(database: Database, given: Mapping[str, str]) -> Side:
    """From the text of `device`, `triton`, `date` and `job`. An error's `field` is the one to mend."""
    device, triton, day, job = (given.get(name, "").strip() for name in ("device", "triton", "date", "job"))
    if not device and not job:
        raise InvalidInput("Choose a device, or give a job.", "device")
    if device and not (inventory := read_inventory(database)).find(device):
        raise NotFound(unknown_name("device", device, (known.name for known in inventory.devices)), "device")
    try:
        until = datetime.combine(date.fromisoformat(day), time.max, UTC) if day else None
    except ValueError:
        raise InvalidInput("Write a date as 2026-03-31.", "date") from None
    job_id = None
    try:
        if job:
            read_state(database, job_id := int(job.removeprefix("#")))
    except ValueError as error:
        raise InvalidInput(str(error) if isinstance(error, InvalidInput) else "Give a job's number.", "job") from None
    return Side(device or None, triton or None, until, job_id)


class Makeup(NamedTuple):
    """What a side's results are, each with the number of its problems."""

    problems: int
    devices: dict[str, int]
    tritons: dict[str, int]
    sources: dict[str, int]


@dataclass(frozen=True)
class Pair:
    """One problem. A side that lacks it is None."""

    verdict: Verdict
    a: Entry | None
    b: Entry | None
    change: float | None  # B's ratio over A's, less 1: -0.2 is 20% slower.
    noise: float | None

    @property
    def baselines(self) -> set[str]:
        """Those that both sides raced. Each side's ratio is to the fastest of them in its own race."""
        return self.a.result.baselines.keys() & self.b.result.baselines.keys() if self.a and self.b else set()


@dataclass(frozen=True)
class Comparison:
    a: Makeup
    b: Makeup
    mean_change: float | None  # The geometric mean of B's ratio over A's, where that is known.
    across_tritons: int  # Problems whose two results have different Triton versions.
    _database: Database
    _listed: Rows

    @property
    def counts(self) -> dict[Verdict, int]:
        totals = np.bincount(self._listed["verdict"], minlength=len(_VERDICTS))
        return dict(zip(_VERDICTS, totals.tolist(), strict=True))

    def pairs(self, verdict: Verdict | None, rows: slice) -> list[Pair]:
        """Those rows of the problems with this verdict, or of all: the worst change first, and the unjudged last."""
        chosen = self._listed[self._listed["verdict"] == _VERDICTS.index(verdict)] if verdict else self._listed
        page = chosen[np.lexsort((chosen["change"], chosen["verdict"]))[rows]]
        found = entries(self._database, [*page["a"].tolist(), *page["b"].tolist()])
        return [
            Pair(
                _VERDICTS[word], found.get(a), found.get(b), *((None, None) if math.isnan(change) else (change, noise))
            )
            for word, a, b, change, noise in page.tolist()
        ]


def compare(database: Database, a: Side, b: Side, kernel: str | None = None) -> Comparison:
    known = measurements(database)
    of_a, of_b = (_newest(database, known, side, kernel) for side in (a, b))
    _, in_a, in_b = np.intersect1d(of_a["problem_id"], of_b["problem_id"], assume_unique=True, return_indices=True)
    first, second = of_a[in_a], of_b[in_b]
    is_same = first["id"] == second["id"]
    factors = np.where(is_same, math.nan, _factors(database, known, first, second))

    both = _rows_of("level", first["id"], second["id"])
    both["change"] = change = np.round(factors - 1, _DIGITS) + 0.0  # Never -0.0.
    both["noise"] = noise = np.round(np.maximum(first["spread"] + second["spread"], LEAST_NOISE), _DIGITS)
    rules = {"slower": change < -noise, "faster": change > noise, "bare": np.isnan(change), "same": is_same}
    for verdict, holds in rules.items():
        both["verdict"][holds] = _VERDICTS.index(verdict)
    only_a = _rows_of("only_a", np.delete(of_a["id"], in_a), 0)
    only_b = _rows_of("only_b", 0, np.delete(of_b["id"], in_b))

    judged = factors[~np.isnan(factors)]
    devices = {device_key(device.name): device.name for device in read_inventory(database).devices}
    return Comparison(
        _makeup(of_a, known.names, devices),
        _makeup(of_b, known.names, devices),
        math.exp(np.log(judged).mean()) if len(judged) else None,
        int(np.count_nonzero(first["triton"] != second["triton"])),
        database,
        np.concatenate([both, only_a, only_b]),
    )


def _rows_of(verdict: Verdict, a: NDArray[np.void] | int, b: NDArray[np.void] | int) -> Rows:
    rows = np.empty(np.broadcast(a, b).shape, _LISTED)
    rows["verdict"], rows["a"], rows["b"] = _VERDICTS.index(verdict), a, b
    rows["change"] = rows["noise"] = math.nan
    return rows


def _factors(database: Database, known: Measurements, a: Rows, b: Rows) -> NDArray[np.float64]:
    """B's ratio over A's, each to the fastest baseline that both have. NaN where they have none."""
    factors: NDArray[np.float64] = b["ratio"] / a["ratio"]
    unlike = np.flatnonzero((a["rivals"] != b["rivals"]) & ~np.isnan(factors))
    of_a, of_b = (known.baselines(database, side["id"][unlike].tolist()) for side in (a, b))
    factors[unlike] *= [*map(_to_shared_baselines, of_a, of_b)]
    return factors


def _to_shared_baselines(a: Mapping[str, float], b: Mapping[str, float]) -> float:
    """What becomes of B's ratio over A's once each side's own baselines are left out."""
    if not (shared := a.keys() & b.keys()):
        return math.nan
    lead_a, lead_b = (min(map(times.__getitem__, shared)) / min(times.values()) for times in (a, b))
    return lead_b / lead_a if max(lead_a, lead_b) < 1e30 else math.nan


def _makeup(rows: Rows, names: list[str], device_names: Mapping[str, str]) -> Makeup:
    devices, tritons, sources = (
        {names[code]: total for code, total in enumerate(np.bincount(rows[column]).tolist()) if total}
        for column in ("device", "triton", "source")
    )
    return Makeup(
        len(rows),
        {device_names.get(key, key): total for key, total in devices.items()},
        {version: tritons[version] for version in sorted(tritons, key=version_order)},
        sources,
    )


def _newest(database: Database, known: Measurements, side: Side, kernel: str | None) -> Rows:
    """A job's results all count. Otherwise those do that timed a config which lookups gave."""
    rows = known.rows
    if side.job_id:
        of_job = select(results.c.id).join_from(results, tasks).where(tasks.c.job_id == side.job_id)
        with database.read() as connection:
            counts = np.isin(rows["id"], connection.scalars(of_job).all())
    else:
        counts = rows["served"].astype(bool)
    for column, name in (
        ("kernel", kernel),
        ("device", side.device and device_key(side.device)),
        ("triton", side.triton),
    ):
        if name:
            counts &= rows[column] == known.code(name)
    if side.until:
        counts &= rows["measured_at"] <= side.until.timestamp()
    places = np.flatnonzero(counts)
    newest_first = places[np.argsort(rows["measured_at"][places], kind="stable")[::-1]]
    _, firsts = np.unique(rows["problem_id"][newest_first], return_index=True)
    newest: Rows = rows[newest_first[firsts]]
    return newest
