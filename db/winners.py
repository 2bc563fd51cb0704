"""What lookups read."""

from collections import defaultdict
from collections.abc import Collection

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


def family_sizes(database: Database, problem: KeyedProblem, device: str) -> list[dict[int, dict[str, int]]]:
    """For each Triton version and fingerprint, the sizes of the family's winners by result id."""
    query = (
        select(winners.c.triton, winners.c.fingerprint, winners.c.result_id, problems.c.sizes)
        .join_from(winners, problems)
        .where(winners.c.family == problem.family, winners.c.device == device_key(device))
    )
    versions: dict[tuple[str, str], dict[int, dict[str, int]]] = defaultdict(dict)
    with database.read() as connection:
        for triton, fingerprint, result_id, sizes in connection.execute(query):
            versions[triton, fingerprint][result_id] = sizes
    return list(versions.values())


def winners_by_id(database: Database, result_ids: Collection[int]) -> list[Result]:
    return _read(database, winners.c.result_id.in_(result_ids))


def devices_with_results(database: Database, kernel: str) -> list[str]:
    has_one = exists().where(results.c.kernel == kernel, results.c.device == devices.c.key, results.c.eligible)
    with database.read() as connection:
        return sorted(record["name"] for record in connection.scalars(select(devices.c.record).where(has_one)))


def _read(database: Database, *conditions: ColumnElement[bool]) -> list[Result]:
    with database.read() as connection:
        records = connection.scalars(select(results.c.record).join_from(winners, results).where(*conditions))
        return [Result.model_validate(record) for record in records]
