"""Whether this machine has torch, Triton and a GPU. It imports no Triton, so it can choose the interpreter first."""

import importlib.util
import os
import sys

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
    """The GPUs that this process can use. It initialises the driver, after which a fork cannot use them."""
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def use_interpreter(wanted: bool) -> None:
    """Triton reads this as it is imported, so one process cannot both interpret and compile."""
    if "triton" in sys.modules and wanted != (os.environ.get("TRITON_INTERPRET") == "1"):
        raise WarptuneError("Triton was imported before it was known whether to interpret; use a fresh process")
    os.environ["TRITON_INTERPRET"] = str(int(wanted))
    if not wanted:
        # The variable is part of the compile cache's key, and users' own processes leave it unset.
        del os.environ["TRITON_INTERPRET"]
