"""The tables. A change here needs a migration; a test compares the two.

Records are kept whole as JSON. The columns beside them are what queries and constraints need.
"""

from sqlalchemy import (
    BigInteger,
    Boolean,
    CheckConstraint,
    Column,
    Double,
    ForeignKey,
    ForeignKeyConstraint,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    UniqueConstraint,
    text,
)

from warptune.db.core.columns import Id, Json, Moment, SafeText

metadata = MetaData(
    naming_convention={
        "pk": "%(table_name)s_pk",
        "fk": "%(table_name)s_%(column_0_name)s_fk",
        "ck": "%(table_name)s_%(constraint_name)s",
    }
)

_STATES = "state IN ('queued', 'running', 'succeeded', 'failed', 'cancelled')"
_FAILURE_HAS_REASON = "state <> 'failed' OR error IS NOT NULL"
# The upper bound keeps out infinity, and NaN, which PostgreSQL sorts above all numbers.
_REAL_TIME = "time_us > 0 AND time_us < 1e300"
_RUNNING = text("state = 'running'")
FAILED_TRIAL = text("status <> 'ok'")

devices = Table(
    "devices",
    metadata,
    Column("key", SafeText, primary_key=True),
    Column("record", Json, nullable=False),
    Column("ever_attached", Boolean, nullable=False),
    # These two, like the `scheduler` table, hold only while the scheduler's lock is held.
    Column("workers", Integer, nullable=False),
    Column("busy", Integer, nullable=False),
    CheckConstraint("0 <= busy AND busy <= workers", name="busy"),
)

scheduler = Table(
    "scheduler",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("record", Json, nullable=False),
    CheckConstraint("id = 1", name="one_row"),
)

problems = Table(
    "problems",
    metadata,
    Column("id", Id, primary_key=True),
    Column("kernel", SafeText, nullable=False),
    Column("key", SafeText, nullable=False),
    # Digests of the kernel with the problem's key, and with its family's key.
    Column("digest", SafeText, nullable=False),
    Column("family", SafeText, nullable=False),
    Column("fields", Json, nullable=False),
    Column("sizes", Json, nullable=False),
    UniqueConstraint("digest", name="problems_once"),
    sqlite_autoincrement=True,
)

# One row for each field of a problem, for filters. The name and the value are digests.
problem_fields = Table(
    "problem_fields",
    metadata,
    Column("problem_id", Id, ForeignKey("problems.id"), primary_key=True),
    Column("name", SafeText, primary_key=True),
    Column("value", SafeText, nullable=False),
    Index("problem_fields_by_value", "name", "value", "problem_id"),
)

jobs = Table(
    "jobs",
    metadata,
    Column("id", Id, primary_key=True),
    Column("kernel", SafeText, nullable=False),
    Column("device", SafeText, ForeignKey("devices.key"), nullable=False),
    # The request without its kernel, device and problems.
    Column("options", Json, nullable=False),
    Column("state", SafeText, nullable=False),
    Column("error", SafeText),
    # The job with the lowest turn goes next.
    Column("turn", BigInteger, nullable=False),
    Column("idempotency_key", SafeText),
    Column("request_digest", SafeText),
    Column("created_at", Moment, nullable=False),
    Column("started_at", Moment),
    Column("finished_at", Moment),
    CheckConstraint(_STATES, name="state"),
    CheckConstraint(_FAILURE_HAS_REASON, name="reason"),
    CheckConstraint("(state IN ('queued', 'running')) = (finished_at IS NULL)", name="finished"),
    UniqueConstraint("idempotency_key", name="jobs_once"),
    Index("jobs_by_state", "state", "id"),
    Index("jobs_by_kernel", "kernel", "id"),
    Index("jobs_by_turn", "turn"),
    sqlite_autoincrement=True,
)

tasks = Table(
    "tasks",
    metadata,
    Column("id", Id, primary_key=True),
    Column("job_id", Id, ForeignKey("jobs.id"), nullable=False),
    Column("problem_id", Id, ForeignKey("problems.id"), nullable=False),
    Column("device", SafeText, ForeignKey("devices.key"), nullable=False),
    Column("state", SafeText, nullable=False),
    Column("error", SafeText),
    # Counts the starts. Only the latest start may write.
    Column("attempt", Integer, nullable=False, server_default="0"),
    Column("lost_workers", Integer, nullable=False, server_default="0"),
    Column("trials", Integer, nullable=False, server_default="0"),
    Column("failed_trials", Integer, nullable=False, server_default="0"),
    Column("best_time_us", Double),
    CheckConstraint(_STATES, name="state"),
    CheckConstraint(_FAILURE_HAS_REASON, name="reason"),
    UniqueConstraint("job_id", "problem_id", name="tasks_once"),
    Index("tasks_running_once", "problem_id", "device", unique=True, sqlite_where=_RUNNING, postgresql_where=_RUNNING),
    Index("tasks_by_state", "state", "job_id", "id"),
    Index("tasks_by_problem", "problem_id", "device", "id"),
    sqlite_autoincrement=True,
)

trials = Table(
    "trials",
    metadata,
    Column("id", Id, primary_key=True),
    Column("job_id", Id, ForeignKey("jobs.id"), nullable=False),
    Column("task_id", Id, ForeignKey("tasks.id"), nullable=False),
    Column("config_digest", SafeText, nullable=False),
    Column("status", SafeText, nullable=False),
    Column("time_us", Double),
    Column("record", Json, nullable=False),
    CheckConstraint(_REAL_TIME, name="time"),
    UniqueConstraint("task_id", "config_digest", name="trials_once"),
    Index("trials_by_job", "job_id", "id"),
    Index("trials_failed", "job_id", "status", "id", sqlite_where=FAILED_TRIAL, postgresql_where=FAILED_TRIAL),
    sqlite_autoincrement=True,
)

results = Table(
    "results",
    metadata,
    Column("id", Id, primary_key=True),
    Column("task_id", Id, ForeignKey("tasks.id")),
    Column("problem_id", Id, ForeignKey("problems.id"), nullable=False),
    Column("kernel", SafeText, nullable=False),
    Column("family", SafeText, nullable=False),
    Column("device", SafeText, ForeignKey("devices.key"), nullable=False),
    Column("source", SafeText, nullable=False),
    Column("eligible", Boolean, nullable=False),
    Column("time_us", Double, nullable=False),
    Column("measured_at", Moment, nullable=False),
    # Names the measurement, however it arrived.
    Column("digest", SafeText, nullable=False),
    Column("record", Json, nullable=False),
    CheckConstraint(_REAL_TIME, name="time"),
    CheckConstraint("source <> 'bench' OR NOT eligible", name="bench"),
    UniqueConstraint("task_id", name="results_one_for_a_task"),
    UniqueConstraint("id", "eligible", name="results_eligible"),
    Index("results_by_digest", "digest"),
    Index(
        "results_published_once",
        "digest",
        unique=True,
        sqlite_where=text("task_id IS NULL"),
        postgresql_where=text("task_id IS NULL"),
    ),
    Index("results_by_problem", "problem_id", "id"),
    Index("results_by_family", "family", "device", "id"),
    Index("results_by_kernel", "kernel", "device", "id"),
    Index("results_by_device", "device", "id"),
    sqlite_autoincrement=True,
)

winners = Table(
    "winners",
    metadata,
    Column("problem_id", Id, ForeignKey("problems.id"), primary_key=True),
    Column("device", SafeText, ForeignKey("devices.key"), primary_key=True),
    Column("triton", SafeText, primary_key=True),
    Column("fingerprint", SafeText, primary_key=True),
    Column("family", SafeText, nullable=False),
    Column("result_id", Id, nullable=False),
    # What ranks the result, repeated here so that a family's winners are read without their records.
    Column("problem", Json, nullable=False),
    Column("config", Json, nullable=False),
    Column("source", SafeText, nullable=False),
    Column("measured_at", Moment, nullable=False),
    Column("calibration", SafeText),  # JSON
    # Always true: with the foreign key, it keeps ineligible results out.
    Column("eligible", Boolean, nullable=False),
    CheckConstraint("eligible", name="eligible"),
    ForeignKeyConstraint(["result_id", "eligible"], ["results.id", "results.eligible"]),
    UniqueConstraint("result_id", name="winners_once"),
    Index("winners_by_family", "family", "device", "result_id"),
)

wrong_configs = Table(
    "wrong_configs",
    metadata,
    Column("id", Id, primary_key=True),
    Column("problem_id", Id, ForeignKey("problems.id"), nullable=False),
    Column("kernel", SafeText, nullable=False),
    # Digests of the problem's sizes, and of the problem, device, config, Triton version and fingerprint.
    Column("sizes", SafeText, nullable=False),
    Column("digest", SafeText, nullable=False),
    Column("record", Json, nullable=False),
    UniqueConstraint("problem_id", "digest", name="wrong_configs_once"),
    Index("wrong_configs_by_sizes", "kernel", "sizes"),
    sqlite_autoincrement=True,
)

recorded_calls = Table(
    "recorded_calls",
    metadata,
    Column("digest", SafeText, primary_key=True),
    Column("problem_id", Id, ForeignKey("problems.id"), nullable=False),
    Column("stored_at", Moment, nullable=False),
    # Last, as SQLite reads through a row to reach a column.
    Column("archive", LargeBinary, nullable=False),
)

# One narrow row for each result, for the dashboard. A speed is null where it is unknown, and in the interpreter.
result_metrics = Table(
    "figures",
    metadata,
    Column("id", Id, ForeignKey("results.id", ondelete="CASCADE"), primary_key=True, autoincrement=False),
    Column("problem_id", Id, nullable=False),
    *(Column(name, SafeText, nullable=False) for name in ("kernel", "device", "triton", "fingerprint", "source")),
    Column("measured_at", Moment, nullable=False),
    # Whether it timed a config that lookups give, and whether it is the newest such for its problem and device.
    Column("served", Boolean, nullable=False),
    Column("latest", Boolean, nullable=False),
    Column("time_us", Double, nullable=False),
    Column("spread", Double, nullable=False),
    Column("rivals", BigInteger, nullable=False),  # A checksum of the baselines' names.
    # Not every SQLite has logarithms, which a geometric mean needs.
    *(Column(name, Double) for name in ("ratio", "log_ratio", "gain", "tflops", "gigabytes_per_s")),
    # Of the result, its fastest baseline, or the ceilings that were measured with it.
    *(Column(name, Double) for name in ("best_tflops", "best_gigabytes_per_s")),
    Index("figures_by_problem", "device", "problem_id", "measured_at"),
    Index("figures_by_time", "measured_at", "id"),
    Index("figures_by_version", "latest", "kernel", "device", "triton", "fingerprint", "source", "rivals", "log_ratio"),
)

# Running totals of trials and results, so that metrics need no scan.
tallies = Table(
    "tallies",
    metadata,
    Column("subject", SafeText, primary_key=True),
    Column("label", SafeText, primary_key=True),
    Column("total", BigInteger, nullable=False),
)
