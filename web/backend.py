"""What the pages need from the service."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Annotated, Protocol

from fastapi import Depends, Request

from warptune.db.core.database import Database
from warptune.db.reports.served import Served
from warptune.db.results import ResultFilter
from warptune.records import Answer, DeviceInfo, Job, JobRequest, KernelInfo, Scalar

if TYPE_CHECKING:
    from warptune.kernels.core.registry import Registry


class Catalog(Protocol):
    generation: int

    def load(self) -> "Registry":
        """Call it before importing from `warptune.kernels`: threads must not import torch together."""


class Backend(Protocol):
    @property
    def database(self) -> Database: ...

    @property
    def catalog(self) -> Catalog: ...

    @property
    def served(self) -> Served: ...

    def best(
        self,
        kernel: str,
        problem: Mapping[str, Scalar],
        *,
        device: str | None = None,
        triton: str | None = None,
        fingerprints: Iterable[str] = (),
    ) -> Answer: ...

    def devices(self, *, wait: bool) -> list[DeviceInfo]: ...

    def kernels(self) -> list[KernelInfo]: ...

    def kernel(self, name: str) -> KernelInfo: ...

    def submit(self, request: JobRequest) -> Job: ...

    def cancel(self, job_id: int) -> Job: ...

    def with_waiting(self, found: list[Job]) -> list[Job]: ...

    def result_filter(
        self, kernel: str | None, device: str | None, problem: Mapping[str, Scalar], winners: bool
    ) -> ResultFilter: ...


async def _backend(request: Request) -> Backend:
    backend: Backend = request.app.state.backend
    return backend


Service = Annotated[Backend, Depends(_backend)]
