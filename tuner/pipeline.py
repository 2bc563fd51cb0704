"""Keeps the cores building and the GPU timing, until the configs or the budget run out."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from warptune.records import Config, Trial
from warptune.tuner.compile import Build
from warptune.tuner.process.child import Child, Failure
from warptune.tuner.process.pool import ProcessPool
from warptune.tuner.task import Task

# A time budget waits for one good trial, so that even a short one gives a result, but only through this many failures.
PATIENCE = 64
# Makes a config's trial, from its time or its failure.
TrialMaker = Callable[[Config, float | Failure], Trial]


class Proposer(Protocol):
    def ask(self) -> Config | None:
        """The next config to try, or None if there is none for now."""

    def tell(self, trial: Trial) -> None: ...

    @property
    def has_converged(self) -> bool:
        """Whether what is under way is not worth waiting for."""


class Deadlines:
    """A build and a run each get their own time."""

    def __init__(self, task: Task, pool: ProcessPool) -> None:
        self.build_s = task.trial_timeout_s or 120.0
        self.run_s = task.trial_timeout_s or (60.0 if pool.gpu is None else 20.0)
        # For a run in which the GPU's process may have to compile.
        self.unbuilt_run_s = self.run_s if pool.gpu is None else self.build_s + self.run_s


class Pipeline:
    def __init__(self, pool: ProcessPool, task: Task, proposer: Proposer, make_trial: TrialMaker) -> None:
        self._pool, self._task, self._proposer, self._make_trial = pool, task, proposer, make_trial
        self._deadlines = Deadlines(task, pool)
        self._started = time.monotonic() - max((trial.elapsed_s for trial in task.resumed), default=0.0)
        self._in_child: dict[Child, tuple[Config, Build | None]] = {}
        self._built: deque[tuple[Config, Build | None]] = deque()
        self._best_us = min((trial.time_us for trial in task.resumed if trial.time_us), default=None)
        self._ended = len(task.resumed)

    def trials(self, most: float, width: int, awaited: Sequence[Config] = ()) -> Iterator[Trial]:
        """Up to `most` new trials, with up to `width` configs under way at a time.

        The time budget does not cut short a config in `awaited`.
        """
        pool, asked, converged = self._pool, 0, False
        while True:
            waiting = self._best_us is None and self._ended < PATIENCE
            until = math.inf if waiting else self._started + (self._task.seconds or math.inf)
            converged = converged or self._proposer.has_converged  # for good, as what was under way is then dropped
            out_of_time = converged or time.monotonic() >= until
            if out_of_time:
                self._drop_builds(awaited)
            self._feed_runner()
            while not out_of_time and asked < most and len(self._in_child) + len(self._built) < width and self._begin():
                asked += 1
                self._feed_runner()
            if not self._in_child and not self._built:
                return
            child = pool.next_reply(math.inf if out_of_time else until)
            if child is not None and (trial := self._collect(child)) is not None:
                self._ended += 1
                self._feed_runner()
                self._proposer.tell(trial)
                yield trial

    def _begin(self) -> bool:
        idle = self._pool.idle_builder()
        if (self._pool.builders and idle is None) or (config := self._proposer.ask()) is None:
            return False
        if idle is None:
            self._built.append((config, None))
        else:
            idle.send(self._deadlines.build_s, "build", self._task.kernel, self._task.problem, config)
            self._in_child[idle] = config, None
        return True

    def _feed_runner(self) -> None:
        waiting = self._built or self._in_child
        if waiting and self._pool.runner_ready(self._task) and self._built:
            config, build = self._in_child[self._pool.runner] = self._built.popleft()
            allowed_s = self._deadlines.run_s if build else self._deadlines.unbuilt_run_s
            self._pool.runner.send(allowed_s, "trial", config, self._best_us)

    def _drop_builds(self, awaited: Sequence[Config]) -> None:
        self._built = deque(entry for entry in self._built if entry[0] in awaited)
        for builder in self._pool.builders:
            if builder in self._in_child and self._in_child[builder][0] not in awaited:
                del self._in_child[builder]
                self._pool.drop_build(builder)

    def _collect(self, child: Child) -> Trial | None:
        config, build = self._in_child.pop(child)
        try:
            if child is not self._pool.runner:
                self._built.append((config, child.receive()))
                return None
            time_us = child.receive()
        except Failure as failure:
            outcome = self._make_trial(config, failure)
        else:
            outcome = self._make_trial(config, time_us)
            self._best_us = min(time_us, self._best_us or time_us)
        if build:
            outcome.compile_s, outcome.resources = build.compile_s, build.resources
        outcome.elapsed_s = time.monotonic() - self._started
        return outcome
