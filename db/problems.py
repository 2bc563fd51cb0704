"""Problems, each stored once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

from sqlalchemy import Connection, exists, select, union

from warptune.db.core.columns import digest
from warptune.db.core.database import Database, upsert
from warptune.db.core.tables import jobs, problem_fields, problems, results
from warptune.records import Problem, Scalar


@dataclass(frozen=True)
class KeyedProblem:
    """A checked problem with its keys. Only its kernel can make them, so the caller does."""

    kernel: str
    fields: Problem
    key: str
    family_key: str
    sizes: dict[str, int]

    @cached_property
    def digest(self) -> str:
        return digest(self.kernel, self.key)

    @cached_property
    def family(self) -> str:
        return digest(self.kernel, self.family_key)


@lru_cache(maxsize=4096, typed=True)
def value_digest(value: Scalar) -> str:
    """For a field's name or its value. 2.0 and 2 are one value."""
    return digest(int(value) if isinstance(value, float) and value.is_integer() else value)


def store_problems(connection: Connection, wanted: Sequence[KeyedProblem]) -> list[int]:
    """Their ids, in order."""
    # In one order everywhere, so that two writers cannot wait for each other.
    by_digest = dict(sorted({problem.digest: problem for problem in wanted}.items()))
    stored = select(problems.c.digest, problems.c.id).where(problems.c.digest.in_(by_digest))
    ids = {row.digest: row.id for row in connection.execute(stored)}
    if new := [problem for problem in by_digest.values() if problem.digest not in ids]:
        columns = ("kernel", "key", "digest", "family", "fields", "sizes")
        rows = [{name: getattr(problem, name) for name in columns} for problem in new]
        # On PostgreSQL another writer may add the same ones meanwhile.
        connection.execute(upsert(connection, problems).on_conflict_do_nothing(), rows)
        ids = {row.digest: row.id for row in connection.execute(stored)}
        fields = [
            {"problem_id": ids[problem.digest], "name": value_digest(name), "value": value_digest(value)}
            for problem in new
            for name, value in problem.fields.items()
        ]
        if fields:
            connection.execute(upsert(connection, problem_fields).on_conflict_do_nothing(), fields)
    return [ids[problem.digest] for problem in wanted]


def has_kernel(database: Database, kernel: str) -> bool:
    """Whether a job or a result names it."""
    named = exists().where(results.c.kernel == kernel) | exists().where(jobs.c.kernel == kernel)
    with database.read() as connection:
        return bool(connection.scalar(select(named)))


def stored_kernels(database: Database) -> list[str]:
    with database.read() as connection:
        return list(connection.scalars(union(select(results.c.kernel), select(jobs.c.kernel))))
