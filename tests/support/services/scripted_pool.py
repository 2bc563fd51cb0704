"""A pool whose workers do what a test tells them, so that the order of events is the test's to choose."""

import queue
from contextlib import contextmanager
from pathlib import Path

from support.cases.stored import CARD, eventually, result_for

from warptune import Trial
from warptune.service.pools.base import PoolStatus, Slot
from warptune.service.scheduler.modes import scheduling

TINY = [str(Path(__file__).parents[1] / "kernels/tiny.py")]


class Script:
    """One task on one worker."""

    def __init__(self, task, device):
        self.task, self.device = task, device
        self.steps = queue.Queue()
        self.ended = False

    def trial(self, block):
        config = {"block": block, "unroll": 1}
        self.steps.put(Trial(problem=self.task.problem, config=config, status="ok", time_us=block))

    def finish(self, block=1, **fields):
        self.trial(block)
        config = {"block": block, "unroll": 1}
        self.steps.put(result_for(self.task.problem, config, device=self.device, **{"source": "tuned", **fields}))
        self.stop()

    def stop(self, error=None):
        self.steps.put(error)
        eventually(lambda: self.ended)


class ScriptedWorker:
    def __init__(self, device, started):
        self._device, self._started, self._script = device, started, None

    def run(self, task):
        script = self._script = Script(task, self._device)
        self._started.put(script)
        try:
            while (step := script.steps.get()) is not None:
                if isinstance(step, Exception):
                    raise step
                yield step
        finally:
            script.ended = True

    def cancel(self):
        if self._script:
            self._script.steps.put(None)


class ScriptedPool:
    def __init__(self, devices):
        self.started = queue.Queue()
        self.slots = [self._slot(device) for device in devices]
        self.starting, self.fault = False, None

    def next(self):
        """The next task that a worker is given."""
        return self.started.get(timeout=60)

    def status(self):
        return PoolStatus([] if self.starting else list(self.slots), self.starting, self.fault)

    def replace(self, slot):
        self.slots[self.slots.index(slot)] = self._slot(slot.device)

    def close(self):
        for slot in self.slots:
            slot.runner.cancel()

    def _slot(self, device):
        return Slot(device, ScriptedWorker(device, self.started))


@contextmanager
def scripted(database_url, devices=(CARD,), kernels=TINY, **options):
    pool = ScriptedPool(devices)
    with scheduling(database_url, kernels, lambda on_change: pool, **options) as operations:
        yield operations, pool
