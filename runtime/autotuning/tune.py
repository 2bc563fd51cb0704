"""Builds, checks and times a call's candidates, and leaves its tensors as they were."""

import ctypes
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from warptune.kernels.core.faults import summary
from warptune.records import Status, Trial
from warptune.runtime.autotuning.compile import build_all
from warptune.runtime.autotuning.kernel_call import KernelCall
from warptune.runtime.autotuning.standalone import CONFIG_ERRORS
from warptune.runtime.autotuning.timing import OWN_METHOD, Timed, has_own_benchmark, rank
from warptune.runtime.autotuning.trials import Trials
from warptune.runtime.autotuning.verify import NoWinner, Verification
from warptune.tuner.measure.timer import GpuTimer, InterpreterTimer

if TYPE_CHECKING:
    from warptune.runtime.autotuning.search import SpaceSearch

_RACED = 12  # of a search's configs
_STATUSES: dict[str, Status] = {
    "OutOfResources": "out_of_resources",
    "CompileTimeAssertionFailure": "compile_error",
    "PTXASError": "compile_error",
}
_CUDA_STACK_SIZE = 0  # CU_LIMIT_STACK_SIZE

IfNoWinner = Callable[[str, dict[Any, Trial]], None]


class Outcome(NamedTuple):
    ranked: list[Timed]
    method: str
    passed: list[Any]
    wrong: dict[Any, str]
    unfit: dict[Any, str]
    doubt: str | None  # why the winner cannot be called verified
    is_final: bool  # If not, the next call's data may settle the doubt.
    tried: dict[Any, Trial]  # without their problem and config, as those may have no stored form


def tune(
    call: KernelCall,
    configs: Sequence[Any],
    on_gpu: bool,
    earlier: Outcome | None = None,
    search: "Callable[[Trials], SpaceSearch] | None" = None,
    if_no_winner: IfNoWinner | None = None,
) -> Outcome | None:
    """Tries all `configs`, or those that `search` picks. None for an empty batch, which tells nothing.

    While a doubt lasts, the `earlier` times are used again. Before it raises for lack of a right config,
    `if_no_winner` gets the reason and the trials.
    """
    started = time.monotonic()
    with torch.no_grad(), _stack_given_back() if on_gpu and not torch.version.hip else nullcontext():
        if on_gpu:
            torch.cuda.synchronize()  # Work on other streams would spoil the times.
        trials, searched = Trials(call), None
        try:
            if search:
                checked, tried = (searched := search(trials)).run(), searched.tried
                finalists = sorted(checked.passed, key=lambda config: tried[config].time_us or 0)[:_RACED]
            else:
                build_all(trials.build, configs)
                checked = Verification(trials, configs)
                finalists, tried = checked.passed, {each: Trial(problem={}, config={}, status="ok") for each in configs}
            if not checked.wrote and any(tensor.numel() == 0 for tensor in call.tensors.values()) and checked.doubt:
                return None
            ranked = [timed for timed in earlier.ranked if timed.config in checked.passed] if earlier else []
            times: dict[Any, float] = {}
            if earlier and ranked and not checked.is_final:
                method = earlier.method
            elif search and has_own_benchmark(call.tuner):  # It timed every trial.
                ranked, method = [Timed(config, tried[config].time_us or 0) for config in finalists], OWN_METHOD
            else:
                ranked, method = rank(trials, finalists, on_gpu, times)
            if not checked.doubt:
                ranked = _from_first_reliable(ranked, trials, checked, on_gpu)
            tried = _concluded(tried, checked.unfit | checked.wrong, times, time.monotonic() - started)
            wrong = {config: each.detail or "" for config, each in tried.items() if each.status == "wrong"}
            wrong = wrong if search else checked.wrong
            return Outcome(ranked, method, checked.passed, wrong, checked.unfit, checked.doubt, checked.is_final, tried)
        except (NoWinner, *CONFIG_ERRORS) as error:
            if if_no_winner:
                reason, failed = (str(error), error.failed) if isinstance(error, NoWinner) else (summary(error), {})
                tried = searched.tried if searched else _each_once(trials, configs, on_gpu)
                if_no_winner(reason, _concluded(tried, failed, {}, time.monotonic() - started))
            raise
        finally:
            trials.restore()


def _concluded(
    tried: dict[Any, Trial], failed: dict[Any, str], times: dict[Any, float], elapsed_s: float
) -> dict[Any, Trial]:
    concluded = {}
    for config, trial in tried.items():
        changes = {"time_us": times.get(config, trial.time_us), "elapsed_s": trial.elapsed_s or elapsed_s}
        concluded[config] = trial.model_copy(update=changes | (_failing(failed[config]) if config in failed else {}))
    return concluded


def _failing(why: str) -> dict[str, Any]:
    return {"status": _STATUSES.get(why.partition(":")[0], "wrong"), "time_us": None, "detail": why}


def _each_once(trials: Trials, configs: Sequence[Any], on_gpu: bool) -> dict[Any, Trial]:
    """The trials of a list that never came to its race."""
    timer, tried = GpuTimer() if on_gpu else InterpreterTimer(), {}
    for config in configs:
        try:
            [time_us] = timer.samples(partial(trials.launch, config), trials.restore, 1)
            tried[config] = Trial(problem={}, config={}, status="ok", time_us=time_us)
        except CONFIG_ERRORS as error:
            tried[config] = Trial(problem={}, config={}, **_failing(summary(error)))
    return tried


def _from_first_reliable(ranked: list[Timed], trials: Trials, checked: Verification, on_gpu: bool) -> list[Timed]:
    while fault := checked.intermittent_fault(config := ranked[0].config):
        checked.drop(config, fault)
        if not checked.passed:
            name = trials.call.tuner.base_fn.__name__
            message = f"no config of {name} is reliable. With {config}: {fault}. {checked.remedies()}"
            raise NoWinner(message, checked.unfit | checked.wrong)
        # The caller's benchmark may have seen only the best few.
        ranked = ranked[1:] or rank(trials, checked.passed, on_gpu)[0]
    return ranked


@contextmanager
def _stack_given_back() -> Iterator[None]:
    """CUDA grows every thread's stack for a candidate that spills, by gigabytes in all, and never shrinks it."""
    cuda, before, after = ctypes.CDLL("libcuda.so.1"), ctypes.c_size_t(), ctypes.c_size_t()
    cuda.cuCtxGetLimit(ctypes.byref(before), _CUDA_STACK_SIZE)
    try:
        yield
    finally:
        cuda.cuCtxGetLimit(ctypes.byref(after), _CUDA_STACK_SIZE)
        if 0 < before.value < after.value:
            cuda.cuCtxSetLimit(_CUDA_STACK_SIZE, before)
