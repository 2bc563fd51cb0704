"""A result's badges, such as stale or disturbed, and a problem's short label. Both need the loaded kernels."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

from warptune.db.reports.results import Entry
from warptune.db.reports.served import Served
from warptune.errors import InvalidInput
from warptune.records import INTERPRETER, Problem, Result, ResultStatus
from warptune.web.backend import Backend

_SOURCES = {
    "bench": "A benchmark. It changed no winner.",
    "published": "Measured elsewhere, and sent to this service.",
    "imported": "Measured elsewhere, and imported from a file.",
    "shipped": "Measured by warptune's authors, and shipped with the package.",
}
_NOT_GIVEN = {
    "superseded": "Lookups give another result for this problem.",
    "overruled": "The kernel's cost model now expects another config to be faster, so lookups give that one.",
    "illegal": "The kernel no longer takes this problem or this config, so no lookup gives it.",
    "wrong": "A trial found that this config gives a wrong result, so no lookup gives it.",
}


class Badge(NamedTuple):
    label: str
    why: str
    warns: bool = True


class Labels:
    """For one page."""

    def __init__(self, service: Backend) -> None:
        self._service = service
        self._kernels = {kernel.name: kernel for kernel in service.catalog.load()}

    @cached_property
    def served(self) -> Served:
        self._service.served.catch_up(self._service.catalog.generation)
        return self._service.served

    def is_loaded(self, kernel: str) -> bool:
        return kernel in self._kernels

    def brief(self, kernel: str, problem: Problem) -> Problem:
        """Without the fields that have their defaults."""
        declared = self._kernels[kernel].Problem.model_fields if kernel in self._kernels else {}
        kept = {
            name: value for name, value in problem.items() if name not in declared or declared[name].default != value
        }
        return kept or problem

    def meanings(self, result: Result) -> Mapping[str, str]:
        """Of its config's parameters, as far as its kernel says."""
        from warptune.kernels.core.space import implementation_of

        kernel = self._kernels.get(result.kernel)
        return kernel.describe_parameters(implementation_of(result.config)) if kernel else {}

    def judge(self, entries: Iterable[Entry | None]) -> None:
        """Judging a page's results together is quicker than one by one."""
        self.served.statuses([entry.id for entry in entries if entry])

    def status(self, entry: Entry) -> ResultStatus:
        return self.served.statuses([entry.id])[entry.id]

    def badges(self, entry: Entry) -> list[Badge]:
        result, status = entry.result, self.status(entry)
        if status not in _NOT_GIVEN or (status == "superseded" and result.source == "bench"):
            return self.measurement_badges(result)
        return [Badge(status, _NOT_GIVEN[status]), *self.measurement_badges(result)]

    def measurement_badges(self, result: Result) -> list[Badge]:
        """Those that no other result bears on."""
        origin, badges = result.provenance, []
        if result.device == INTERPRETER:
            why = "It ran in Triton's interpreter on a CPU, so its time says nothing about any GPU."
            badges.append(Badge("correctness only", why))
        if reason := self.staleness(result):
            badges.append(Badge("stale", reason))
        if self._is_compiled_only(result):
            why = f"Its authors only compiled this implementation for {origin.device.target}, and never ran it there."
            badges.append(Badge("compiled only", f"{why} This config was verified on the device that timed it."))
        if origin.disturbances:
            badges.append(Badge("disturbed", f"During the race: {'; '.join(origin.disturbances)}."))
        if origin.verified == "consensus":
            badges.append(Badge("consensus", "With no reference, it was checked only against other configs' outputs."))
        if result.source in _SOURCES:
            badges.append(Badge(result.source, _SOURCES[result.source], warns=False))
        return badges

    def staleness(self, result: Result) -> str | None:
        """Why a lookup with this service's Triton and code would not call it exact. Unknown for a kernel not loaded."""
        if (kernel := self._kernels.get(result.kernel)) is None:
            return None
        import triton

        from warptune.kernels.core.fingerprint import fingerprint
        from warptune.kernels.core.problems import parse_problem
        from warptune.kernels.core.space import Space

        origin = result.provenance
        if origin.triton != triton.__version__:
            return f"It was measured with Triton {origin.triton}, and this service has {triton.__version__}."
        try:
            problem = parse_problem(kernel, result.problem)
            current = fingerprint(kernel, problem, Space(kernel, problem, origin.device).upgraded(result.config))
        except InvalidInput as error:
            return f"The kernel no longer takes it: {error}"
        return None if current == origin.fingerprint else "The kernel's code has changed since it was measured."

    def _is_compiled_only(self, result: Result) -> bool:
        if result.device == INTERPRETER or (kernel := self._kernels.get(result.kernel)) is None:
            return False
        from warptune.kernels.core.space import implementation_of

        return kernel.run_on_hardware(implementation_of(result.config), result.provenance.device.target) is False
