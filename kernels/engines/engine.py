"""The interface of an inference engine, behind `tune --engine NAME` and `export --format NAME`.

To add one, implement `Engine`, register its kernels in `core/registry.py`, and list it in `cli/_engines.py`.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from warptune.kernels.models.layers import Model
from warptune.kernels.models.workload import LayerPlan
from warptune.records import Result


@dataclass(frozen=True)
class ExportedFile:
    name: str
    text: str
    summary: str  # Of where its configs come from.


@dataclass(frozen=True)
class Export:
    files: Sequence[ExportedFile]
    instructions: list[str]  # Lines that tell the user how to make the engine read the files.


class Engine(ABC):
    def check_installed(self) -> None:  # noqa: B027 (an engine may need nothing)
        """Raises `InvalidInput` if its kernels cannot be had here. It is called before anything else is looked at."""

    @abstractmethod
    def plan(self, model: Model, tokens: Sequence[int]) -> list[LayerPlan]:
        """Each layer's problems for the engine's kernels, at these batch sizes or, if there are none, at its own."""

    @abstractmethod
    def export(self, results: Iterable[Result], folder: Path) -> Export:
        """The config files that the caller is to write to `folder`. Results of other kernels are ignored."""
