"""The stored winners of one kernel on one device. Each place that has some is read once, when it is first needed."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

import platformdirs

from warptune._shipped import packed_results, read_results, shipped_jobs
from warptune.errors import InvalidInput
from warptune.kernels.core.kernel import Kernel
from warptune.kernels.lookup.phrasings import phrasings_of
from warptune.kernels.lookup.query import Question
from warptune.records import Device, Result, device_key
from warptune.runtime._files import replace_file
from warptune.runtime._sources import Service, local_database, log, service

if TYPE_CHECKING:
    from warptune.kernels.lookup.index import Pick, Shelf, Winner


class Stock:
    def __init__(self, kernel: Kernel, device: Device, read: Callable[[], Sequence[Result]]) -> None:
        self._kernel, self._device, self._read = kernel, device, read
        self._shelves: dict[str, Shelf] = {}

    def best(self, question: Question) -> "tuple[Pick, Result] | None":
        if (family := question.family) not in self._families:
            return None
        if family not in self._shelves:
            from warptune.kernels.lookup.index import Shelf  # It imports SciPy.

            self._shelves[family] = Shelf().with_winners(self._families[family], question)
        pick = self._shelves[family].pick(question)
        return pick and (pick, self._results[pick.result_id])

    @cached_property
    def _results(self) -> list[Result]:
        ours = self._kernel.name, device_key(self._device.name)
        return [each for each in self._read() if each.eligible and (each.kernel, device_key(each.device)) == ours]

    @cached_property
    def _families(self) -> "dict[str, list[Winner]]":
        families: dict[str, list[Winner]] = defaultdict(list)
        for number, result in enumerate(self._results):
            with suppress(InvalidInput):  # It names a field or an epilogue that this process does not have.
                *_, family = phrasings_of(self._kernel).parse(result.problem)
                origin, problem, config = result.provenance, json.dumps(result.problem), json.dumps(result.config)
                version = origin.triton, origin.fingerprint
                families[family].append((number, number, *version, problem, config, result.source, origin.measured_at))
        return families


def usual_stocks(kernel: Kernel, device: Device) -> list[Stock]:
    """In the order of preference."""
    readers: list[Callable[[], Sequence[Result]]] = [
        lambda: _fetched(remote, kernel.name, device.name) if (remote := service()) else [],
        lambda: local_database().results(kernel.name, device.name) or [],
        lambda: [result for files in shipped_jobs() for result in files.read_results()],
    ]
    return [Stock(kernel, device, read) for read in readers]


def _fetched(remote: Service, kernel: str, device: str) -> list[Result]:
    """The service's winners, or while it is down those that it gave last."""
    name = hashlib.sha256(json.dumps([remote.client.url, kernel, device_key(device)]).encode()).hexdigest()[:32]
    file = platformdirs.user_cache_path("warptune", appauthor=False) / "results-v1" / f"{name}.jsonl.gz"
    if (results := remote.winners(kernel, device, keep=lambda arrived: _keep(file, arrived))) is not None:
        return results
    try:
        return read_results(file) if file.exists() else []
    except (InvalidInput, OSError) as error:
        log.warning("warptune goes on without its copy of the service's results: %s", error)
        return []


def _keep(file: Path, results: list[Result]) -> None:
    try:
        replace_file(file, packed_results(results, level=1))
    except OSError as error:
        log.warning("warptune cannot keep a copy of the service's results: %s", error)
