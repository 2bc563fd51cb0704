"""What the pages need from the service."""

from collections.abc import Mapping
from typing import Protocol

from warptune.records import DeviceInfo, Job, KernelInfo, Page, Result, Scalar, Trial


class Backend(Protocol):
    def devices(self, *, wait: bool) -> list[DeviceInfo]: ...

    def kernels(self) -> list[KernelInfo]: ...

    def job(self, job_id: int) -> Job: ...

    def cancel(self, job_id: int) -> Job: ...

    def jobs_page(self, *, state: str | None, limit: int, cursor: str | None) -> Page[Job]: ...

    def trials_page(self, job_id: int, *, status: str | None, limit: int, cursor: str | None) -> Page[Trial]: ...

    def results_page(
        self,
        *,
        kernel: str | None,
        device: str | None,
        problem: Mapping[str, Scalar],
        winners: bool,
        limit: int,
        cursor: str | None,
    ) -> Page[Result]: ...
