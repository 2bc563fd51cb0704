"""The kernels of this process, and its indexes of their winners. Loading them imports torch, so it waits for a need."""

import json
import threading
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from pydantic import BaseModel

from warptune.db.problems import KeyedProblem
from warptune.db.results import Precedence
from warptune.records import JobRequest, KernelInfo, Scalar
from warptune.service.operations.index_cache import IndexCache
from warptune.tuner.process.platform import require_triton

if TYPE_CHECKING:
    from warptune.kernels.core.kernel import Kernel
    from warptune.kernels.core.registry import Registry

_OPAQUE_PREFIX = "triton:"


class Catalog:
    """Call a method of this before importing from `warptune.kernels`: threads must not import torch together."""

    def __init__(self, sources: Sequence[str] = ()) -> None:
        self._sources = tuple(sources)
        self.indexes = IndexCache()
        self.generation = 0  # How often the kernels were loaded again.
        self.accepts_code = False  # Whether it takes recordings, and gives them to its workers.
        self._loading = threading.Lock()
        self._registry: Registry | None = None
        self._descriptions: dict[tuple[Kernel, bool], KernelInfo] = {}

    def load(self) -> "Registry":
        with self._loading:
            if self._registry is None:
                require_triton()
                from warptune.kernels.core.registry import Registry

                self._registry = Registry(self._sources)
            return self._registry

    def refresh(self) -> None:
        """Takes up edits to the kernels' files. Only `ReloadingCatalog` does."""

    def refresh_for(self, request: JobRequest) -> None:
        """The same, and raises if the job would run other code than its files hold."""

    def get(self, name: str) -> "Kernel":
        return (self._registry or self.load()).get(name)

    def descriptions(self) -> list[KernelInfo]:
        self.refresh()
        return [self.description(kernel.name, detail=False) for kernel in self.load()]

    def description(self, name: str, detail: bool = True) -> KernelInfo:
        self.refresh()
        kernel = self.get(name)
        from warptune.kernels.core.describe import describe

        if (info := self._descriptions.get((kernel, detail))) is None:
            info = self._descriptions[kernel, detail] = describe(kernel, detail)
        return info

    def precedence(self) -> Precedence:
        self.load()
        from warptune.kernels.lookup.rank import precedence

        return precedence


def keyed(kernel: "Kernel", problem: BaseModel) -> KeyedProblem:
    from warptune.kernels.core.problems import family_key, problem_fields, problem_key, sizes

    return KeyedProblem(kernel.name, problem_fields(problem), problem_key(problem), family_key(problem), sizes(problem))


def is_opaque(kernel: str) -> bool:
    """Whether this names a kernel of the `autotune` decorator, which no service loads."""
    return kernel.startswith(_OPAQUE_PREFIX)


def keyed_opaque(kernel: str, fields: Mapping[str, Scalar]) -> KeyedProblem:
    """Nothing is known of the fields, so the problem has no sizes and is a family by itself."""
    key = json.dumps(dict(fields), sort_keys=True, separators=(",", ":"))
    return KeyedProblem(kernel, dict(fields), key, key, {})
