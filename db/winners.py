"""The winners of one problem."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import ColumnElement, exists, select

from warptune.db.database import Database
from warptune.db.problems import KeyedProblem
from warptune.db.tables import devices, problems, results, winners
from warptune.records import Device, Result, device_key


def winners_of(database: Database, problem: KeyedProblem, device: str) -> list[Result]:
    """One for each Triton version and fingerprint."""
    problem_id = select(problems.c.id).where(problems.c.digest == problem.digest).scalar_subquery()
    return _read(database, winners.c.problem_id == problem_id, winners.c.device == device_key(device))


def winners_of_all(database: Database, places: Sequence[tuple[KeyedProblem, str]]) -> list[list[Result]]:
    """`winners_of` each problem and device, in one read."""
    query = select(problems.c.digest, winners.c.device, results.c.record)
    query = query.select_from(problems.join(winners).join(results, results.c.id == winners.c.result_id))
    found = defaultdict(list)
    with database.read() as connection:
        for row in connection.execute(query.where(problems.c.digest.in_({problem.digest for problem, _ in places}))):
            found[row.digest, row.device].append(Result.model_validate(row.record))
    return [found[problem.digest, device_key(device)] for problem, device in places]


def known_devices(database: Database) -> dict[str, Device]:
    """By key."""
    with database.read() as connection:
        rows = connection.execute(select(devices.c.key, devices.c.record))
        return {row.key: Device.model_validate(row.record) for row in rows}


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
