import runpy
from pathlib import Path

from sqlalchemy import select

from warptune.db.core import tables
from warptune.service.operations import Operations

seed = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks/seeding.py"))["seed"]


def test_seeded_rows_are_what_the_service_would_store(database_url, tmp_path):
    def stored(operations):
        with operations.database.read() as connection:
            return [
                connection.execute(select(table).order_by(*table.primary_key)).all()
                for table in (
                    tables.problems,
                    tables.problem_fields,
                    tables.results,
                    tables.winners,
                    tables.result_metrics,
                )
            ]

    seed(database_url, 20)
    with Operations(database_url) as seeded, Operations(f"sqlite:///{tmp_path}/copy.db") as copy:
        results = list(seeded.results())[::-1]
        assert all(copy.publish(result, imported=True).stored for result in results)
        assert stored(seeded) == stored(copy)
        assert seeded.publish(results[0].model_copy(update={"time_us": 1.0})).stored


def test_seeded_jobs_hold_their_trials(database_url):
    seed(database_url, 20, 1100)
    with Operations(database_url) as operations:
        jobs = list(operations.jobs())
        assert sum(len(job.results) for job in jobs) == operations.counts().results["tuned"] == 9
        assert sum(len(list(operations.trials(job.id))) for job in jobs) == 1100
        assert sum(operations.counts().trials.values()) == sum(each.trials for job in jobs for each in job.progress)
