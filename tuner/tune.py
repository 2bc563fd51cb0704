"""The tuner: a task goes in; trials and then a result come out."""

import math
from collections import Counter, deque
from collections.abc import Generator, Iterator

from warptune.errors import InvalidInput
from warptune.kernels.core.admission import admit
from warptune.kernels.core.fingerprint import fingerprint
from warptune.kernels.core.problems import parse_problem, problem_fields
from warptune.kernels.core.space import Space, config_key
from warptune.kernels.lookup.calibration import summarise
from warptune.records import Config, Result, Trial
from warptune.tuner.measure.diagnosis import failed_trial
from warptune.tuner.measure.final_round import decide
from warptune.tuner.pipeline import Pipeline, TrialMaker
from warptune.tuner.process.child import Failure
from warptune.tuner.process.pool import ProcessPool
from warptune.tuner.search.stopping import DEFAULT_INTERPRETER_TRIALS, unbudgeted_trials
from warptune.tuner.search.study import Search
from warptune.tuner.task import Task, TaskFailed


def tune(task: Task, pool: ProcessPool) -> Iterator[Trial | Result]:
    kernel = pool.registry.get(task.kernel)
    pool.registry.check_code(task.kernel, [task.problem], task.code)
    problem = parse_problem(kernel, task.problem)
    admit(kernel, problem, pool.device)
    space = Space(kernel, problem, pool.device, task.only)
    checked = {"problem": problem_fields(problem), "configs": [space.complete(config) for config in task.configs]}
    # The service may have loaded another version of the kernel than this worker has.
    if task.incumbent is None or space.rejects(task.incumbent):
        task = task.model_copy(update={**checked, "incumbent": None, "incumbent_match": "default"})
    else:
        task = task.model_copy(update={**checked, "incumbent": space.upgraded(task.incumbent)})
    trials = list(task.resumed)
    try:
        for trial in _trials(task, pool, space):
            trials.append(trial)
            yield trial
        if not task.has_final_round:
            return
        result = yield from _final_round(task, pool, space, trials)
    finally:
        pool.release()
    if task.mode == "tune":
        try:
            result.calibration = summarise(space, trials)
        except InvalidInput as error:  # The winner was verified and timed all the same.
            result.notes.append(str(error))
    yield result


def _final_round(task: Task, pool: ProcessPool, space: Space, trials: list[Trial]) -> Generator[Trial, None, Result]:
    """A finalist that turns out wrong is reported as a trial, so that lookups come to withhold it."""
    if not any(trial.status == "ok" for trial in trials):
        raise TaskFailed(why_none_passed(trials))
    if task.mode == "tune":
        trials = [trial for trial in trials if trial.config not in task.withheld]
        if not any(trial.status == "ok" for trial in trials):
            raise TaskFailed("each config that passed was found wrong by an earlier job, so it is wrong at times")
    wrong: list[Trial] = []

    def on_wrong(config: Config, failure: Failure) -> None:
        wrong.append(failed_trial(pool.registry, space, config, failure, task.seed))

    try:
        result = decide(task, pool, space, trials, on_wrong)
    except TaskFailed:
        yield from wrong
        raise
    yield from wrong
    return result


def _trials(task: Task, pool: ProcessPool, space: Space) -> Iterator[Trial]:
    def make_trial(config: Config, outcome: float | Failure) -> Trial:
        if isinstance(outcome, Failure):
            return failed_trial(pool.registry, space, config, outcome, task.seed)
        digest = fingerprint(space.kernel, space.problem, config)
        return Trial(problem=task.problem, config=config, status="ok", time_us=outcome, fingerprint=digest)

    if task.mode == "bench":
        return listed_trials(task, pool, task.configs or [task.incumbent or space.default()], make_trial)
    unbudgeted = DEFAULT_INTERPRETER_TRIALS if pool.gpu is None else unbudgeted_trials(task.sampler)
    budget = task.trials or (math.inf if task.seconds else max(unbudgeted, len(task.configs)))
    # A search learns nothing from the trials that are still under way, so a small budget is not spent all at once.
    width = int(min(_width(pool), max(2, budget / 3)))
    # However slow the default is to build, a short search must not end with something worse.
    pipeline = Pipeline(pool, task, Search(space, task), make_trial)
    return pipeline.trials(budget - len(task.resumed), width, [space.default()])


def listed_trials(task: Task, pool: ProcessPool, configs: list[Config], make_trial: TrialMaker) -> Iterator[Trial]:
    return Pipeline(pool, task, _Listed(configs, task.resumed), make_trial).trials(math.inf, _width(pool))


def _width(pool: ProcessPool) -> int:
    return len(pool.builders) + 2 if pool.builders else 1


class _Listed:
    """Proposes each of some configs once."""

    has_converged = False

    def __init__(self, configs: list[Config], done: list[Trial]) -> None:
        seen = {config_key(trial.config) for trial in done}
        self._left = deque(config for key, config in {config_key(c): c for c in configs}.items() if key not in seen)

    def ask(self) -> Config | None:
        return self._left.popleft() if self._left else None

    def tell(self, trial: Trial) -> None:
        return None


def why_none_passed(trials: list[Trial]) -> str:
    if not trials:
        return "no config is legal"
    counts = ", ".join(f"{count} {status}" for status, count in Counter(t.status for t in trials).most_common())
    return f"no config passed ({counts}). The first: {(trials[0].detail or '')[:500]}"
