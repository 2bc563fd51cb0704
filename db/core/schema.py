"""Brings a database's tables up to date. Alembic is imported only when there is something to do."""

from pathlib import Path

from sqlalchemy import Connection, column, func, inspect, select, table

from warptune._version import VERSION
from warptune.db.core.tables import metadata
from warptune.errors import InvalidInput

# The newest migration. Revisions count up, so a greater one comes from a newer warptune.
HEAD = "0003"
MIGRATIONS = Path(__file__).parents[1] / "migrations"
version = table("warptune_version", column("version_num"))

_MIGRATION_LOCK = int.from_bytes(b"warptune")


def is_current(connection: Connection, name: str) -> bool:
    """Refuses a database that this version must not touch."""
    present = set(inspect(connection).get_table_names())
    revision = connection.scalar(select(version)) if version.name in present else None
    if revision is None and (taken := present & set(metadata.tables)):
        raise InvalidInput(
            f"the database {name} belongs to another program: it has the table {min(taken)!r}. Name another one.", "db"
        )
    if revision is not None and revision > HEAD:
        raise InvalidInput(
            f"the database {name} comes from a newer warptune: its schema is {revision}, and warptune {VERSION} "
            f"knows up to {HEAD}. It was left untouched. Upgrade warptune, or name another database.",
            "db",
        )
    return revision == HEAD


def upgrade(connection: Connection, name: str) -> None:
    """Runs in one write transaction, so that of two processes one migrates and the other finds it done."""
    if connection.dialect.name == "postgresql":
        connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
    if is_current(connection, name):
        return
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, HEAD)
