"""One weight shape across token counts: the config that a lookup gives at each, and its measured or expected speed."""

import math
from bisect import bisect
from collections.abc import Callable, Sequence
from statistics import median
from typing import TYPE_CHECKING, NamedTuple

from warptune.errors import InvalidInput
from warptune.records import Answer, Config, Device, Problem, Result

if TYPE_CHECKING:
    from warptune.kernels.core.kernel import Kernel

USUAL_COUNTS = (1, 2, 4, 8, *(size << doublings for doublings in range(9) for size in (16, 24)), 8192)


class Count(NamedTuple):
    tokens: int
    answer: Answer | None
    refusal: str | None = None
    time_us: float | None = None
    ratio: float | None = None
    passed_over: Result | None = None  # This count's newest result, where the answer is another.

    @property
    def is_measured(self) -> bool:
        return bool(self.answer and self.answer.result and self.answer.result.problem == self.answer.problem)

    @property
    def is_gap(self) -> bool:
        return self.answer is not None and self.answer.match != "exact"


class Shape:
    """`fields` without the size `over`. `measured` are its results on the device, from which the rest is expected.

    `relatives` have its options, at any sizes. `peaks` are the device's FLOP and bytes a second, if they are known.
    """

    def __init__(
        self,
        kernel: "Kernel",
        fields: Problem,
        over: str,
        device: Device,
        measured: Sequence[Result],
        relatives: Sequence[Result],
        peaks: tuple[float, float] | None,
    ) -> None:
        self._kernel, self._fields, self._over, self._device, self._peaks = kernel, fields, over, device, peaks
        # Each model is scaled to meet the measurements on either side.
        self._our_scales: dict[int, float] = {}
        self._baseline_scales: dict[int, float] = {}
        self._measured = {result.problem[over]: result for result in measured}
        scales = [
            each.time_us / seconds for each in relatives if (seconds := self._estimate(each.problem, each.config))
        ]
        self._usual_scale = median(scales) if scales else None
        for result in measured:
            tokens = result.problem[over]
            assert isinstance(tokens, int)
            if estimate := self._estimate(result.problem, result.config):
                self._our_scales[tokens] = result.time_us / estimate
            if result.baselines:
                self._baseline_scales[tokens] = min(result.baselines.values()) / self._roofline(tokens)

    def at(self, tokens: int, look_up: Callable[[Problem], Answer]) -> Count:
        try:
            count = Count(tokens, answer := look_up(self._fields | {self._over: tokens}))
        except InvalidInput as error:
            return Count(tokens, None, str(error))
        if count.is_measured and answer.result:
            return count._replace(time_us=answer.result.time_us, ratio=answer.result.speedup)
        count, own_scale = count._replace(passed_over=self._measured.get(tokens)), _between(self._our_scales, tokens)
        scale, estimate = own_scale or self._usual_scale, self._estimate(answer.problem, answer.config)
        if not (scale and estimate and 0 < (time_us := scale * estimate) < math.inf):
            return count
        theirs = own_scale and _between(self._baseline_scales, tokens)
        return count._replace(time_us=time_us, ratio=theirs and theirs * self._roofline(tokens) / time_us)

    def _estimate(self, fields: Problem, config: Config) -> float | None:
        from warptune.kernels.core.estimates import estimated_seconds, has_estimate
        from warptune.kernels.core.problems import parse_problem
        from warptune.kernels.core.space import Space

        if not has_estimate(self._kernel):
            return None
        try:
            problem = parse_problem(self._kernel, fields)
        except InvalidInput:  # A stored problem that the kernel no longer takes.
            return None
        space = Space(self._kernel, problem, self._device)
        if space.rejects(config):
            return None
        return estimated_seconds(self._kernel, problem, space.upgraded(config), self._device, {})

    def _roofline(self, tokens: int) -> float:
        """In proportion to the least time. A baseline's time is flat up to the ridge, which a straight line misses."""
        from warptune.kernels.core.problems import parse_problem

        cost = self._kernel.cost(parse_problem(self._kernel, self._fields | {self._over: tokens}))
        return (cost and self._peaks and max(cost.flops / self._peaks[0], cost.bytes_moved / self._peaks[1])) or 1.0


def _between(known: dict[int, float], tokens: int) -> float | None:
    """Interpolated on logarithmic axes. None outside the range that was measured."""
    counts = sorted(known)
    if tokens in known or not 0 < (place := bisect(counts, tokens)) < len(counts):
        return known.get(tokens)
    low, high = counts[place - 1 : place + 1]
    share = math.log(tokens / low) / math.log(high / low)
    return float(known[low] ** (1 - share) * known[high] ** share)
