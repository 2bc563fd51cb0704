"""Builds, checks and times a call's candidates, and leaves its tensors as they were."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from warptune.errors import WarptuneError
from warptune.runtime.autotuning.compile import build_all
from warptune.runtime.autotuning.kernel_call import KernelCall
from warptune.runtime.autotuning.timing import Timed, rank
from warptune.runtime.autotuning.trials import Trials
from warptune.runtime.autotuning.verify import Verification

_CUDA_STACK_SIZE = 0  # CU_LIMIT_STACK_SIZE


class Outcome(NamedTuple):
    ranked: list[Timed]
    method: str
    passed: list[Any]
    wrong: dict[Any, str]
    unfit: dict[Any, str]
    doubt: str | None  # why the winner cannot be called verified
    is_final: bool  # If not, the next call's data may settle the doubt.


def tune(call: KernelCall, configs: Sequence[Any], on_gpu: bool, earlier: Outcome | None = None) -> Outcome | None:
    """None for an empty batch, which tells nothing. While a doubt lasts, the `earlier` times are used again."""
    with torch.no_grad(), _stack_given_back() if on_gpu and not torch.version.hip else nullcontext():
        if on_gpu:
            torch.cuda.synchronize()  # Work on other streams would spoil the times.
        trials = Trials(call)
        try:
            build_all(trials.build, configs)
            checked = Verification(trials, configs)
            if not checked.wrote and any(tensor.numel() == 0 for tensor in call.tensors.values()) and checked.doubt:
                return None
            ranked = [timed for timed in earlier.ranked if timed.config in checked.passed] if earlier else []
            if earlier and ranked and not checked.is_final:
                method = earlier.method
            else:
                ranked, method = rank(trials, checked.passed, on_gpu)
            if not checked.doubt:
                ranked = _from_first_reliable(ranked, trials, checked, on_gpu)
            return Outcome(
                ranked, method, checked.passed, checked.wrong, checked.unfit, checked.doubt, checked.is_final
            )
        finally:
            trials.restore()


def _from_first_reliable(ranked: list[Timed], trials: Trials, checked: Verification, on_gpu: bool) -> list[Timed]:
    while fault := checked.intermittent_fault(config := ranked[0].config):
        checked.drop(config, fault)
        if not checked.passed:
            name = trials.call.tuner.base_fn.__name__
            raise WarptuneError(f"no config of {name} is reliable. With {config}: {fault}. {checked.remedies()}")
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
