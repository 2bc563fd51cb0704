"""The table of each kernel's geometric mean speedup over its baselines, on each device."""

import math
from collections import Counter
from dataclasses import dataclass, field

from warptune.db.core.database import Database
from warptune.db.reports.results import SpeedupGroup, count_overruled, entries, speedup_groups
from warptune.db.results import ResultFilter
from warptune.web.badges import Labels


@dataclass
class SpeedupSummary:
    """Over the served results that raced these baselines. A mean over others too would mislead."""

    kernel: str
    device: str
    baselines: list[str]
    problems: int = 0
    ratios: int = 0
    log_sum: float = 0.0
    worst: float | None = None
    best: float | None = None
    marked: Counter[str] = field(default_factory=Counter)  # How many problems carry each badge.

    @property
    def mean(self) -> float | None:
        return math.exp(self.log_sum / self.ratios) if self.ratios else None


def speedup_summaries(
    database: Database, labels: Labels, most: int, kernel: str | None = None
) -> tuple[list[SpeedupSummary], int]:
    """The first few, those with baselines ahead, and how many there are."""
    groups = [group for group in speedup_groups(database, labels.served) if kernel in (None, group.kernel)]
    groups.sort(key=lambda group: (not group.ratios, group.kernel, group.device, -group.problems))
    keys = list(dict.fromkeys(_row_key(group) for group in groups))
    shown = set(keys[:most])
    groups = [group for group in groups if _row_key(group) in shown]
    examples = entries(database, [group.example for group in groups])
    found: dict[tuple[str, str, int], SpeedupSummary] = {}
    for group in groups:
        example = examples[group.example].result
        summary = found.setdefault(
            _row_key(group), SpeedupSummary(example.kernel, example.device, sorted(example.baselines))
        )
        summary.problems += group.problems
        summary.ratios += group.ratios
        summary.log_sum += group.log_sum or 0.0
        if group.log_least is not None and group.log_most is not None:
            summary.best = max(summary.best or 0.0, math.exp(group.log_most))
            summary.worst = min(summary.worst or math.inf, math.exp(group.log_least))
        # A group shares its version, code and source, and so these badges.
        for badge in labels.measurement_badges(example):
            if badge.label in ("stale", "compiled only", "shipped"):
                summary.marked[badge.label] += group.problems
    return list(found.values()), len(keys)


def overruled_results(database: Database, labels: Labels, kernel: str | None = None) -> int:
    """The means leave them out. They may be most of a kernel's, so a page must say so."""
    return count_overruled(database, ResultFilter(kernel, None, {}, winners=False), labels.served)


def _row_key(group: SpeedupGroup) -> tuple[str, str, int]:
    return group.kernel, group.device, group.rivals
