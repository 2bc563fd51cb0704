"""Adding results, which are kept for ever, and crowning the winners among them."""

from collections import Counter
from collections.abc import Callable, Sequence
from datetime import UTC
from typing import Any, NamedTuple

from sqlalchemy import Connection, func, select

from warptune.db.columns import digest
from warptune.db.database import Database, upsert
from warptune.db.figures import add_figures
from warptune.db.presence import remember_device
from warptune.db.problems import KeyedProblem, store_problems
from warptune.db.tables import problems, results, tallies, winners
from warptune.records import Result, device_key

# A sort key, greater wins. The rule lives beside the kernels, which import torch.
Standing = Callable[[Result], Any]

_RESULTS_LOCK = int.from_bytes(b"results")
_PLACE = ("problem_id", "device", "triton", "fingerprint")


class NewResult(NamedTuple):
    problem_id: int
    device: str  # Its key.
    result: Result
    task_id: int | None = None

    @property
    def place(self) -> tuple[int, str, str, str]:
        """What it competes for."""
        return self.problem_id, self.device, self.result.provenance.triton, self.result.provenance.fingerprint

    @property
    def identity(self) -> str:
        moment = self.result.provenance.measured_at.astimezone(UTC).isoformat()
        return digest(*self.place, self.result.config, self.result.time_us, moment)


def publish_results(
    database: Database, given: Sequence[tuple[KeyedProblem, Result]], standing: Standing
) -> list[tuple[Result, bool]]:
    """Each result as stored, and whether it is new. All are stored, or none."""
    with database.write() as connection:
        devices = {device_key(result.device): result.provenance.device for _, result in reversed(given)}
        names = {key: remember_device(connection, device) for key, device in sorted(devices.items())}
        problem_ids = store_problems(connection, [problem for problem, _ in given])
        arrivals = []
        for problem_id, (_, result) in zip(problem_ids, given, strict=True):
            key = device_key(result.device)
            arrivals.append(NewResult(problem_id, key, result.model_copy(update={"device": names[key]})))
        identities = [arrival.identity for arrival in arrivals]
        _take_turn(connection)
        same = select(results.c.digest, results.c.record).where(results.c.digest.in_(identities))
        known = {row.digest: Result.model_validate(row.record) for row in connection.execute(same)}
        replies, new = [], []
        for identity, arrival in zip(identities, arrivals, strict=True):
            if is_new := identity not in known:
                known[identity] = arrival.result
                new.append(arrival)
            replies.append((known[identity], is_new))
        if new:
            add_results(connection, new, standing)
        return replies


def add_results(connection: Connection, arrivals: Sequence[NewResult], standing: Standing) -> None:
    _take_turn(connection)
    problem_ids = {arrival.problem_id for arrival in arrivals}
    query = select(problems.c.id, problems.c.family).where(problems.c.id.in_(problem_ids))
    family_of = {row.id: row.family for row in connection.execute(query)}
    rows = [
        {
            "task_id": arrival.task_id,
            "problem_id": arrival.problem_id,
            "device": arrival.device,
            "family": family_of[arrival.problem_id],
            **arrival.result.model_dump(include={"kernel", "source", "eligible", "time_us"}),
            "measured_at": arrival.result.provenance.measured_at,
            "digest": arrival.identity,
            "record": arrival.result.model_dump(),
        }
        for arrival in arrivals
    ]
    added = connection.execute(results.insert().returning(results.c.digest, results.c.id), rows)
    id_of = {row.digest: row.id for row in added}
    result_ids = [id_of[row["digest"]] for row in rows]
    add_figures(connection, [(id_, new.problem_id, new.result) for id_, new in zip(result_ids, arrivals, strict=True)])

    held = select(*(winners.c[name] for name in _PLACE), results.c.record).join_from(winners, results)
    holders = {
        tuple(place): standing(Result.model_validate(record))
        for *place, record in connection.execute(held.where(winners.c.problem_id.in_(problem_ids)))
    }
    crowned = {}
    for arrival, row, result_id in zip(arrivals, rows, result_ids, strict=True):
        result, place = arrival.result, arrival.place
        # A problem's tasks run one after another, so the last is the newest, whatever its worker's clock says.
        is_just_tuned = arrival.task_id is not None and result.source != "shipped"
        displaces = place in holders and not yields_to_holder(result) and standing(result) > holders[place]
        if result.eligible and (is_just_tuned or place not in holders or displaces):
            holders[place] = standing(result)
            crowned[place] = {
                **dict(zip(_PLACE, place, strict=True)),
                **{name: row[name] for name in ("family", "source", "measured_at", "eligible")},
                "result_id": result_id,
                "problem": result.problem,
                "config": result.config,
            }
    if crowned:
        crown = upsert(connection, winners)
        changes = {name: crown.excluded[name] for name in ("result_id", "problem", "config", "source", "measured_at")}
        connection.execute(crown.on_conflict_do_update(index_elements=_PLACE, set_=changes), list(crowned.values()))
    add_to_tallies(connection, "results", Counter(arrival.result.source for arrival in arrivals))


def yields_to_holder(result: Result) -> bool:
    """`autotune` publishes after a miss, so a holder is a process that missed with it, and already runs its config."""
    return result.source == "published" and result.provenance.fingerprint.startswith("autotune-")


def add_to_tallies(connection: Connection, subject: str, counts: Counter[Any]) -> None:
    """Call it last in a transaction: all writers share these rows."""
    first = upsert(connection, tallies)
    more = {"total": tallies.c.total + first.excluded.total}
    rows = [{"subject": subject, "label": label, "total": total} for label, total in sorted(counts.items())]
    connection.execute(first.on_conflict_do_update(index_elements=["subject", "label"], set_=more), rows)


def _take_turn(connection: Connection) -> None:
    """Results commit in the order of their ids, so a reader that follows the ids misses none.

    SQLite has one writer at a time anyway. Lock jobs, devices and problems before this, never after.
    """
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(_RESULTS_LOCK)))
