"""Measures how busy the scheduler keeps simulated workers that replay recorded spaces at their recorded pace.

python benchmarks/scheduler.py [SPACE.csv.gz]... [--db URL]

The scheduler and the database are real. A worker is busy only while it sleeps for a trial's recorded build and run
time. It is idle while it takes its task, and whenever the scheduler is slow to take a trial or to give the next task.
The measurement runs from the first submission until the last problem starts, after which there is nothing to hand out.
"""

import argparse
import pickle
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from statistics import mean, median

import replayed_kernel

from warptune import Device, Job, Provenance, Result, Trial
from warptune.kernels.core.space import config_key
from warptune.service.operations import Operations
from warptune.service.pools.base import PoolStatus, Slot
from warptune.service.scheduler.modes import scheduling
from warptune.tuner.search.replay import read_recorded
from warptune.tuner.task import Observation, Task

DEVICE = Device(name="Simulated GPU", target="sm_90", sm_count=132)
_PROBLEMS_PER_JOB = 16
_TIMED_RUNS = 7


class SimulatedWorker:
    def __init__(self, spaces: list[list[Observation]], builders: int) -> None:
        self.busy: list[tuple[float, float]] = []
        self.starts: list[tuple[float, int]] = []  # With the number of observations in the task's history.
        self.given: list[Trial] = []
        self._spaces, self._builders = spaces, builders
        self._cancelled = threading.Event()

    def run(self, task: Task) -> Iterator[Trial | Result]:
        self._cancelled.clear()
        pickle.dumps(task)  # As a pipe to a real worker would.
        self.starts.append((time.monotonic(), sum(len(each.observations) for each in task.history)))
        number = int(str(task.problem["number"]))
        space = self._spaces[number % len(self._spaces)]
        passing = next(seen for seen in space if seen.time_us)
        others = random.Random(number).sample([seen for seen in space if seen is not passing], (task.trials or 1) - 1)
        for seen in (passing, *others):
            seconds = (seen.compile_s or 0) / self._builders + _TIMED_RUNS * (seen.time_us or 0) / 1e6
            start = time.monotonic()
            self.busy.append((start, start + seconds))
            self.given.append(Trial(problem=task.problem, **seen.model_dump(include=set(Trial.model_fields))))
            # Oversleeping counts as idle.
            if self._cancelled.wait(start + seconds - time.monotonic()):
                return
            yield self.given[-1]
        best = min((seen for seen in (passing, *others) if seen.time_us), key=lambda seen: seen.time_us or 0)
        origin = Provenance(device=DEVICE, triton="replayed", fingerprint="replayed", measured_at=datetime.now(UTC))
        place = {"kernel": task.kernel, "problem": task.problem, "device": DEVICE.name}
        yield Result(**place, config=best.config, time_us=best.time_us, provenance=origin, source="tuned")

    def cancel(self) -> None:
        self._cancelled.set()


class SimulatedPool:
    def __init__(self, workers: list[SimulatedWorker]) -> None:
        self._slots = [Slot(DEVICE, worker) for worker in workers]

    def status(self) -> PoolStatus:
        return PoolStatus(self._slots)

    def replace(self, slot: Slot) -> None:
        raise AssertionError("a simulated worker is never lost")

    def close(self) -> None:
        for slot in self._slots:
            slot.runner.cancel()


def check_stored_once(operations: Operations, jobs: list[Job], workers: list[SimulatedWorker]) -> int:
    def key(trial: Trial) -> tuple[str, str, float | None]:
        return config_key(trial.problem), config_key(trial.config), trial.time_us

    given = Counter(key(trial) for worker in workers for trial in worker.given)
    stored = Counter(key(trial) for job in jobs for trial in operations.trials(job.id))
    counted = sum(problem.trials for job in jobs for problem in job.progress)
    if errors := [job.error for job in jobs if job.state != "succeeded"]:
        sys.exit(f"a job failed: {errors[0]}")
    if given != stored or max(stored.values()) > 1 or counted != given.total():
        sys.exit(f"{given.total():,} trials were run, {stored.total():,} stored and {counted:,} counted")
    return counted


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("spaces", type=Path, nargs="*", metavar="SPACE", help="otherwise those in benchmarks/spaces")
    parser.add_argument("--db", help="a database that no other process schedules; otherwise a temporary SQLite file")
    parser.add_argument("--workers", type=int, default=64)
    parser.add_argument("--problems", type=int, default=256)
    parser.add_argument("--trials", type=int, default=64, help="for each problem")
    parser.add_argument("--builders", type=int, default=1, help="cores that build for a worker, which quicken its pace")
    arguments = parser.parse_args()
    if arguments.problems < 2 * arguments.workers:
        parser.error("give at least twice as many --problems as --workers")
    paths = arguments.spaces or sorted(Path(__file__).with_name("spaces").glob("*.csv.gz"))
    spaces = [read_recorded(path).observations for path in paths]
    if not all(any(seen.compile_s for seen in space) for space in spaces):
        parser.error("a space has no compile_s, so its pace is unknown")
    values = dict.fromkeys(item for space in spaces for seen in space for item in seen.config.items())
    for name, value in values:
        replayed_kernel.Replayed.choices.setdefault(name, []).append(value)

    workers = [SimulatedWorker(spaces, arguments.builders) for _ in range(arguments.workers)]
    problems = [{"number": number} for number in range(1, arguments.problems + 1)]
    with tempfile.TemporaryDirectory() as folder:
        url = arguments.db or f"sqlite:///{folder}/scheduler.db"
        with scheduling(url, [replayed_kernel.__file__], lambda _: SimulatedPool(workers)) as operations:
            operations.devices()
            operations.best("replayed", problems[0], device=DEVICE.name)  # The imports are no part of it.
            began, cpu_s = time.monotonic(), time.process_time()
            jobs = [
                operations.tune("replayed", problems[at : at + _PROBLEMS_PER_JOB], trials=arguments.trials)
                for at in range(0, len(problems), _PROBLEMS_PER_JOB)
            ]
            jobs = [operations.wait(job.id) for job in jobs]
            cores = (time.process_time() - cpu_s) / (time.monotonic() - began)
            trials = check_stored_once(operations, jobs, workers)

    starts = [start for worker in workers for start in worker.starts]
    end = max(starts)[0]
    spans = [span for worker in workers for span in worker.busy if span[0] < end]
    busy = sum(min(stop, end) - start for start, stop in spans) / (len(workers) * (end - began))
    pace_s = mean(stop - start for start, stop in spans)
    print(f"{len(workers)} workers on {url.partition(':')[0]}, {len(problems)} problems of {arguments.trials} trials")
    print(f"  busy: {busy:.1%} of {end - began:.0f} s (the target is 95%)")
    print(f"  {len(spans) / (end - began):,.0f} trials a second, of {pace_s:.3f} s each; all {trials:,} stored once")
    print(f"  the median task held {median(size for _, size in starts):,.0f} observations of history")
    print(f"  the process used {cores:.2f} of a core")


if __name__ == "__main__":
    main()
