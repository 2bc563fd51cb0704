"""All operations behind one object."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Self

from warptune._job_methods import JobMethods, all_pages
from warptune.db import jobs, results, trials, wrong_configs
from warptune.db.core.database import Database
from warptune.db.core.paging import LARGEST_PAGE, Window
from warptune.db.devices import read_inventory
from warptune.db.reports.counts import Counts, count
from warptune.db.reports.served import Served
from warptune.db.results import ResultFilter
from warptune.db.shipped import add_shipped
from warptune.errors import Unavailable
from warptune.records import (
    Answer,
    Comparison,
    Device,
    DeviceInfo,
    Job,
    JobRequest,
    KernelInfo,
    Page,
    Published,
    RecordedCall,
    RecordedJobRequest,
    Refused,
    Result,
    ResultStatus,
    Scalar,
    State,
    Trial,
    Tuning,
    WrongConfig,
)
from warptune.service.operations.autotuned import autotuned_kernel, autotuned_kernels
from warptune.service.operations.catalog import Catalog, is_opaque
from warptune.service.operations.comparison import comparison
from warptune.service.operations.devices import correct_device, device_for_lookup, settled_inventory, with_waiting
from warptune.service.operations.filters import check_kernel_filter, result_filter
from warptune.service.operations.lookup import look_up
from warptune.service.operations.publish import add_wrong_configs, publish, publish_all, publish_tuning
from warptune.service.operations.recordings import store_call, submit_recorded
from warptune.service.operations.status import as_winners, statuses
from warptune.service.operations.submit import submit
from warptune.service.operations.validation import validating

if TYPE_CHECKING:
    from warptune.service.scheduler import Scheduler


class Operations(JobMethods):
    """`Client`'s methods on a database. Safe to share between threads; every method may block.

    By itself it runs no job: see `serving` and `standalone` in `warptune.service.scheduler.modes`.
    `db` defaults to `WARPTUNE_DB`, then to `default_url()`. torch is imported when a kernel is first needed.
    """

    def __init__(self, db: str | None = None, kernels: Sequence[str] | Catalog = ()) -> None:
        self.database = Database(db)
        with suppress(Unavailable):  # a full or read-only database can still be read, and the next start tries again
            add_shipped(self.database)
        self.catalog = kernels if isinstance(kernels, Catalog) else Catalog(kernels)
        self.served = Served(self.database, self.statuses)
        self.scheduler: Scheduler | None = None
        self.pins_code = False  # Whether its jobs must run the code that it has loaded, whoever runs them.
        # Reading the devices costs as much as the rest of a lookup, so what a name means is kept for up to a second.
        self._named_device = lru_cache(64)(lambda name, second: device_for_lookup(self.database, self.scheduler, name))

    def submit(self, request: JobRequest, *, idempotency_key: str | None = None) -> Job:
        """Checks and queues a job. A repeated `idempotency_key` gives the job that it first made."""
        if self.pins_code:
            request = request.model_copy(update={"code": self.catalog.load().code_of(request.kernel, request.problems)})
        return self._queued(submit(self.database, self.catalog, self.scheduler, request, idempotency_key))

    def store_call(self, archive: bytes) -> RecordedCall:
        return store_call(self.database, self.catalog, archive)

    def tune_calls(self, request: RecordedJobRequest, *, idempotency_key: str | None = None) -> Job:
        return self._queued(submit_recorded(self.database, self.catalog, self.scheduler, request, idempotency_key))

    def _queued(self, job_id: int) -> Job:
        if self.scheduler:
            self.scheduler.adopt(job_id)
        return self.job(job_id)

    def _submit(self, request: dict[str, object]) -> Job:
        with validating():
            checked = JobRequest.model_validate(request)
        return self.submit(checked)

    def job(self, job_id: int) -> Job:
        return self.with_waiting([jobs.read_job(self.database, job_id)])[0]

    def with_waiting(self, found: list[Job]) -> list[Job]:
        return with_waiting(self.database, self.scheduler, found)

    def job_state(self, job_id: int) -> State:
        """One indexed read, for polling."""
        return jobs.read_state(self.database, job_id)

    def jobs(self, *, state: str | None = None, kernel: str | None = None) -> Iterator[Job]:
        return all_pages(partial(self.jobs_page, state=state, kernel=kernel, limit=100))

    def jobs_page(
        self, *, state: str | None = None, kernel: str | None = None, limit: int = 100, cursor: str | None = None
    ) -> Page[Job]:
        """The newest first."""
        check_kernel_filter(self.database, self.catalog, kernel)
        page = jobs.list_jobs(self.database, state, kernel, Window.of(limit, cursor))
        return Page[Job](items=self.with_waiting(page.items), next=page.next)

    def cancel(self, job_id: int) -> Job:
        """Ends the job at once, and keeps its trials and results. A job that has ended stays as it is."""
        jobs.cancel_job(self.database, job_id)
        if self.scheduler:
            self.scheduler.wake()
        return self.job(job_id)

    def trials(self, job_id: int, *, status: str | None = None) -> Iterator[Trial]:
        return all_pages(partial(self.trials_page, job_id, status=status, limit=LARGEST_PAGE))

    def trials_page(
        self, job_id: int, *, status: str | None = None, limit: int = 100, cursor: str | None = None
    ) -> Page[Trial]:
        """In the order in which they ended."""
        window = Window.of(limit, cursor)
        kept, following = window.cut(trials.list_trials(self.database, job_id, status, window), lambda pair: pair[0])
        return Page[Trial](items=[trial for _, trial in kept], next=following)

    def trials_after(
        self, job_id: int, cursor: str | None = None, *, limit: int = LARGEST_PAGE
    ) -> list[tuple[str, Trial]]:
        """The trials stored since `cursor`, each with the cursor that follows it. None is ever skipped.

        Read `job_state` first: once it says that the job has ended, no trial is added.
        """
        found = trials.list_trials(self.database, job_id, None, Window.of(limit, cursor))
        return [(str(trial_id), trial) for trial_id, trial in found[:limit]]

    def best(
        self,
        kernel: str,
        problem: Mapping[str, Scalar],
        *,
        device: str | None = None,
        triton: str | None = None,
        fingerprints: Iterable[str] = (),
    ) -> Answer:
        """Values may be strings, as from a query. `{"_problem": JSON}` stands for the fields in that JSON."""

        def chosen() -> Device:
            if device:
                return self._named_device(device, int(time.monotonic()))
            return device_for_lookup(self.database, self.scheduler, None)

        return look_up(self.database, self.catalog, kernel, problem, chosen, triton, list(fingerprints) or None)

    def results(
        self,
        *,
        kernel: str | None = None,
        device: str | None = None,
        problem: Mapping[str, Scalar] | None = None,
        winners: bool = False,
        unchecked: bool = False,
    ) -> Iterator[Result]:
        return all_pages(
            partial(
                self.results_page,
                kernel=kernel,
                device=device,
                problem=problem,
                winners=winners,
                unchecked=unchecked,
                limit=LARGEST_PAGE,
            )
        )

    def results_page(
        self,
        *,
        kernel: str | None = None,
        device: str | None = None,
        problem: Mapping[str, Scalar] | None = None,
        winners: bool = False,
        unchecked: bool = False,
        limit: int = 100,
        cursor: str | None = None,
    ) -> Page[Result]:
        """The newest first. `problem` has bare field names, and its values may be strings."""
        window = Window.of(limit, cursor)
        page = results.list_results(self.database, self.result_filter(kernel, device, problem or {}, winners), window)
        if winners and not unchecked and page.items:
            page.items = as_winners(self.database, self.catalog, page.items)
        return page

    def compare(
        self, a: str, b: str, *, kernel: str | None = None, limit: int = LARGEST_PAGE, cursor: str | None = None
    ) -> Comparison:
        check_kernel_filter(self.database, self.catalog, kernel)
        return comparison(self.database, a, b, kernel, Window.of(limit, cursor))

    def statuses(self, stored: Sequence[Result]) -> list[ResultStatus | None]:
        """What lookups make of each; a `stale` one is given too. None if its kernel is not loaded."""
        return statuses(self.database, self.catalog, stored)

    def wrong_configs(self, *, kernel: str | None = None) -> Iterator[WrongConfig]:
        return all_pages(partial(self.wrong_configs_page, kernel=kernel, limit=LARGEST_PAGE))

    def wrong_configs_page(
        self, *, kernel: str | None = None, limit: int = 100, cursor: str | None = None
    ) -> Page[WrongConfig]:
        """The newest first."""
        check_kernel_filter(self.database, self.catalog, kernel)
        return wrong_configs.list_wrong_configs(self.database, kernel, Window.of(limit, cursor))

    def add_wrong_configs(self, found: Iterable[WrongConfig]) -> list[WrongConfig | Refused]:
        return add_wrong_configs(self.database, self.catalog, list(found))

    def result_filter(
        self, kernel: str | None, device: str | None, problem: Mapping[str, Scalar], winners: bool
    ) -> ResultFilter:
        return result_filter(self.database, self.catalog, kernel, device, problem, winners)

    def publish(self, result: Result, *, imported: bool = False) -> Published:
        return publish(self.database, self.catalog, result, "imported" if imported else "published")

    def publish_tuning(self, tuning: Tuning) -> Job:
        return self.job(publish_tuning(self.database, self.catalog, tuning))

    def publish_all(self, results: Iterable[Result], *, imported: bool = False) -> list[Published | Refused]:
        found = publish_all(self.database, self.catalog, list(results), "imported" if imported else "published")
        return [each if isinstance(each, Published) else Refused(detail=str(each), field=each.field) for each in found]

    def devices(self, *, wait: bool = True) -> list[DeviceInfo]:
        """Attached devices first. With `wait`, workers that are starting get a moment to appear."""
        return (settled_inventory(self.database, self.scheduler) if wait else read_inventory(self.database)).devices

    def correct_device(self, device: Device) -> Device:
        corrected = correct_device(self.database, device)
        self._named_device.cache_clear()
        return corrected

    def is_scheduled(self) -> bool:
        """Whether any process is this database's scheduler."""
        return read_inventory(self.database).scheduler is not None

    def kernels(self, *, autotuned: bool = False) -> list[KernelInfo]:
        return autotuned_kernels(self.database) if autotuned else self.catalog.descriptions()

    def kernel(self, name: str) -> KernelInfo:
        return autotuned_kernel(self.database, name) if is_opaque(name) else self.catalog.description(name)

    def counts(self) -> Counts:
        """For metrics: `.jobs` by state, `.trials` by status, `.results` by source, and `.queued_problems`."""
        return count(self.database)

    def ping(self) -> None:
        """Raises `Unavailable` unless the database answers."""
        self.database.ping()

    def close(self) -> None:
        self.database.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
