"""What NVIDIA's management library tells. It creates no CUDA context."""

from functools import cache

import pynvml


@cache
def driver_version() -> str | None:
    try:
        pynvml.nvmlInit()
        version = str(pynvml.nvmlSystemGetDriverVersion())
        pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return None
    return version
