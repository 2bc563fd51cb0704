"""Which stored results lookups give, in a form that queries can filter on.

Only a kernel's code can tell, at about a millisecond a result. Nearly always it is the problem's newest, which the
column `latest` marks. So problems are judged as they arrive or are shown, and the exceptions are kept here.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

from sqlalchemy import BindParameter, ColumnElement, Connection, bindparam, false, func, select

from warptune.db.core.database import Database
from warptune.db.core.records import parse_or_skip, record_text
from warptune.db.core.tables import problems, result_metrics, results, winners, wrong_configs
from warptune.db.results import known_devices
from warptune.records import Device, Result, ResultStatus

Judge = Callable[[Sequence[Result]], Sequence[ResultStatus | None]]
GIVEN: tuple[ResultStatus, ...] = ("served", "stale")
# Of the results that arrived since the last page, so many are judged whether or not they are shown.
ALWAYS_JUDGED = 1000
# The kernel's estimate may decide between these, and it weighs every result of the family.
_UNSETTLED: tuple[ResultStatus, ...] = ("stale", "overruled")

_METRICS = result_metrics.c


class Served:
    """For one database. Safe to share between threads."""

    def __init__(self, database: Database, judge: Judge) -> None:
        self._database, self._judge, self._lock = database, judge, threading.Lock()
        self._start(0, {})

    def _start(self, generation: int, devices: dict[str, Device]) -> None:
        self._generation, self._devices, self._last_result, self._last_wrong = generation, devices, 0, 0
        self._damaged: set[int] = set()  # Problems with a record that an import may mend.
        self._statuses: dict[int, ResultStatus] = {}
        self._judged_of: dict[int, set[int]] = defaultdict(set)  # By the problem's id.
        self._unsettled: dict[str, set[int]] = defaultdict(set)  # Problems' ids, by family.
        self._overruled: set[int] = set()
        self._passed_over: set[int] = set()  # The newest, but not given.
        self._older: set[int] = set()  # Given, but not the newest.

    def catch_up(self, generation: int) -> None:
        """Judges again what new results and wrong trials bear on, and all once a kernel or a device has changed."""
        with self._lock:
            if (generation, devices := known_devices(self._database)) != (self._generation, self._devices):
                self._start(generation, devices)
            with self._database.read() as connection:
                last_result, last_wrong = (
                    connection.scalar(select(func.max(table.c.id))) or 0 for table in (result_metrics, wrong_configs)
                )
                arrived = (
                    select(_METRICS.problem_id).where(_METRICS.id > self._last_result).order_by(_METRICS.id.desc())
                )
                changed = list(connection.scalars(arrived if self._statuses else arrived.limit(ALWAYS_JUDGED)))
                refuted = select(wrong_configs.c.problem_id).where(wrong_configs.c.id > self._last_wrong)
                wrong = list(connection.scalars(refuted.order_by(wrong_configs.c.id.desc())))
                relatives = self._take_unsettled(connection, [*changed, *wrong])
            damaged, self._damaged = self._damaged, set()
            for problem_id in {*changed, *wrong, *relatives, *damaged}:
                for result_id in self._judged_of.pop(problem_id, ()):
                    del self._statuses[result_id]
                    self._passed_over.discard(result_id)
                    self._older.discard(result_id)
                    self._overruled.discard(result_id)
            self._judge_problems(damaged.union(*(ids[:ALWAYS_JUDGED] for ids in (changed, wrong, relatives))))
            self._last_result, self._last_wrong = last_result, last_wrong

    def statuses(self, ids: Collection[int]) -> dict[int, ResultStatus]:
        with self._lock:
            if unknown := [result_id for result_id in ids if result_id not in self._statuses]:
                with self._database.read() as connection:
                    problem_ids = set(connection.scalars(select(_METRICS.problem_id).where(_METRICS.id.in_(unknown))))
                self._judge_problems(problem_ids, unknown)
            return {result_id: self._statuses[result_id] for result_id in ids}

    def are_given(self, ids: Collection[int]) -> bool:
        return all(status in GIVEN for status in self.statuses(ids).values())

    def conditions(self) -> list[ColumnElement[bool]]:
        """On `result_metrics`: a result is given if it meets one of them. Each can use an index, unlike their OR."""
        with self._lock:
            # Not `= true`: SQLite would take the index on `latest`, and then sort all of it.
            newest: ColumnElement[bool] = _METRICS.latest != false()
            if self._passed_over:
                newest &= _METRICS.id.not_in(_inline(self._passed_over))
            return [newest, *([_METRICS.id.in_(_inline(self._older))] if self._older else [])]

    def overruled(self) -> ColumnElement[bool]:
        """On `result_metrics`, for those judged so far."""
        with self._lock:
            return _METRICS.id.in_(_inline(self._overruled))

    def _take_unsettled(self, connection: Connection, problem_ids: Collection[int]) -> list[int]:
        """Those in these problems' families, the newest first."""
        if not (problem_ids and self._unsettled):
            return []
        families = connection.scalars(select(problems.c.family).where(problems.c.id.in_(_inline({*problem_ids}))))
        return sorted((each for family in families for each in self._unsettled.pop(family, ())), reverse=True)

    def _judge_problems(self, problem_ids: Collection[int], beside: Collection[int] = ()) -> None:
        """Their winners and newest results on every device, and the results `beside`."""
        if not problem_ids:
            return
        is_winner = winners.c.result_id.is_not(None)
        query = (
            select(results.c.id, results.c.problem_id, results.c.device, record_text(results), _METRICS.latest)
            .add_columns(results.c.family, is_winner.label("is_winner"))
            .join_from(results, result_metrics)
            .outerjoin(winners, winners.c.result_id == results.c.id)
            .where(results.c.problem_id.in_(problem_ids), is_winner | _METRICS.latest | results.c.id.in_(beside))
            .order_by(results.c.measured_at, results.c.id)
        )
        with self._database.read() as connection:
            rows = connection.execute(query).all()
        devices = known_devices(self._database)
        parsed = {row.id: parse_or_skip(Result, row.record, row.id) for row in rows if row.device in devices}
        readable = {result_id: result for result_id, result in parsed.items() if result}
        judged = dict(zip(readable, self._judge([*readable.values()]), strict=True))
        self._damaged |= {row.problem_id for row in rows if row.id not in readable}
        newest = set({(row.problem_id, row.device): row.id for row in rows if row.is_winner}.values())
        for row in rows:
            status = judged.get(row.id, "superseded")
            # With no kernel loaded to say, the newest winner counts.
            self._statuses[row.id] = status = status or ("served" if row.id in newest else "superseded")
            self._judged_of[row.problem_id].add(row.id)
            if status in _UNSETTLED:
                self._unsettled[row.family].add(row.problem_id)
            if status == "overruled":
                self._overruled.add(row.id)
            if row.latest != (status in GIVEN):
                (self._passed_over if row.latest else self._older).add(row.id)


def _inline(ids: Collection[int]) -> BindParameter[list[int]]:
    """There may be more than a statement takes as parameters."""
    return bindparam(None, sorted(ids), _METRICS.id.type, expanding=True, literal_execute=True)
