"""What the GPU can do at most, for the roofline: a large copy, and the vendor's large bfloat16 product."""

import statistics
from collections.abc import Callable

import torch

from warptune.records import Ceilings
from warptune.tuner.measure.timer import GpuTimer

_SIDE = 4096
_COPIED_BYTES = 512 << 20


def measured_ceilings(timer: GpuTimer) -> Ceilings | None:
    """None if the memory is too full, or the GPU has no bfloat16."""

    def microseconds(call: Callable[[], object]) -> float:
        call()
        return statistics.median(timer.samples(call, lambda: None, 5))

    try:
        source, copy = torch.randn(2, _COPIED_BYTES // 2, dtype=torch.bfloat16, device="cuda")
        square = source[: _SIDE**2].view(_SIDE, _SIDE)
        return Ceilings(
            gigabytes_per_s=2 * _COPIED_BYTES / microseconds(lambda: copy.copy_(source)) / 1e3,
            tflops=2 * _SIDE**3 / microseconds(lambda: square @ square.T) / 1e6,
        )
    except RuntimeError:
        return None
