"""The archives of recorded calls, which jobs name by their digests."""

from collections.abc import Sequence
from datetime import datetime

from sqlalchemy import delete, select

from warptune.db.core.columns import now
from warptune.db.core.database import Database, upsert
from warptune.db.core.tables import jobs, problems, recorded_calls
from warptune.db.jobs import ACTIVE
from warptune.db.problems import KeyedProblem, store_problems
from warptune.records import Problem


def add_call(database: Database, digest: str, problem: KeyedProblem, archive: bytes) -> None:
    with database.write() as connection:
        [problem_id] = store_problems(connection, [problem])
        row = {"digest": digest, "problem_id": problem_id, "archive": archive, "stored_at": now()}
        statement = upsert(connection, recorded_calls).values(row)
        connection.execute(statement.on_conflict_do_update(index_elements=["digest"], set_={"stored_at": now()}))


def problems_of_calls(database: Database, digests: Sequence[str]) -> dict[str, tuple[str, Problem]]:
    """The kernel and the problem of those that are stored."""
    query = select(recorded_calls.c.digest, problems.c.kernel, problems.c.fields).join_from(recorded_calls, problems)
    with database.read() as connection:
        rows = connection.execute(query.where(recorded_calls.c.digest.in_(digests)))
        return {row.digest: (row.kernel, row.fields) for row in rows}


def read_call(database: Database, digests: Sequence[str], problem_id: int) -> bytes | None:
    """The one of these that has this problem."""
    wanted = recorded_calls.c.digest.in_(digests), recorded_calls.c.problem_id == problem_id
    with database.read() as connection:
        archive: bytes | None = connection.scalar(select(recorded_calls.c.archive).where(*wanted))
    return archive


def prune_calls(database: Database, stored_before: datetime, *, dry_run: bool = False) -> int:
    """Deletes those that no unfinished job needs, and gives their number."""
    with database.write() as connection:
        active = connection.scalars(select(jobs.c.options).where(jobs.c.state.in_(ACTIVE)))
        needed = {digest for options in active for digest in options.get("calls", ())}
        old = connection.scalars(select(recorded_calls.c.digest).where(recorded_calls.c.stored_at < stored_before))
        unwanted = [digest for digest in old if digest not in needed]
        for digest in () if dry_run else unwanted:
            connection.execute(delete(recorded_calls).where(recorded_calls.c.digest == digest))
        return len(unwanted)
