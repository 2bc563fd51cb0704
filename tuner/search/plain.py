"""A search over plain lists of values, for callers that have no `Kernel`: the `autotune` decorator, and replays."""

from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

from pydantic import BaseModel

from warptune.kernels.core.kernel import Kernel
from warptune.kernels.core.space import Part, Space, combinations
from warptune.records import Config, Device
from warptune.tuner.search.encoding import Encoding, ListedEncoding
from warptune.tuner.search.study import Search
from warptune.tuner.task import Task

_SPARSE = 256  # combinations for each legal config, as in the export of a search


class PlainSpace:
    """Every combination of each part's values, or only those that are `legal`."""

    def __init__(self, parts: Sequence[Part], device: Device, legal: Sequence[Config] | None = None) -> None:
        self._encoding, allowed = Encoding(parts), None
        first = next(self._encoding.every_point())
        if legal is not None:
            listed = ListedEncoding(parts, legal)
            allowed, first = set(listed.every_point()), next(listed.every_point())
            if sum(map(combinations, parts)) > _SPARSE * len(allowed):
                self._encoding = listed
        encoding = self._encoding

        class Plain(Kernel):
            name = "plain"
            Problem = _NoProblem

            def space(self, problem: Any, device: Device) -> list[Part]:
                return list(parts)

            def default(self, problem: Any, device: Device) -> Config:
                return encoding.config(first)

            def rejects(self, problem: Any, config: Config, device: Device) -> str | None:
                return None if allowed is None or encoding.point(config) in allowed else "it is not listed"

            def _cannot_run(self, *arguments: Any, **options: Any) -> NoReturn:
                raise TypeError("a plain space has no code")

            inputs = output = reference = launch = _cannot_run

        self._space = Space(Plain(), _NoProblem(), device)

    def search(self, task: Task) -> Search:
        """It starts from the first legal config in the order of the values."""
        return Search(self._space, task, self._encoding)


class _NoProblem(BaseModel):
    pass


def parts_of(configs: Iterable[Config]) -> list[Part]:
    """A part for each implementation and set of names. Values are sorted, so the configs' order tells nothing."""
    parts: dict[str, dict[str, set[Any]]] = {}
    for config in configs:
        part = parts.setdefault(repr((config.get("implementation"), sorted(config))), {})
        for name, value in config.items():
            part.setdefault(name, set()).add(value)
    return [{name: sorted(values, key=_order) for name, values in parts[key].items()} for key in sorted(parts)]


def _order(value: object) -> tuple[float, str]:
    return (value, "") if isinstance(value, int | float) else (float("inf"), str(value))
