"""The configs that were found wrong, each winner's calibration of its kernel's cost model, and recorded calls."""

import json

import sqlalchemy as sa
from alembic import op

from warptune.db.wrong_configs import add_wrong_configs
from warptune.records import Trial

revision = "0003"
down_revision = "0002"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_WRONG_TRIALS = """SELECT problem_id, device, config_digest, trials.id, trials.record
FROM trials JOIN tasks ON tasks.id = task_id WHERE status <> 'ok' AND status = 'wrong' ORDER BY trials.id"""
_LATER_PASSES = """SELECT trials.record FROM tasks JOIN trials ON tasks.id = task_id
WHERE problem_id = :problem_id AND device = :device AND config_digest = :config_digest
AND status = 'ok' AND trials.id > :id"""


def upgrade() -> None:
    _add_wrong_configs()
    op.add_column("winners", sa.Column("calibration", sa.Text()))
    op.create_table(
        "recorded_calls",
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("problem_id", ID, nullable=False),
        sa.Column("stored_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("archive", sa.LargeBinary(), nullable=False),
        sa.ForeignKeyConstraint(["problem_id"], ["problems.id"], name=op.f("recorded_calls_problem_id_fk")),
        sa.PrimaryKeyConstraint("digest", name=op.f("recorded_calls_pk")),
    )


def _add_wrong_configs() -> None:
    op.create_table(
        "wrong_configs",
        sa.Column("id", ID, nullable=False),
        sa.Column("problem_id", ID, nullable=False),
        *(sa.Column(name, sa.Text(), nullable=False) for name in ("kernel", "sizes", "digest", "record")),
        sa.ForeignKeyConstraint(["problem_id"], ["problems.id"], name=op.f("wrong_configs_problem_id_fk")),
        sa.PrimaryKeyConstraint("id", name=op.f("wrong_configs_pk")),
        sa.UniqueConstraint("problem_id", "digest", name="wrong_configs_once"),
        sqlite_autoincrement=True,
    )
    op.create_index("wrong_configs_by_sizes", "wrong_configs", ["kernel", "sizes"])

    # This is today's code, so a later migration that changes the table must take the filling over.
    connection = op.get_bind()
    for row in connection.execute(sa.text(_WRONG_TRIALS)).all():
        trial = Trial.model_validate_json(row.record)
        passes = connection.scalars(sa.text(_LATER_PASSES), row._asdict()).all()
        is_mended = any(json.loads(record).get("fingerprint") != trial.fingerprint for record in passes)
        if not is_mended:
            add_wrong_configs(connection, [(row.problem_id, row.device, trial)])
