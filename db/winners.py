"""The winners of one problem."""

from sqlalchemy import ColumnElement, exists, select

from warptune.db.database import Database
from warptune.db.problems import KeyedProblem
from warptune.db.tables import devices, problems, results, winners
from warptune.records import Result, device_key


def winners_of(database: Database, problem: KeyedProblem, device: str) -> list[Result]:
    """One for each Triton version and fingerprint."""
    problem_id = select(problems.c.id).where(problems.c.digest == problem.digest).scalar_subquery()
    return _read(database, winners.c.problem_id == problem_id, winners.c.device == device_key(device))


def winners_of_id(database: Database, problem_id: int, device: str) -> list[Result]:
    return _read(database, winners.c.problem_id == problem_id, winners.c.device == device)


def result_by_id(database: Database, result_id: int) -> Result:
    with database.read() as connection:
        return Result.model_validate(connection.scalar(select(results.c.record).where(results.c.id == result_id)))


def devices_with_results(database: Database, kernel: str) -> list[str]:
    has_one = exists().where(results.c.kernel == kernel, results.c.device == devices.c.key, results.c.eligible)
    with database.read() as connection:
        return sorted(record["name"] for record in connection.scalars(select(devices.c.record).where(has_one)))


def _read(database: Database, *conditions: ColumnElement[bool]) -> list[Result]:
    with database.read() as connection:
        records = connection.scalars(select(results.c.record).join_from(winners, results).where(*conditions))
        return [Result.model_validate(record) for record in records]
