"""Each kernel's speed on each device, against its baselines."""

import math
from collections import Counter
from dataclasses import dataclass, field

from warptune.db.browsing import entries, tallies
from warptune.db.database import Database
from warptune.web.labels import Labels


@dataclass
class Standing:
    """Over the latest result for each problem."""

    kernel: str
    device: str
    problems: int = 0
    ratios: int = 0
    log_sum: float = 0.0
    worst: float | None = None
    best: float | None = None
    baselines: set[str] = field(default_factory=set)
    marked: Counter[str] = field(default_factory=Counter)  # How many problems carry each mark.

    @property
    def mean(self) -> float | None:
        return math.exp(self.log_sum / self.ratios) if self.ratios else None


def standings(database: Database, labels: Labels, most: int, kernel: str | None = None) -> tuple[list[Standing], int]:
    """The first few, those with baselines ahead, and how many there are."""
    groups = [group for group in tallies(database) if kernel in (None, group.kernel)]
    groups.sort(key=lambda group: (not group.ratios, group.kernel, group.device))
    places = list(dict.fromkeys((group.kernel, group.device) for group in groups))
    shown = set(places[:most])
    groups = [group for group in groups if (group.kernel, group.device) in shown]
    examples = entries(database, [group.example for group in groups])
    found: dict[tuple[str, str], Standing] = {}
    for group in groups:
        example = examples[group.example].result
        standing = found.setdefault((group.kernel, group.device), Standing(example.kernel, example.device))
        standing.problems += group.problems
        standing.ratios += group.ratios
        standing.log_sum += group.log_sum or 0.0
        if group.log_least is not None and group.log_most is not None:
            standing.best = max(standing.best or 0.0, math.exp(group.log_most))
            standing.worst = min(standing.worst or math.inf, math.exp(group.log_least))
        standing.baselines |= example.baselines.keys()
        # A group shares its version, code and source, and so these marks.
        for mark in labels.marks(example):
            if mark.label in ("stale", "compiled only", "shipped"):
                standing.marked[mark.label] += group.problems
    return list(found.values()), len(places)
