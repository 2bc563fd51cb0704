"""The worker's process: finds its device, loads the kernels, and runs tasks until its parent goes."""

import contextlib
import gc
import importlib
import os
import pkgutil
import sys
import traceback
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from warptune.errors import WarptuneError
from warptune.records import Device
from warptune.tuner.process import child, platform
from warptune.tuner.process.worker import DONE
from warptune.tuner.task import Task, TaskFailed, WorkerInfo, WorkerLost

if TYPE_CHECKING:
    from warptune.tuner.process.pool import ProcessPool

_PROBE_S = 120.0
# By name, as it builds on the `autotune` decorator, which in turn builds on the tuner.
_TUNE_RECORDED = "warptune.runtime.recording.job:tune"


def main(connection: "Connection[Any, Any]", gpu: int, sources: Sequence[str]) -> None:
    try:
        pool, info = _start(connection, gpu, sources)
    except WarptuneError as error:
        connection.send(WorkerLost(str(error)))
        return
    connection.send(info)
    while True:
        pool.settle()
        # Anything else is a cancel that came after its task had ended.
        if isinstance(task := connection.recv(), Task):
            connection.send(_run(task, pool, connection))


def _run(task: Task, pool: "ProcessPool", connection: "Connection[Any, Any]") -> TaskFailed | str:
    from warptune.kernels.core.faults import summary
    from warptune.tuner.tune import tune

    try:
        run = tune if task.recorded_call is None else pkgutil.resolve_name(_TUNE_RECORDED)
        for event in run(task, pool):
            connection.send(event)
    except child.Cancelled:
        pass
    except WarptuneError as error:
        return TaskFailed(str(error))
    except Exception as error:
        traceback.print_exc()
        return TaskFailed(f"the tuner failed: {summary(error)}")
    return DONE


class _Probe:
    """Asks the driver from a child, since a process that has touched it can no longer fork one that uses the GPU."""

    def count(self) -> int:
        return platform.gpu_count()

    def device(self, gpu: int) -> Device:
        from warptune.kernels.core.launching import gpu_device

        return gpu_device(gpu)


def _start(connection: "Connection[Any, Any]", gpu: int, sources: Sequence[str]) -> tuple["ProcessPool", WorkerInfo]:
    platform.require_triton()
    import torch  # noqa: F401 (before the fork, so that it is imported once)

    probe = child.Child(_Probe, "looking for GPUs")
    try:
        count = _ask(probe, "count", meanwhile=_import_libraries)
        if count and gpu >= count:
            raise WarptuneError(f"there is no GPU {gpu}: {count} are visible")
        platform.use_interpreter(count == 0)
        device = _ask(probe, "device", gpu) if count else None
    finally:
        probe.kill()

    import joblib
    import triton
    from triton.runtime.cache import triton_key

    from warptune.kernels.core.registry import Registry
    from warptune.kernels.core.targets import INTERPRETER_DEVICE
    from warptune.tuner.process.pool import ProcessPool

    # Kernels' files often call torch.cuda.is_available(), which would otherwise start the driver and spoil every fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    registry = Registry(sources)
    if sys.modules["torch"].cuda.is_initialized():
        raise WarptuneError("a kernel's file uses the GPU as it is imported; move that into the kernel's methods")
    if device is None:
        pool = ProcessPool(registry, INTERPRETER_DEVICE, None, 0, connection)
    else:
        triton_key()  # hashes all of Triton; the children inherit the answer
        pool = ProcessPool(registry, device, gpu, -(-joblib.cpu_count() // count), connection)
    gc.freeze()  # or a child's first collection would copy every page
    pool.warm_up()
    import warptune.tuner.tune  # noqa: F401 (slow, so it is done while the GPU's child starts)

    return pool, WorkerInfo(device=pool.device, gpu_count=count, triton=triton.__version__)


def _import_libraries() -> None:
    """The slow ones that do not import Triton."""
    for name in ("optuna", "scipy.optimize", "joblib"):
        importlib.import_module(name)


def _ask(probe: child.Child, method: str, *arguments: object, meanwhile: Callable[[], None] = lambda: None) -> Any:
    probe.send(_PROBE_S, method, *arguments)
    meanwhile()
    child.first_ready([probe], None)
    try:
        return probe.receive()
    except child.Failure as failure:
        raise WarptuneError(f"the GPU driver failed: {failure.detail}") from None


if __name__ == "__main__":
    channel, lifeline, gpu_index = map(int, sys.argv[1:4])
    child.die_with_parent(lifeline)
    child.parent_only.update((channel, lifeline))
    with contextlib.suppress(EOFError, ConnectionError):
        main(Connection(channel), gpu_index, sys.argv[4:])
