"""The runner: the child that owns the GPU, holds one problem's tensors, and verifies and times configs on them."""

import os
import statistics
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
import triton

from warptune.errors import InvalidInput
from warptune.kernels.core.faults import kernel_code
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.registry import Registry
from warptune.kernels.core.space import config_key, implementation_of
from warptune.records import Ceilings, Config, Device, Problem
from warptune.tuner.measure.diagnosis import failure_of
from warptune.tuner.measure.nvml import disturbances
from warptune.tuner.measure.roofline import measured_ceilings
from warptune.tuner.measure.timer import GpuTimer, InterpreterTimer
from warptune.tuner.measure.verify import Candidate, Verifier
from warptune.tuner.task import TaskFailed

# A config, or a baseline's name.
Entrant = Config | str

_SINGLE_SAMPLE_ABOVE = 1.25  # times the best so far: one sample is enough
_SAMPLING_US = 6_000


class Runner:
    def __init__(self, registry: Registry, device: Device, gpu: int | None) -> None:
        # A baseline's torch.compile would otherwise move this process to a cache that the builders do not fill.
        os.environ.setdefault("TRITON_CACHE_DIR", triton.knobs.cache.dir)
        self._registry, self._device = registry, device
        self._torch_device = torch.device("cpu") if gpu is None else torch.device("cuda", gpu)
        if gpu is not None:
            torch.cuda.set_device(gpu)
        self._timer = InterpreterTimer() if gpu is None else GpuTimer()
        self._verifier: Verifier | None = None
        self._baselines: Mapping[str, Callable[[], object]] | None = None
        self._candidates: dict[str, Candidate] = {}
        self._interpreted: set[str] = set()
        self._ceilings: Ceilings | None = None

    def warm_up(self) -> None:
        """Does the slow parts of a first launch, while there is nothing to time yet."""
        if self._torch_device.type == "cuda":
            from triton.runtime import driver

            driver.active.get_current_target()
            for dtype in (torch.float32, torch.bfloat16):
                square = torch.ones((64, 64), dtype=dtype, device=self._torch_device)
                square @ square

    def load(self, kernel_name: str, fields: Problem, seed: int, for_result: bool = False) -> None:
        self._forget()
        self._kernel = self._registry.get(kernel_name)
        self._problem = parse_problem(self._kernel, fields)
        try:
            self._verifier = Verifier(self._kernel, self._problem, self._device, self._torch_device, seed)
        except (InvalidInput, torch.OutOfMemoryError) as error:
            if isinstance(cause := error.__cause__ or error, torch.OutOfMemoryError):
                raise TaskFailed(
                    f"the problem does not fit in the free memory of {self._device.name}: {cause}"
                ) from None
            raise
        if for_result:
            self._verifier.require_telling_data()

    def unload(self) -> None:
        self._forget()
        if self._torch_device.type == "cuda":
            torch.cuda.empty_cache()

    def trial(self, config: Config, best_us: float | None) -> float:
        """Verifies the config, then times it."""
        with self._verifying() as verifier:
            candidate = verifier.candidate(config)
            if self._torch_device.type == "cpu":
                return self._verified_sample(verifier, candidate, implementation_of(config))
            verifier.verify(candidate)
            verifier.poison()  # or a config that does its work only once would pass, and be the fastest
            time_us = self._time(candidate.launch, verifier.restore, best_us)
            verifier.check_outputs(candidate)
            return time_us

    def baseline_names(self) -> list[str]:
        return list(self._baseline_calls())

    def verify(self, entrant: Entrant) -> None:
        """Runs it once. A baseline has outputs of its own, so it only has to leave ours and the inputs alone."""
        with self._verifying() as verifier:
            candidate = self._candidate(verifier, entrant)
            if isinstance(entrant, str):
                candidate.launch()
                verifier.check_surroundings(candidate)
            else:
                verifier.verify(candidate)

    def verify_repeatedly(self, config: Config) -> None:
        with self._verifying() as verifier:
            verifier.verify_repeatedly(self._candidate(verifier, config))

    def samples(self, entrant: Entrant, count: int) -> list[float]:
        with self._verifying() as verifier:
            candidate = self._candidate(verifier, entrant)
            times = self._timer.samples(candidate.launch, verifier.restore, count)
            verifier.check_surroundings(candidate)  # or the next to be verified would take the blame
            return times

    def ceilings(self) -> Ceilings | None:
        if self._ceilings is None and isinstance(self._timer, GpuTimer):
            self._ceilings = measured_ceilings(self._timer)
        return self._ceilings

    def disturbances(self, seconds: float) -> list[str]:
        if self._torch_device.type == "cpu" or torch.version.hip:
            return []
        return disturbances(str(torch.cuda.get_device_properties(self._torch_device).uuid), seconds)

    def _time(self, launch: Callable[[], object], restore: Callable[[], object], best_us: float | None) -> float:
        times = self._timer.samples(launch, restore, 1)
        if best_us is None or times[0] < _SINGLE_SAMPLE_ABOVE * best_us:
            times += self._timer.samples(launch, restore, max(2, min(8, int(_SAMPLING_US / times[0]))))
        return statistics.median(times)

    def _verified_sample(self, verifier: Verifier, candidate: Candidate, implementation: str) -> float:
        """An interpreted run is slow and its time means little, so one run serves for both."""
        if implementation not in self._interpreted:  # the first run also pays for rewriting the kernel's source
            verifier.verify(candidate)
            self._interpreted.add(implementation)
        [time_us] = self._timer.samples(candidate.launch, verifier.poison, 1)
        verifier.check_outputs(candidate)
        return time_us

    def _candidate(self, verifier: Verifier, entrant: Entrant) -> Candidate:
        if isinstance(entrant, str):
            return Candidate(self._baseline_calls()[entrant], prepared={})
        if (key := config_key(entrant)) not in self._candidates:
            self._candidates[key] = verifier.candidate(entrant)
        return self._candidates[key]

    def _baseline_calls(self) -> Mapping[str, Callable[[], object]]:
        if self._baselines is None:
            with self._verifying() as verifier, kernel_code(self._kernel, "baselines"):
                self._baselines = self._kernel.baselines(self._problem, *verifier.inputs)
        return self._baselines

    def _forget(self) -> None:
        self._verifier, self._baselines, self._candidates = None, None, {}
        self._interpreted.clear()

    @contextmanager
    def _verifying(self) -> Iterator[Verifier]:
        if self._verifier is None:
            raise TaskFailed("the GPU's process ended while it was idle; is the machine out of memory?")
        try:
            yield self._verifier
        except Exception as error:
            raise failure_of(error) from error
