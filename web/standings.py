"""Each kernel's speed on each device, against its baselines."""

import math
from collections import Counter
from dataclasses import dataclass, field

from warptune.db.core.database import Database
from warptune.db.reports.results import Tally, entries, tallies
from warptune.web.labels import Labels


@dataclass
class Standing:
    """Over the latest result for each problem that raced these baselines. A mean over others too would mislead."""

    kernel: str
    device: str
    baselines: list[str]
    problems: int = 0
    ratios: int = 0
    log_sum: float = 0.0
    worst: float | None = None
    best: float | None = None
    marked: Counter[str] = field(default_factory=Counter)  # How many problems carry each mark.

    @property
    def mean(self) -> float | None:
        return math.exp(self.log_sum / self.ratios) if self.ratios else None


def standings(database: Database, labels: Labels, most: int, kernel: str | None = None) -> tuple[list[Standing], int]:
    """The first few, those with baselines ahead, and how many there are."""
    groups = [group for group in tallies(database) if kernel in (None, group.kernel)]
    groups.sort(key=lambda group: (not group.ratios, group.kernel, group.device, -group.problems))
    places = list(dict.fromkeys(_place(group) for group in groups))
    shown = set(places[:most])
    groups = [group for group in groups if _place(group) in shown]
    examples = entries(database, [group.example for group in groups])
    found: dict[tuple[str, str, int], Standing] = {}
    for group in groups:
        example = examples[group.example].result
        standing = found.setdefault(_place(group), Standing(example.kernel, example.device, sorted(example.baselines)))
        standing.problems += group.problems
        standing.ratios += group.ratios
        standing.log_sum += group.log_sum or 0.0
        if group.log_least is not None and group.log_most is not None:
            standing.best = max(standing.best or 0.0, math.exp(group.log_most))
            standing.worst = min(standing.worst or math.inf, math.exp(group.log_least))
        # A group shares its version, code and source, and so these marks.
        for mark in labels.marks(example):
            if mark.label in ("stale", "compiled only", "shipped"):
                standing.marked[mark.label] += group.problems
    return list(found.values()), len(places)


def _place(group: Tally) -> tuple[str, str, int]:
    return group.kernel, group.device, group.rivals
