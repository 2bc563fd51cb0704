"""Builds, checks and times a call's candidates, and leaves its tensors as they were."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch

from warptune.errors import WarptuneError
from warptune.kernels.core.faults import summary
from warptune.runtime.autotuning.compile import build_all
from warptune.runtime.autotuning.kernel_call import CONFIG_ERRORS, KernelCall
from warptune.runtime.autotuning.tensors import TensorBackup
from warptune.runtime.autotuning.timing import Timed, rank
from warptune.runtime.autotuning.verify import ConsensusCheck, ReferenceCheck, Verdict

_CUDA_STACK_SIZE = 0  # CU_LIMIT_STACK_SIZE


class Outcome(NamedTuple):
    ranked: list[Timed]
    method: str
    verdict: Verdict
    unfit: list[tuple[Any, str]]


def tune(call: KernelCall, configs: Sequence[Any], on_gpu: bool) -> Outcome | None:
    """None for an empty batch, which tells nothing about any config."""
    if on_gpu:
        torch.cuda.synchronize()  # Restoring must not undo what another stream had yet to write.
    with torch.no_grad(), _stack_given_back() if on_gpu and not torch.version.hip else nullcontext():
        backup = TensorBackup(call.tensors)
        try:
            verdict, unfit, wrote = _try_all(call, configs, backup)
            if not wrote and any(tensor.numel() == 0 for tensor in call.tensors.values()):
                return None
            if not wrote:
                verdict = verdict._replace(doubt="no config changed its tensors, so none could be checked")
            return Outcome(*rank(call, verdict.passed, backup, on_gpu), verdict, unfit)
        finally:
            backup.restore()


def _try_all(
    call: KernelCall, configs: Sequence[Any], backup: TensorBackup
) -> tuple[Verdict, list[tuple[Any, str]], bool]:
    check = ReferenceCheck(call, configs[0], backup) if call.reference else ConsensusCheck(call)
    build_all(call, configs)
    backup.restore()
    unfit, wrote = [], False

    def inspect(config: Any) -> None:
        nonlocal wrote
        check.inspect(config, changed := backup.changed())
        wrote |= bool(changed)

    for config in configs:
        try:
            call.launch(config, partial(inspect, config))
        except CONFIG_ERRORS as error:
            unfit.append((config, summary(error)))
            if len(unfit) == len(configs):
                raise
        backup.restore()
    verdict = check.verdict()
    if not verdict.passed:
        config, mismatch = verdict.wrong[0]
        name = call.tuner.base_fn.__name__
        raise WarptuneError(f"no config of {name} agrees with its reference. With {config}: {mismatch}")
    return verdict, unfit, wrote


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
