"""Rewrites the docs' tables of fields and parameters from the kernels' own descriptions.

    python docs/tables.py [--check]

A table follows a line `<!-- fields KERNEL -->` or `<!-- parameters KERNEL IMPLEMENTATION -->`.
"""

import re
import sys
from functools import cache
from pathlib import Path

from warptune._fields import problem_fields
from warptune._format import format_values
from warptune.kernels.core.describe import describe
from warptune.kernels.core.registry import Registry
from warptune.records import KernelInfo, Scalar

_TABLE = re.compile(r"^(<!-- (fields|parameters) (\S+) ?(\S*) -->\n)(?:\|.*\n)*", re.MULTILINE)


def with_current_tables(page: str) -> str:
    def table(found: re.Match[str]) -> str:
        marker, subject, kernel, implementation = found.groups()
        info = _described(kernel)
        heading, *rows = _fields(info) if subject == "fields" else _parameters(info, implementation)
        return marker + "".join(f"| {' | '.join(row)} |\n" for row in [heading, ["---"] * len(heading), *rows])

    return _TABLE.sub(table, page)


@cache
def _described(kernel: str) -> KernelInfo:
    return describe(Registry(()).get(kernel), detail=True)


def _fields(info: KernelInfo) -> list[list[str]]:
    rows = [
        [f"`{field.name}`", field.values_shown, field.default_shown, field.description]
        for field in problem_fields(info.problem_schema)
    ]
    return [["Field", "Values", "Default", "Meaning"], *rows]


def _parameters(info: KernelInfo, implementation: str) -> list[list[str]]:
    """With the values that any target has."""
    values: dict[str, list[Scalar]] = {}
    meanings: dict[str, str] = {}
    for each in info.spaces:
        if each.name == implementation:
            meanings |= each.descriptions
            for name, listed in each.space.items():
                values[name] = list(dict.fromkeys([*values.get(name, []), *listed]))
    del values["implementation"]
    rows = [[f"`{name}`", format_values(listed), meanings[name]] for name, listed in values.items()]
    return [["Parameter", "Values", "Meaning"], *rows]


if __name__ == "__main__":
    for path in Path(__file__).parent.glob("*.md"):
        if (current := with_current_tables(path.read_text())) != path.read_text():
            if "--check" in sys.argv:
                sys.exit(f"{path.name} differs from the kernels' descriptions: run `python docs/tables.py`")
            path.write_text(current)
