"""Recognises the rows of totals and averages that a spreadsheet has among its problems."""

import re
from collections.abc import Collection, Iterable, Sequence

from warptune.records import Problem, Scalar

REASON = "a row of totals or averages is no problem"
_LABEL = re.compile(
    r"[\W_]*((.* |sub-?|grand)?totals?:?( .*)?|sum|average|avg|mean|geomean|median|summe|gesamt|∑|合计|合計)[\W_]*",
    re.IGNORECASE,
)


def is_labelled(labels: Iterable[Scalar]) -> bool:
    return any(_LABEL.fullmatch(str(label)[:80]) for label in labels)


def sums_up(row: Problem, above: Sequence[Problem], integers: Collection[str]) -> bool:
    """Whether it has nothing but the sums of the rows above. A sweep such as 1, 2, 3 scales one shape, and is none."""
    sizes = [[str(each.get(name)) for name in row] for each in (*above, row)]
    if len(above) < 2 or not all(name in integers for name in row):
        return False
    if not all(re.fullmatch(r"[0-9]{1,18}", size) for each in sizes for size in each):
        return False
    *parts, total = ([int(size) for size in each] for each in sizes)
    is_multiple = all(size * parts[0][0] == first * total[0] for size, first in zip(total, parts[0], strict=True))
    return total == [sum(column) for column in zip(*parts, strict=True)] and not is_multiple
