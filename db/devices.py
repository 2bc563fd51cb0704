"""The inventory of devices and their workers, and the scheduler's status as other processes see it."""

from collections.abc import Sequence
from dataclasses import dataclass

from sqlalchemy import Connection, select, update

from warptune.db.core.database import Database, upsert
from warptune.db.core.records import parse_or_skip, record_text
from warptune.db.core.tables import devices, scheduler
from warptune.db.scheduling.lock import scheduler_lock
from warptune.records import Device, DeviceInfo, Record, device_key


class SchedulerStatus(Record):
    starting: bool = True
    own_jobs: list[int] | None = None  # The only jobs that it runs; None for all.
    fault: str | None = None  # Why a worker could not start.
    stalled: str | None = None  # Why its writes fail.


@dataclass(frozen=True)
class Inventory:
    scheduler: SchedulerStatus | None  # None while no process holds the lock.
    devices: list[DeviceInfo]  # Attached ones first.
    ever_attached: frozenset[str]  # Keys.

    @property
    def attached(self) -> list[DeviceInfo]:
        return [device for device in self.devices if device.workers]

    @property
    def once_attached(self) -> list[DeviceInfo]:
        return [device for device in self.devices if device_key(device.name) in self.ever_attached]

    def find(self, name: str) -> DeviceInfo | None:
        return next((device for device in self.devices if device_key(device.name) == device_key(name)), None)


def read_inventory(database: Database) -> Inventory:
    """A killed scheduler leaves its rows behind, so they count only while the lock is held."""
    with database.read() as connection:
        held = scheduler_lock(database).is_held(connection)
        record = (connection.scalar(select(scheduler.c.record)) or {}) if held else {}
        rows = connection.execute(
            select(*devices.c["key", "ever_attached", "workers", "busy"], record_text(devices))
        ).all()
        status, nodes = SchedulerStatus.model_validate(record) if held else None, record.get("nodes", {})
        known = [
            DeviceInfo(**dict(device), workers=row.workers * held, busy=row.busy * held, nodes=nodes.get(row.key, []))
            for row in rows
            if (device := parse_or_skip(Device, row.record, row.key))
        ]
    known.sort(key=lambda device: (not device.workers, device_key(device.name)))
    return Inventory(status, known, frozenset(row.key for row in rows if row.ever_attached))


def announce(database: Database, status: SchedulerStatus, attached: Sequence[DeviceInfo]) -> None:
    """For the holder of the lock. What a worker says of its device replaces any earlier record."""
    nodes = {device_key(device.name): [node.model_dump() for node in device.nodes] for device in attached}
    record = {"record": {**status.model_dump(), "nodes": nodes}}
    with database.write() as connection:
        connection.execute(
            upsert(connection, scheduler)
            .values(id=1, **record)
            .on_conflict_do_update(index_elements=["id"], set_=record)
        )
        connection.execute(update(devices).where(devices.c.workers > 0).values(workers=0, busy=0))
        for device in attached:
            row = {"record": _record(device), "ever_attached": True, "workers": device.workers, "busy": device.busy}
            insert = upsert(connection, devices).values(key=device_key(device.name), **row)
            connection.execute(insert.on_conflict_do_update(index_elements=["key"], set_=row))


def remember_device(connection: Connection, device: Device) -> str:
    """Adds a device unless it is known, and returns its name as first spelled."""
    key = device_key(device.name)
    row = {"key": key, "record": _record(device), "ever_attached": False, "workers": 0, "busy": 0}
    connection.execute(upsert(connection, devices).values(row).on_conflict_do_nothing())
    stored = connection.execute(select(record_text(devices)).where(devices.c.key == key)).scalar_one()
    if (known := parse_or_skip(Device, stored, key)) is None:
        connection.execute(update(devices).where(devices.c.key == key).values(record=row["record"]))
    return (known or device).name


def replace_device(database: Database, device: Device) -> bool:
    """False while it has workers, whose description stands."""
    with database.write() as connection:
        replace = update(devices).where(devices.c.key == device_key(device.name)).values(record=_record(device))
        if scheduler_lock(database).is_held(connection):
            replace = replace.where(devices.c.workers == 0)
        return connection.execute(replace).rowcount == 1


def _record(device: Device) -> dict[str, object]:
    return device.model_dump(include=set(Device.model_fields))
