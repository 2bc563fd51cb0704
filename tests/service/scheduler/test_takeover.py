"""Several processes on one PostgreSQL."""

import threading

from sqlalchemy import select, update
from support.cases.stored import eventually
from support.services.command import Command
from support.services.scripted_pool import TINY, scripted

from warptune.db.core import schema
from warptune.db.core.database import Database
from warptune.db.core.tables import metadata
from warptune.db.scheduling.lock import scheduler_lock
from warptune.service.scheduler.modes import serving


def contents(database):
    with database.read() as connection:
        tables = (schema.version, *metadata.sorted_tables)
        return {table.name: connection.execute(select(table)).all() for table in tables}


def test_a_scheduler_that_lost_its_lock_in_mid_round_writes_nothing_beside_its_successor(postgres):
    url = postgres.new_database()
    with scripted(url) as (old, pool):
        old.tune("tiny", [{"n": 8}])
        script = pool.next()
        # It has just found the lock to be its own, and goes on to hand out work.
        paused, resumed, status = threading.Event(), threading.Event(), pool.status
        pool.status = lambda: (paused.set(), resumed.wait(), status())[-1]
        try:
            assert paused.wait(60)
            postgres.stop("immediate")
            postgres.start()
            successor = scheduler_lock(Database(url))
            assert successor.acquire()
            pool.slots.append(pool._slot(script.device))
            old.tune("tiny", [{"n": 16}], device=script.device.name)
            before = contents(old.database)
            script.trial(1)
            eventually(lambda: "lost the scheduler's lock" in (old.scheduler.stalled or ""))
        finally:
            resumed.set()
        eventually(lambda: not old.scheduler.leading)
    assert contents(old.database) == before
    successor.release()


def test_replicas_never_schedule_and_see_what_the_scheduler_stores(postgres):
    url = postgres.new_database()
    with serving(url, TINY, workers=False) as first, serving(url, TINY, workers=False) as second:
        assert not first.is_scheduled()
        with scripted(url) as (_, pool):
            job = first.tune("tiny", [{"n": 8}])
            pool.next().finish()
            assert second.wait(job.id, 60).state == "succeeded"
            queued = second.tune("tiny", [{"n": 16}])
        assert "no scheduler is running" in first.job(queued.id).waiting


def test_a_newer_database_stops_a_running_scheduler_and_any_start_and_keeps_every_row(postgres, tmp_path):
    url = postgres.new_database()
    with scripted(url) as (old, pool):
        old.tune("tiny", [{"n": 8}])
        pool.next()
        eventually(lambda: old.devices()[0].busy)
        with old.database.write() as connection:
            connection.execute(update(schema.version).values(version_num="9999"))
        before = contents(old.database)
        eventually(lambda: "a newer warptune has upgraded" in (old.scheduler.stalled or ""))
        assert not old.is_scheduled()
    assert "newer warptune" in Command(tmp_path)("serve", "--port=0", f"--db={url}", status=2).stderr
    assert contents(old.database) == before
