"""Times launches on the device, and compares several in interleaved rounds."""

import math
import random
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from warptune.kernels.core.noise import clearly_faster

Subject = TypeVar("Subject")

_FIRST_DELAY_CYCLES = 100_000
_LONGEST_DELAY_CYCLES = 50_000_000


class GpuTimer:
    method = "device events, cold L2, launch cost excluded; the median of a race"

    def __init__(self) -> None:
        l2_bytes = torch.cuda.get_device_properties(torch.cuda.current_device()).L2_cache_size
        # AMD's last-level cache, up to 256 MiB, is not in its reported L2 size.
        least_bytes = (512 if torch.version.hip else 128) << 20
        self._l2_flush = torch.ones(max(2 * l2_bytes, least_bytes) // 4, dtype=torch.int32, device="cuda")
        self._delay_cycles = _FIRST_DELAY_CYCLES

    def samples(self, launch: Callable[[], object], restore: Callable[[], object], count: int) -> list[float]:
        """Microseconds for each of `count` launches.

        The GPU is held back until the host has queued the whole launch, so no host time is counted. That is checked
        for each sample, and one that the GPU began too early is taken again with a longer delay.
        """
        marks: list[tuple[Any, Any]] = []
        while len(marks) < count:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
            restore()
            self._l2_flush.max()  # reading leaves clean lines; writing would make the launch pay for their eviction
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


class InterpreterTimer:
    method = "wall clock of Triton's interpreter; it proves correctness only"

    def samples(self, launch: Callable[[], object], restore: Callable[[], object], count: int) -> list[float]:
        times = []
        for _ in range(count):
            restore()
            started = time.perf_counter()
            launch()
            times.append(max((time.perf_counter() - started) * 1e6, 1e-3))
        return times


@dataclass
class Timing(Generic[Subject]):
    """The samples of one config or baseline, in microseconds."""

    subject: Subject
    samples: list[float] = field(default_factory=list)

    @property
    def time_us(self) -> float:
        return statistics.median(self.samples)

    @property
    def spread(self) -> float | None:
        """The interquartile range over the median."""
        if len(self.samples) < 2:
            return None
        low, _, high = statistics.quantiles(self.samples, n=4, method="inclusive")
        return (high - low) / self.time_us

    def clearly_beats(self, other: "Timing[Subject]") -> bool:
        # The standard error of a normal sample's median is 0.93 of the interquartile range over √n.
        errors = (0.93 * (timing.spread or 0.0) / math.sqrt(len(timing.samples)) for timing in (self, other))
        return clearly_faster(self.time_us, other.time_us, math.hypot(*errors))


def time_in_rounds(
    timings: Sequence[Timing[Subject]], rounds: int, sample: Callable[[Timing[Subject]], list[float]], seed: int = 0
) -> None:
    """Adds samples to each timing. They take turns, in a new order each round, so that drift hits them all alike."""
    rng = random.Random(seed)
    for _ in range(rounds):
        for timing in rng.sample(timings, len(timings)):
            timing.samples += sample(timing)
