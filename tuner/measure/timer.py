"""Takes a launch's time on the device."""

import time
from collections.abc import Callable
from typing import Any

import torch

Call = Callable[[], object]

_FIRST_DELAY_CYCLES = 100_000
_LONGEST_DELAY_CYCLES = 50_000_000


class GpuStopwatch:
    method = "device events, cold L2, launch cost excluded; the median of a race"

    def __init__(self) -> None:
        l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
        # AMD's last-level cache, up to 256 MiB, is not in its reported L2 size.
        least_bytes = (512 if torch.version.hip else 128) << 20
        self._unrelated = torch.ones(max(2 * l2_bytes, least_bytes) // 4, dtype=torch.int32, device="cuda")
        self._delay_cycles = _FIRST_DELAY_CYCLES

    def samples(self, launch: Call, restore: Call, count: int) -> list[float]:
        """Microseconds for each of `count` launches.

        The GPU is held back until the host has queued the whole launch, so no host time is counted. That is checked
        for each sample, and one that the GPU began too early is taken again with a longer delay.
        """
        marks: list[tuple[Any, Any]] = []
        while len(marks) < count:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
            restore()
            self._unrelated.max()  # reading leaves clean lines; writing would make the launch pay for their eviction
            torch.cuda._sleep(self._delay_cycles)  # type: ignore[no-untyped-call]
            start.record()
            launch()
            end.record()
            began_early = start.query()  # type: ignore[no-untyped-call]
            if not began_early or self._delay_cycles >= _LONGEST_DELAY_CYCLES:
                marks.append((start, end))
            else:
                self._delay_cycles *= 2
        torch.cuda.synchronize()
        self._delay_cycles = max(_FIRST_DELAY_CYCLES, int(self._delay_cycles * 0.9))
        return [max(start.elapsed_time(end) * 1e3, 1e-3) for start, end in marks]


class InterpreterStopwatch:
    method = "wall clock of Triton's interpreter; it proves correctness only"

    def samples(self, launch: Call, restore: Call, count: int) -> list[float]:
        times = []
        for _ in range(count):
            restore()
            started = time.perf_counter()
            launch()
            times.append(max((time.perf_counter() - started) * 1e6, 1e-3))
        return times
