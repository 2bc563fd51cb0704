"""An axis of ratios to the baseline, on which a loss stays visible beside a large gain."""

import math
from collections.abc import Iterable

from warptune.web.plots.base import axis

_LEAST_SHARE = 0.4  # Of the height, for the losses.
_LEAST_REACH = 1.05
_TICK_SPACING = 0.1  # Of the height.
# The rounder ones come first, and take the room.
_GAINS = (2, 1.5, 5, 3, 10, 1.2, 1.1, 1.05, 1.02, 1.3, 4, 20, 50, 100)
_LOSSES = (0.5, 0.8, 0.9, 0.95, 0.7, 0.98, 0.85, 0.6, 0.2, 0.1, 0.3, 0.02)


class RatioAxis:
    """Logarithmic on each side of 1. Where gains would crowd the losses out, the side below 1 is stretched."""

    def __init__(self, ratios: Iterable[float]) -> None:
        logarithms = [*map(math.log, ratios), 0.0]
        self._below = max(-min(logarithms), math.log(_LEAST_REACH))
        self._above = max(max(logarithms), math.log(_LEAST_REACH))
        even = self._below / (self._below + self._above)
        self._share = max(even, _LEAST_SHARE) if min(logarithms) < 0 else max(even, _TICK_SPACING)

    def place(self, ratio: float) -> float:
        """1 lies at 0, and the whole axis is 1 high."""
        logarithm = math.log(ratio)
        return logarithm * (self._share / self._below if ratio < 1 else (1 - self._share) / self._above)

    def layout(self) -> tuple[dict[str, object], list[dict[str, object]]]:
        """The axis, and the shapes that draw the line at 1 and shade the losses."""
        low, high = -self._share - 0.05, 1.05 - self._share
        ticks = {1.0: 0.0}
        for ratio in (*_LOSSES, *_GAINS):
            place = self.place(ratio)
            if low < place < high and all(abs(place - other) >= _TICK_SPACING for other in ticks.values()):
                ticks[ratio] = place
        ordered = sorted(ticks)
        labels = {"tickvals": [ticks[ratio] for ratio in ordered], "ticktext": [f"{ratio:g}×" for ratio in ordered]}
        across = {"xref": "paper", "x0": 0, "x1": 1, "y1": 0, "layer": "below"}
        shapes = [
            {"type": "rect", "y0": low, "fillcolor": "var(--bad)", "opacity": 0.08, "line": {"width": 0}, **across},
            {"type": "line", "y0": 0, "line": {"color": "var(--muted)", "width": 1.5}, **across},
        ]
        return axis("Baseline's time over ours", range=[low, high], **labels), shapes
