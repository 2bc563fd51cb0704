"""Whether this machine has torch, Triton and a GPU. It imports no Triton, so it can choose the interpreter first."""

import importlib.util
import os
import re
import sys
from typing import NamedTuple

from warptune.errors import WarptuneError

# A worker forks, which is only safe with no thread pools, and the search's matrices are too small to gain from them.
SINGLE_THREADED = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "1")


def require_triton() -> None:
    missing = [name for name in ("torch", "triton") if importlib.util.find_spec(name) is None]
    if missing or sys.platform != "linux":
        lack = f"{' and '.join(missing)} cannot be imported here" if missing else f"this is {sys.platform}"
        raise WarptuneError(
            f"this needs Linux with PyTorch and Triton, and {lack}. "
            "Install them, or use a service on another machine with --server URL."
        )


def gpu_count() -> int:
    """The GPUs that this process can use. It initialises the driver, after which a fork cannot use them.

    A machine whose GPUs torch should be able to use, and cannot, is an error: its user does not mean the interpreter.
    """
    import torch

    if torch.cuda.is_available():
        return torch.cuda.device_count()
    are_wanted = re.match(r"\s*(\d|GPU-|MIG-)", os.environ.get("CUDA_VISIBLE_DEVICES", "0"))
    if torch.version.cuda and are_wanted and (driver := nvidia_driver()) and driver.gpus != 0:
        raise WarptuneError(
            f"this machine has a GPU, but {_obstacle(driver)}. To use the interpreter, set CUDA_VISIBLE_DEVICES=-1"
        )
    return 0


class NvidiaDriver(NamedTuple):
    """Nothing is known of one whose library and kernel module differ."""

    version: str | None = None
    newest_cuda: tuple[int, int] | None = None
    gpus: int | None = None


def nvidia_driver() -> NvidiaDriver | None:
    """From the management library, which also answers where CUDA cannot start."""
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        return NvidiaDriver() if error.value == pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH else None
    try:
        cuda = divmod(pynvml.nvmlSystemGetCudaDriverVersion() // 10, 100)
        return NvidiaDriver(str(pynvml.nvmlSystemGetDriverVersion()), cuda, pynvml.nvmlDeviceGetCount())
    except pynvml.NVMLError:
        return None
    finally:
        pynvml.nvmlShutdown()


def _obstacle(driver: NvidiaDriver) -> str:
    import torch

    if driver.newest_cuda is None:
        return "its driver's library and kernel module differ, as after an update. Restart the machine"
    # A driver also runs the later minor versions of its CUDA.
    (major, minor), needed = driver.newest_cuda, int(str(torch.version.cuda).partition(".")[0])
    if major < needed:
        return (
            f"its driver, {driver.version}, is too old: it runs CUDA up to {major}.{minor}, and torch "
            f"{torch.__version__} is built for CUDA {torch.version.cuda}. Update the driver to one for CUDA {needed}, "
            f"or install a build of torch for CUDA {major}"
        )
    reason = "it finds no GPU"
    try:
        torch.cuda.init()  # type: ignore[no-untyped-call]
    except RuntimeError as error:
        reason = str(error).strip().rstrip(".")
    return f"torch cannot start CUDA on driver {driver.version}: {reason}"


def use_interpreter(wanted: bool) -> None:
    """Triton reads this as it is imported, so one process cannot both interpret and compile."""
    if "triton" in sys.modules and wanted != (os.environ.get("TRITON_INTERPRET") == "1"):
        raise WarptuneError("Triton was imported before it was known whether to interpret; use a fresh process")
    os.environ["TRITON_INTERPRET"] = str(int(wanted))
    if not wanted:
        # The variable is part of the compile cache's key, and users' own processes leave it unset.
        del os.environ["TRITON_INTERPRET"]
