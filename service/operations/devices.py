"""Which device a request means, and why a job waits."""

import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from warptune.db.core.database import Database
from warptune.db.devices import Inventory, read_inventory, replace_device
from warptune.db.scheduling.queue import read_queue
from warptune.errors import InvalidInput, NotFound, Unavailable, unknown_name
from warptune.records import INTERPRETER, Device, DeviceInfo, Job, device_key
from warptune.service.operations.validation import validating, within

if TYPE_CHECKING:
    from warptune.service.scheduler import Scheduler

# A server says why within a request's usual timeout. A command with no server has nothing better to do than wait.
_SERVER_PATIENCE_S = 20.0
_COMMAND_PATIENCE_S = 300.0
_POLL_S = 0.02


def settled_inventory(
    database: Database, scheduler: "Scheduler | None", enough: Callable[[Inventory], bool] = lambda _: False
) -> Inventory:
    """Waits while workers are starting, unless what is there already is `enough`."""
    deadline = time.monotonic() + (_COMMAND_PATIENCE_S if scheduler and scheduler.own_jobs_only else _SERVER_PATIENCE_S)
    while True:
        inventory = read_inventory(database)
        # With the lock free, this process's scheduler is about to take it.
        starting = inventory.scheduler.starting if inventory.scheduler else scheduler is not None
        if not starting or enough(inventory) or time.monotonic() > deadline:
            return inventory
        time.sleep(_POLL_S)


def device_for_job(database: Database, scheduler: "Scheduler | None", name: str | None) -> Device:
    inventory = settled_inventory(database, scheduler, lambda seen: bool(name and _workers(seen, name)))
    alone = scheduler is not None and scheduler.own_jobs_only and scheduler.leading
    if name and (device := inventory.find(name)) and (device.workers or not alone):
        return _plain(device)
    # While its scheduler restarts, a service still takes jobs for the one device that it has had.
    former = [] if alone else inventory.once_attached
    if not name and (candidates := inventory.attached or former):
        return _only(candidates, "attached")
    if not inventory.attached and inventory.scheduler:
        raise Unavailable(f"no device is attached: {inventory.scheduler.fault or 'the workers are still starting'}")
    if not name:
        raise InvalidInput(
            "no device is attached, as no scheduler is running on this database. Start `warptune serve` on a machine "
            f"with the device, or name a known one. Known: {_names(inventory.devices)}.",
            "device",
        )
    if inventory.find(name):
        raise InvalidInput(f"{name} is not attached to this machine. Attached: {_names(inventory.attached)}.", "device")
    raise NotFound(unknown_name("device", name, (known.name for known in inventory.devices)), "device")


def device_for_lookup(database: Database, scheduler: "Scheduler | None", name: str | None) -> Device:
    from warptune.kernels.core.targets import TARGETS, nominal_device

    target = next((target for target in TARGETS if name and device_key(target) == device_key(name)), None)
    inventory = settled_inventory(
        database, scheduler, lambda seen: bool(target or (seen.find(name) if name else seen.attached))
    )
    if name:
        if device := inventory.find(name):
            return _plain(device)
        if target:
            return nominal_device(target)
        message = unknown_name("device", name, (known.name for known in inventory.devices))
        raise NotFound(f"{message} A target will do too: {', '.join(TARGETS)}.", "device")
    if not inventory.devices:
        raise InvalidInput(f"no device is known yet. Give a target as the device: {', '.join(TARGETS)}.", "device")
    if inventory.attached:
        return _only(inventory.attached, "attached")
    # One of the user's own goes before those that only shipped or imported results name.
    return _only(inventory.once_attached or inventory.devices, "known")


def correct_device(database: Database, given: Device) -> Device:
    """Replaces a known device's description, and keeps its name and results."""
    with validating():
        device = Device.model_validate(given.model_dump(warnings=False))
    inventory = read_inventory(database)
    if (known := inventory.find(device.name)) is None:
        raise NotFound(unknown_name("device", device.name, (each.name for each in inventory.devices)), "name")
    device.name = known.name
    check_description(device, "device")
    if not replace_device(database, device):
        raise InvalidInput(f"{known.name} is attached, and what its workers say of it stands.", "name")
    return device


def check_description(device: Device, place: str) -> None:
    """For a device that no worker of ours vouches for."""
    from warptune.kernels.core.targets import INTERPRETER_DEVICE, TARGETS, target_of

    with within(place):
        target_of(device)
    interpreted = device.target == INTERPRETER_DEVICE.target
    if interpreted != (device_key(device.name) == INTERPRETER):
        raise InvalidInput(
            f"{device.name!r} cannot have the target {device.target!r}: the interpreter's results go under "
            f"{INTERPRETER}, and no others do",
            f"{place}.target",
        )
    # A lookup may give a target as its device, and must not get another architecture's configs for it.
    if any(device_key(target) == device_key(device.name) for target in TARGETS if target != device.target):
        raise InvalidInput(
            f"{device.name} is a target's name, so it cannot have the target {device.target}", f"{place}.name"
        )


def with_waiting(database: Database, scheduler: "Scheduler | None", jobs: list[Job]) -> list[Job]:
    """Says of each unfinished job that makes no headway why that is."""
    if unfinished := [job for job in jobs if not job.finished]:
        inventory, ahead = read_inventory(database), read_queue(database).problems_ahead()
        # A scheduler that cannot write may not be able to say so in the database either.
        source = scheduler if scheduler and (scheduler.leading or not inventory.scheduler) else inventory.scheduler
        stalled = source.stalled if source else None
        for job in unfinished:
            if stalled:
                job.waiting = f"the scheduler keeps trying, as {stalled}"
            elif inventory.scheduler is None or all(problem.state != "running" for problem in job.progress):
                # A command's scheduler announces its new job a moment after it was queued.
                is_ours = scheduler is not None and scheduler.leading and scheduler.runs(job.id)
                job.waiting = _why_waiting(job, inventory, ahead.get(job.id, 0), is_ours)
    return jobs


def _why_waiting(job: Job, inventory: Inventory, ahead: int, is_ours: bool) -> str:
    status = inventory.scheduler
    if status is None:
        return "no scheduler is running on this database: start `warptune serve`"
    if not _workers(inventory, job.device):
        if status.starting:
            return "the workers are starting"
        others = f"attached are {_names(inventory.attached)}" if inventory.attached or not status.fault else None
        return f"no worker for {job.device}: {'; '.join(filter(None, [others, status.fault]))}"
    if not is_ours and status.own_jobs is not None and job.id not in status.own_jobs:
        return "a `warptune tune` or `bench` command is this database's scheduler, and runs only its own jobs"
    return f"{ahead} problem{'s' * (ahead > 1)} ahead on {job.device}" if ahead else f"next on {job.device}"


def _workers(inventory: Inventory, name: str) -> int:
    return device.workers if (device := inventory.find(name)) else 0


def _only(devices: Sequence[DeviceInfo], how: str) -> Device:
    if len(devices) > 1:
        raise InvalidInput(f"name a device, as several are {how}: {_names(devices)}.", "device")
    return _plain(devices[0])


def _plain(device: DeviceInfo) -> Device:
    return Device.model_validate(device.model_dump())


def _names(devices: Sequence[DeviceInfo]) -> str:
    return ", ".join(device.name for device in devices) or "none"
