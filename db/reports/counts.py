"""Counts of jobs, trials and results, for Prometheus."""

from dataclasses import dataclass
from typing import get_args

from sqlalchemy import func, select

from warptune.db.core.database import Database
from warptune.db.core.tables import jobs, tallies, tasks
from warptune.records import Source, State, Status


@dataclass(frozen=True)
class Counts:
    jobs: dict[str, int]  # By state.
    trials: dict[str, int]  # By status.
    results: dict[str, int]  # By source.
    queued_problems: int


def count(database: Database) -> Counts:
    totals: dict[str, dict[str, int]] = {
        "jobs": dict.fromkeys(get_args(State), 0),
        "trials": dict.fromkeys(get_args(Status), 0),
        "results": dict.fromkeys(get_args(Source), 0),
    }
    with database.read() as connection:
        for state, total in connection.execute(select(jobs.c.state, func.count()).group_by(jobs.c.state)):
            totals["jobs"][state] = total
        for subject, label, total in connection.execute(select(tallies)):
            totals[subject][label] = total
        queued = connection.execute(select(func.count()).where(tasks.c.state == "queued")).scalar_one()
    return Counts(totals["jobs"], totals["trials"], totals["results"], queued)
