"""The figures of each result, and an index of failed trials."""

import sqlalchemy as sa
from alembic import op

from warptune.db.result_metrics import add_metrics
from warptune.records import Result

revision = "0002"
down_revision = "0001"

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")
_BATCH = 1000


def upgrade() -> None:
    speeds = ("ratio", "log_ratio", "gain", "tflops", "gigabytes_per_s", "best_tflops", "best_gigabytes_per_s")
    op.create_table(
        "figures",
        sa.Column("id", ID, nullable=False, autoincrement=False),
        sa.Column("problem_id", ID, nullable=False),
        *(
            sa.Column(name, sa.Text(), nullable=False)
            for name in ("kernel", "device", "triton", "fingerprint", "source")
        ),
        sa.Column("measured_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("served", sa.Boolean(), nullable=False),
        sa.Column("latest", sa.Boolean(), nullable=False),
        sa.Column("time_us", sa.Double(), nullable=False),
        sa.Column("spread", sa.Double(), nullable=False),
        sa.Column("rivals", sa.BigInteger(), nullable=False),
        *(sa.Column(name, sa.Double()) for name in speeds),
        sa.ForeignKeyConstraint(["id"], ["results.id"], name=op.f("figures_id_fk"), ondelete="CASCADE"),
        sa.PrimaryKeyConstraint("id", name=op.f("figures_pk")),
    )
    op.create_index("figures_by_problem", "figures", ["device", "problem_id", "measured_at"])
    op.create_index("figures_by_time", "figures", ["measured_at", "id"])
    op.create_index(
        "figures_by_version",
        "figures",
        ["latest", "kernel", "device", "triton", "fingerprint", "source", "rivals", "log_ratio"],
    )
    failed = sa.text("status <> 'ok'")
    op.create_index("trials_failed", "trials", ["job_id", "status", "id"], sqlite_where=failed, postgresql_where=failed)

    # This is today's code, so a later migration that changes the table must take the filling over.
    connection, last = op.get_bind(), 0
    batch = sa.text(f"SELECT id, problem_id, record FROM results WHERE id > :last ORDER BY id LIMIT {_BATCH}")
    while rows := connection.execute(batch, {"last": last}).all():
        add_metrics(connection, [(row.id, row.problem_id, Result.model_validate_json(row.record)) for row in rows])
        last = rows[-1].id
