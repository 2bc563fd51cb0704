import threading
from contextlib import ExitStack

import pytest
from support.cases.stored import CARD, eventually, python_process

from warptune import DeviceInfo, Unavailable
from warptune.db.core.database import Database
from warptune.db.devices import SchedulerStatus, announce, read_inventory, remember_device
from warptune.db.scheduling.lock import scheduler_lock

HOLDER = """
import sys
from warptune.db.core.database import Database
from warptune.db.scheduling.lock import scheduler_lock
lock = scheduler_lock(Database(sys.argv[1]))
print(lock.acquire(), flush=True)
input()
"""


def test_one_holder_at_a_time(database):
    first, second = scheduler_lock(database), scheduler_lock(database)
    assert first.acquire()
    assert not second.acquire()
    assert (first.is_ours(), second.is_ours()) == (True, False)
    first.release()
    assert second.acquire()
    second.release()


def test_a_killed_holder_frees_the_lock_and_its_devices_are_detached(database, database_url):
    with python_process(HOLDER, database_url) as holder:
        assert holder.stdout.readline() == "True\n"
        announce(database, SchedulerStatus(starting=False), [DeviceInfo(**CARD.model_dump(), workers=2, busy=1)])
        assert [(device.workers, device.busy) for device in read_inventory(database).devices] == [(2, 1)]
        assert not scheduler_lock(database).acquire()
    eventually(lambda: read_inventory(database).scheduler is None)
    assert [(device.name, device.workers, device.busy) for device in read_inventory(database).devices] == [
        (CARD.name, 0, 0)
    ]
    successor = scheduler_lock(database)
    assert successor.acquire()
    successor.release()


def test_onlookers_do_not_pass_for_a_scheduler(database):
    lock, seen = scheduler_lock(database), []
    assert lock.acquire()
    lock.release()

    def look():
        seen.extend(read_inventory(database).scheduler for _ in range(50))

    onlookers = [threading.Thread(target=look) for _ in range(4)]
    for onlooker in onlookers:
        onlooker.start()
    for onlooker in onlookers:
        onlooker.join()
    assert seen == [None] * 200


def test_a_linked_file_shares_the_lock_and_a_deleted_lock_is_lost(tmp_path):
    lock = scheduler_lock(Database(f"sqlite:///{tmp_path}/a.db"))
    (tmp_path / "link.db").symlink_to("a.db")
    assert lock.acquire()
    assert not scheduler_lock(Database(f"sqlite:///{tmp_path}/link.db")).acquire()
    (tmp_path / "a.db-scheduler").unlink()
    assert not lock.is_ours()
    lock.release()


def test_each_database_of_a_server_has_its_own_lock(postgres):
    locks = [scheduler_lock(Database(postgres.new_database())) for _ in range(2)]
    assert [lock.acquire() for lock in locks] == [True, True]
    for lock in locks:
        lock.release()


def guarded_write(database, lock, name):
    with database.write() as connection:
        lock.guard(connection)
        remember_device(connection, CARD.model_copy(update={"name": name}))


def written(database):
    return [device.name for device in read_inventory(database).devices]


def test_only_the_holder_may_write(database):
    first, second = scheduler_lock(database), scheduler_lock(database)
    assert first.acquire()
    guarded_write(database, first, "by the holder")
    first.release()
    assert second.acquire()
    with pytest.raises(Unavailable, match="lock"):
        guarded_write(database, first, "by its predecessor")
    second.release()
    assert written(database) == ["by the holder"]


def test_a_holder_that_missed_a_restart_cannot_write(postgres):
    database = Database(postgres.new_database())
    old, new = scheduler_lock(database), scheduler_lock(database)
    assert old.acquire()
    postgres.stop()
    postgres.start()
    with pytest.raises(Unavailable, match="lost the scheduler's lock"):
        guarded_write(database, old, "with no holder")
    assert new.acquire()
    with pytest.raises(Unavailable, match="lost the scheduler's lock"):
        guarded_write(database, old, "beside the successor")
    guarded_write(database, new, "by the successor")
    assert written(database) == ["by the successor"]
    old.release()
    assert new.is_ours()
    new.release()


def test_a_write_in_flight_neither_outlives_its_holder_nor_blocks_the_next(postgres):
    database = Database(postgres.new_database())
    old, new = scheduler_lock(database), scheduler_lock(database)
    assert old.acquire()
    frozen = ExitStack()
    connection = frozen.enter_context(database.write())
    old.guard(connection)
    remember_device(connection, CARD)
    old.release()
    assert new.acquire()
    with pytest.raises(Unavailable):
        frozen.close()
    new.release()
    assert written(database) == []
