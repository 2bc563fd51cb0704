"""What NVIDIA's management library tells. It creates no CUDA context, and what it cannot tell is left out."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import pynvml

_SLOWDOWNS = {
    pynvml.nvmlClocksThrottleReasonSwThermalSlowdown | pynvml.nvmlClocksThrottleReasonHwThermalSlowdown: "heat",
    pynvml.nvmlClocksThrottleReasonHwPowerBrakeSlowdown: "its power supply",
    pynvml.nvmlClocksThrottleReasonHwSlowdown: "its own protection",
}
# NVML samples each process's load a few times a second, so a short final round may have no sample of its own.
_LEAST_WINDOW_S = 1.0


@cache
def driver_version() -> str | None:
    with suppress(pynvml.NVMLError), _opened():
        return str(pynvml.nvmlSystemGetDriverVersion())
    return None


def disturbances(uuid: str, seconds: float) -> list[str]:
    """What may have spoilt the last `seconds` of this process's times on the GPU with this UUID."""
    found = []
    with suppress(pynvml.NVMLError), _opened():
        gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
        with suppress(pynvml.NVMLError):
            found += _other_load(gpu, max(seconds, _LEAST_WINDOW_S))
        found += _throttling(gpu)
    return found


@contextmanager
def _opened() -> Iterator[None]:
    pynvml.nvmlInit()
    try:
        yield
    finally:
        pynvml.nvmlShutdown()


def _other_load(gpu: Any, seconds: float) -> list[str]:
    holders = [process.pid for process in pynvml.nvmlDeviceGetComputeRunningProcesses(gpu)]
    # In a container NVML may give the host's process ids. Then there is no telling whose load is whose.
    if os.getpid() in holders:
        with suppress(pynvml.NVMLError):
            samples = pynvml.nvmlDeviceGetProcessUtilization(gpu, int((time.time() - seconds) * 1e6))
            busy = any(sample.smUtil and sample.pid != os.getpid() for sample in samples)
            return ["another process was running on the GPU"] if busy else []
    return ["another process had the GPU open"] if len(holders) > 1 else []


def _throttling(gpu: Any) -> list[str]:
    reasons = pynvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu)
    causes = [cause for mask, cause in _SLOWDOWNS.items() if reasons & mask]
    # Every large problem meets the card's usual power limit, so only a lowered one counts.
    if reasons & pynvml.nvmlClocksThrottleReasonSwPowerCap:
        limit_mw = pynvml.nvmlDeviceGetEnforcedPowerLimit(gpu)
        if limit_mw < pynvml.nvmlDeviceGetPowerManagementDefaultLimit(gpu):
            causes.append(f"a power limit lowered to {limit_mw // 1000} W")
    return [f"the GPU was throttled by {causes[0]}"] if causes else []
