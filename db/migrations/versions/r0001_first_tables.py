"""The first tables."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None

ID = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def upgrade() -> None:
    op.create_table(
        "devices",
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("record", sa.Text(), nullable=False),
        sa.Column("ever_attached", sa.Boolean(), nullable=False),
        sa.Column("workers", sa.Integer(), nullable=False),
        sa.Column("busy", sa.Integer(), nullable=False),
        sa.CheckConstraint("0 <= busy AND busy <= workers", name=op.f("devices_busy")),
        sa.PrimaryKeyConstraint("key", name=op.f("devices_pk")),
    )
    op.create_table(
        "problems",
        sa.Column("id", ID, nullable=False),
        sa.Column("kernel", sa.Text(), nullable=False),
        sa.Column("key", sa.Text(), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("family", sa.Text(), nullable=False),
        sa.Column("fields", sa.Text(), nullable=False),
        sa.Column("sizes", sa.Text(), nullable=False),
        sa.PrimaryKeyConstraint("id", name=op.f("problems_pk")),
        sa.UniqueConstraint("digest", name="problems_once"),
        sqlite_autoincrement=True,
    )
    op.create_table(
        "scheduler",
        sa.Column("id", sa.Integer(), autoincrement=False, nullable=False),
        sa.Column("record", sa.Text(), nullable=False),
        sa.CheckConstraint("id = 1", name=op.f("scheduler_one_row")),
        sa.PrimaryKeyConstraint("id", name=op.f("scheduler_pk")),
    )
    op.create_table(
        "tallies",
        sa.Column("subject", sa.Text(), nullable=False),
        sa.Column("label", sa.Text(), nullable=False),
        sa.Column("total", sa.BigInteger(), nullable=False),
        sa.PrimaryKeyConstraint("subject", "label", name=op.f("tallies_pk")),
    )
    op.create_table(
        "jobs",
        sa.Column("id", ID, nullable=False),
        sa.Column("kernel", sa.Text(), nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("options", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("turn", sa.BigInteger(), nullable=False),
        sa.Column("idempotency_key", sa.Text(), nullable=True),
        sa.Column("request_digest", sa.Text(), nullable=True),
        sa.Column("created_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("started_at", sa.DateTime(timezone=True), nullable=True),
        sa.Column("finished_at", sa.DateTime(timezone=True), nullable=True),
        sa.CheckConstraint("(state IN ('queued', 'running')) = (finished_at IS NULL)", name=op.f("jobs_finished")),
        sa.CheckConstraint("state <> 'failed' OR error IS NOT NULL", name=op.f("jobs_reason")),
        sa.CheckConstraint(
            "state IN ('queued', 'running', 'succeeded', 'failed', 'cancelled')", name=op.f("jobs_state")
        ),
        sa.ForeignKeyConstraint(["device"], ["devices.key"], name=op.f("jobs_device_fk")),
        sa.PrimaryKeyConstraint("id", name=op.f("jobs_pk")),
        sa.UniqueConstraint("idempotency_key", name="jobs_once"),
        sqlite_autoincrement=True,
    )
    op.create_index("jobs_by_kernel", "jobs", ["kernel", "id"])
    op.create_index("jobs_by_state", "jobs", ["state", "id"])
    op.create_index("jobs_by_turn", "jobs", ["turn"])
    op.create_table(
        "problem_fields",
        sa.Column("problem_id", ID, nullable=False),
        sa.Column("name", sa.Text(), nullable=False),
        sa.Column("value", sa.Text(), nullable=False),
        sa.ForeignKeyConstraint(["problem_id"], ["problems.id"], name=op.f("problem_fields_problem_id_fk")),
        sa.PrimaryKeyConstraint("problem_id", "name", name=op.f("problem_fields_pk")),
    )
    op.create_index("problem_fields_by_value", "problem_fields", ["name", "value", "problem_id"])
    op.create_table(
        "tasks",
        sa.Column("id", ID, nullable=False),
        sa.Column("job_id", ID, nullable=False),
        sa.Column("problem_id", ID, nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("state", sa.Text(), nullable=False),
        sa.Column("error", sa.Text(), nullable=True),
        sa.Column("attempt", sa.Integer(), server_default="0", nullable=False),
        sa.Column("lost_workers", sa.Integer(), server_default="0", nullable=False),
        sa.Column("trials", sa.Integer(), server_default="0", nullable=False),
        sa.Column("failed_trials", sa.Integer(), server_default="0", nullable=False),
        sa.Column("best_time_us", sa.Double(), nullable=True),
        sa.CheckConstraint("state <> 'failed' OR error IS NOT NULL", name=op.f("tasks_reason")),
        sa.CheckConstraint(
            "state IN ('queued', 'running', 'succeeded', 'failed', 'cancelled')", name=op.f("tasks_state")
        ),
        sa.ForeignKeyConstraint(["device"], ["devices.key"], name=op.f("tasks_device_fk")),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("tasks_job_id_fk")),
        sa.ForeignKeyConstraint(["problem_id"], ["problems.id"], name=op.f("tasks_problem_id_fk")),
        sa.PrimaryKeyConstraint("id", name=op.f("tasks_pk")),
        sa.UniqueConstraint("job_id", "problem_id", name="tasks_once"),
        sqlite_autoincrement=True,
    )
    op.create_index("tasks_by_problem", "tasks", ["problem_id", "device", "id"])
    op.create_index("tasks_by_state", "tasks", ["state", "job_id", "id"])
    op.create_index(
        "tasks_running_once",
        "tasks",
        ["problem_id", "device"],
        unique=True,
        sqlite_where=sa.text("state = 'running'"),
        postgresql_where=sa.text("state = 'running'"),
    )
    op.create_table(
        "results",
        sa.Column("id", ID, nullable=False),
        sa.Column("task_id", ID, nullable=True),
        sa.Column("problem_id", ID, nullable=False),
        sa.Column("kernel", sa.Text(), nullable=False),
        sa.Column("family", sa.Text(), nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("eligible", sa.Boolean(), nullable=False),
        sa.Column("time_us", sa.Double(), nullable=False),
        sa.Column("measured_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("digest", sa.Text(), nullable=False),
        sa.Column("record", sa.Text(), nullable=False),
        sa.CheckConstraint("source <> 'bench' OR NOT eligible", name=op.f("results_bench")),
        sa.CheckConstraint("time_us > 0 AND time_us < 1e300", name=op.f("results_time")),
        sa.ForeignKeyConstraint(["device"], ["devices.key"], name=op.f("results_device_fk")),
        sa.ForeignKeyConstraint(["problem_id"], ["problems.id"], name=op.f("results_problem_id_fk")),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name=op.f("results_task_id_fk")),
        sa.PrimaryKeyConstraint("id", name=op.f("results_pk")),
        sa.UniqueConstraint("id", "eligible", name="results_eligible"),
        sa.UniqueConstraint("task_id", name="results_one_for_a_task"),
        sqlite_autoincrement=True,
    )
    op.create_index("results_by_device", "results", ["device", "id"])
    op.create_index("results_by_digest", "results", ["digest"])
    op.create_index("results_by_family", "results", ["family", "device", "id"])
    op.create_index("results_by_kernel", "results", ["kernel", "device", "id"])
    op.create_index("results_by_problem", "results", ["problem_id", "id"])
    op.create_index(
        "results_published_once",
        "results",
        ["digest"],
        unique=True,
        sqlite_where=sa.text("task_id IS NULL"),
        postgresql_where=sa.text("task_id IS NULL"),
    )
    op.create_table(
        "trials",
        sa.Column("id", ID, nullable=False),
        sa.Column("job_id", ID, nullable=False),
        sa.Column("task_id", ID, nullable=False),
        sa.Column("config_digest", sa.Text(), nullable=False),
        sa.Column("status", sa.Text(), nullable=False),
        sa.Column("time_us", sa.Double(), nullable=True),
        sa.Column("record", sa.Text(), nullable=False),
        sa.CheckConstraint("time_us > 0 AND time_us < 1e300", name=op.f("trials_time")),
        sa.ForeignKeyConstraint(["job_id"], ["jobs.id"], name=op.f("trials_job_id_fk")),
        sa.ForeignKeyConstraint(["task_id"], ["tasks.id"], name=op.f("trials_task_id_fk")),
        sa.PrimaryKeyConstraint("id", name=op.f("trials_pk")),
        sa.UniqueConstraint("task_id", "config_digest", name="trials_once"),
        sqlite_autoincrement=True,
    )
    op.create_index("trials_by_job", "trials", ["job_id", "id"])
    op.create_table(
        "winners",
        sa.Column("problem_id", ID, nullable=False),
        sa.Column("device", sa.Text(), nullable=False),
        sa.Column("triton", sa.Text(), nullable=False),
        sa.Column("fingerprint", sa.Text(), nullable=False),
        sa.Column("family", sa.Text(), nullable=False),
        sa.Column("result_id", ID, nullable=False),
        sa.Column("problem", sa.Text(), nullable=False),
        sa.Column("config", sa.Text(), nullable=False),
        sa.Column("source", sa.Text(), nullable=False),
        sa.Column("measured_at", sa.DateTime(timezone=True), nullable=False),
        sa.Column("eligible", sa.Boolean(), nullable=False),
        sa.CheckConstraint("eligible", name=op.f("winners_eligible")),
        sa.ForeignKeyConstraint(["device"], ["devices.key"], name=op.f("winners_device_fk")),
        sa.ForeignKeyConstraint(["problem_id"], ["problems.id"], name=op.f("winners_problem_id_fk")),
        sa.ForeignKeyConstraint(
            ["result_id", "eligible"], ["results.id", "results.eligible"], name=op.f("winners_result_id_fk")
        ),
        sa.PrimaryKeyConstraint("problem_id", "device", "triton", "fingerprint", name=op.f("winners_pk")),
        sa.UniqueConstraint("result_id", name="winners_once"),
    )
    op.create_index("winners_by_family", "winners", ["family", "device", "result_id"])
