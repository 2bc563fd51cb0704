"""The configs that were found wrong for a problem. They are kept apart from the trials, which get pruned."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from sqlalchemy import Connection, select

from warptune.db.core.columns import digest, now
from warptune.db.core.database import Database, upsert
from warptune.db.core.paging import Window
from warptune.db.core.records import parse, record_text
from warptune.db.core.tables import devices, problems, wrong_configs
from warptune.db.problems import KeyedProblem, store_problems
from warptune.records import Device, Page, Trial, WrongConfig, device_key

_DETAIL_LENGTH = 300


def add_wrong_configs(connection: Connection, tried: Sequence[tuple[int, str, Trial]]) -> None:
    """Of trials with their problem's id and their device's key, those that gave a wrong result.

    A crash, a timeout or a lack of memory may be the machine's fault, and gives nobody a wrong value.
    """
    for problem_id, device_name, trial in tried:
        if trial.status != "wrong" or trial.fingerprint is None:
            continue
        problem = connection.execute(select(problems).where(problems.c.id == problem_id)).one()
        device = Device.model_validate(connection.scalar(select(devices.c.record).where(devices.c.key == device_name)))
        found = WrongConfig(
            kernel=problem.kernel,
            device=device.name,
            target=device.target,
            found_at=now(),
            detail=trial.detail or "",
            **trial.model_dump(include={"problem", "config", "triton", "fingerprint"}),
        )
        _add(connection, problem_id, problem.sizes, found)


def import_wrong_configs(database: Database, given: Sequence[tuple[KeyedProblem, WrongConfig]]) -> None:
    with database.write() as connection:
        problem_ids = store_problems(connection, [problem for problem, _ in given])
        for problem_id, (problem, found) in zip(problem_ids, given, strict=True):
            _add(connection, problem_id, problem.sizes, found)


def _add(connection: Connection, problem_id: int, sizes: Mapping[str, int], found: WrongConfig) -> None:
    row = {
        "problem_id": problem_id,
        "kernel": found.kernel,
        "sizes": digest(sizes),
        "digest": digest(problem_id, device_key(found.device), found.config, found.triton, found.fingerprint),
        "record": found.model_dump() | {"detail": found.detail[:_DETAIL_LENGTH]},
    }
    connection.execute(upsert(connection, wrong_configs).on_conflict_do_nothing(), row)


def wrong_for_sizes(database: Database, kernel: str, sizes: Mapping[str, int]) -> list[WrongConfig]:
    """On any device. Every lookup asks, and a problem's sizes are much quicker to find than its key."""
    rows = database.fetch("SELECT id, record FROM wrong_configs WHERE kernel = ? AND sizes = ?", kernel, digest(sizes))
    return [parse(WrongConfig, record, row_id) for row_id, record in rows]


def list_wrong_configs(database: Database, kernel: str | None, window: Window) -> Page[WrongConfig]:
    query = select(wrong_configs.c.id, record_text(wrong_configs))
    if kernel:
        query = query.where(wrong_configs.c.kernel == kernel)
    with database.read() as connection:
        found = connection.execute(window.narrow(query, wrong_configs.c.id, newest_first=True)).all()
    rows, following = window.cut(found, lambda row: row.id)
    return Page[WrongConfig](items=[parse(WrongConfig, row.record, row.id) for row in rows], next=following)


def wrong_for_problems(connection: Connection, problem_ids: set[int]) -> dict[int, list[WrongConfig]]:
    found = defaultdict(list)
    for row in connection.execute(select(wrong_configs).where(wrong_configs.c.problem_id.in_(problem_ids))):
        found[row.problem_id].append(WrongConfig.model_validate(row.record))
    return found
