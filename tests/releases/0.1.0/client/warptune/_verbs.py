"""What `Client` and the service's own operations do alike."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from warptune.records import Item, Job, Mode, Page, Sampler, Scalar

_LONGEST_POLL_S = 0.5


class JobVerbs(ABC):
    @abstractmethod
    def job(self, job_id: int) -> Job: ...

    @abstractmethod
    def _submit(self, request: dict[str, object]) -> Job:
        """Queues a job, given the unchecked fields of a `JobRequest`."""

    def tune(
        self,
        kernel: str,
        problems: Iterable[Mapping[str, Scalar]],
        *,
        device: str | None = None,
        trials: int | None = None,
        seconds: float | None = None,
        trial_timeout_s: float | None = None,
        seed: int = 0,
        sampler: Sampler | None = None,
        only: Mapping[str, Sequence[Scalar]] | None = None,
        configs: Iterable[Mapping[str, Scalar]] = (),
    ) -> Job:
        """Queues a search for each problem, and returns at once."""
        budget = {"trials": trials, "seconds": seconds, "trial_timeout_s": trial_timeout_s}
        search = {"seed": seed, "sampler": sampler, "only": only}
        return self._submit(_request("tune", kernel, problems, configs, device=device, **search, **budget))

    def bench(
        self,
        kernel: str,
        problems: Iterable[Mapping[str, Scalar]],
        *,
        device: str | None = None,
        trial_timeout_s: float | None = None,
        seed: int = 0,
        configs: Iterable[Mapping[str, Scalar]] = (),
    ) -> Job:
        """Queues a race of the stored winners, or of `configs`, against the baselines. It changes no winner."""
        options = {"device": device, "seed": seed, "trial_timeout_s": trial_timeout_s}
        return self._submit(_request("bench", kernel, problems, configs, **options))

    def wait(self, job_id: int, timeout: float | None = None) -> Job:
        """The job once it has ended, in whatever state. Raises `TimeoutError` after `timeout` seconds."""
        started, pause = time.monotonic(), 0.02
        while not (job := self.job(job_id)).finished:
            if timeout is not None and time.monotonic() - started >= timeout:
                raise TimeoutError(f"job {job_id} is still {job.state} after {timeout:g} s")
            time.sleep(pause)
            pause = min(pause * 1.03, _LONGEST_POLL_S)
        return job


def all_pages(fetch: Callable[..., Page[Item]]) -> Iterator[Item]:
    cursor = None
    while True:
        page = fetch(cursor=cursor)
        yield from page.items
        if (cursor := page.next) is None:
            return


def _request(
    mode: Mode,
    kernel: str,
    problems: Iterable[Mapping[str, Scalar]],
    configs: Iterable[Mapping[str, Scalar]],
    **options: object,
) -> dict[str, object]:
    lists = {"problems": problems, "configs": configs}
    listed = {name: [items] if isinstance(items, Mapping) else list(items) for name, items in lists.items()}
    given = {name: value for name, value in options.items() if value is not None}
    return {"kernel": kernel, "mode": mode, **listed, **given}
