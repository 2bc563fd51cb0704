"""Verifies every implementation that the attached devices can run."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import NamedTuple

from warptune.errors import InvalidInput
from warptune.records import Device, Trial
from warptune.tuner.process import platform
from warptune.tuner.process.worker import Worker
from warptune.tuner.task import Task


class Check(NamedTuple):
    device: str
    kernel: str
    implementation: str
    trial: Trial


def selftest(sources: Sequence[str]) -> Iterator[Check]:
    """On one GPU of each kind."""
    platform.require_triton()
    tested: set[str] = set()
    gpu, gpu_count = 0, 1
    while gpu < gpu_count:
        with closing(Worker(sources, gpu)) as worker:
            from warptune.kernels.core.space import implementation_of

            info = worker.ready()
            for task in _tasks(sources, info.device) if info.device.name not in tested else ():
                for trial in verified(worker, task):
                    yield Check(info.device.name, task.kernel, implementation_of(trial.config), trial)
        tested.add(info.device.name)
        gpu, gpu_count = gpu + 1, info.gpu_count


def verified(worker: Worker, task: Task) -> Iterator[Trial]:
    """The trial of each of a bench task's configs, without the final round that would follow."""
    with closing(worker.run(task.model_copy(update={"has_final_round": False}))) as events:
        yield from (event for event in events if isinstance(event, Trial))


def _tasks(sources: Sequence[str], device: Device) -> Iterator[Task]:
    """Every value of every parameter on a kernel's first problem, and each implementation on the others."""
    from warptune.kernels.core.coverage import covering_configs
    from warptune.kernels.core.describe import sample_problem
    from warptune.kernels.core.problems import parse_problem, problem_fields, suites
    from warptune.kernels.core.registry import Registry
    from warptune.kernels.core.space import Space

    for kernel in Registry(sources):
        listed = [parse_problem(kernel, fields) for fields in suites(kernel).get("selftest", [])]
        for place, problem in enumerate(listed or [sample_problem(kernel)]):
            if problem is None:
                raise InvalidInput(f"{kernel.name} needs a suite named 'selftest': no valid problem could be guessed")
            if configs := covering_configs(Space(kernel, problem, device), every_value=place == 0):
                yield Task(kernel=kernel.name, problem=problem_fields(problem), mode="bench", configs=configs)
