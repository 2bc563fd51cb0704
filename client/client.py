"""The HTTP client."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError

from warptune.errors import InvalidInput, NotFound, Unauthorized, Unavailable, WarptuneError
from warptune.records import Answer, DeviceInfo, Job, KernelInfo, Mode, Page, Published, Result, Scalar, Trial

_Record = TypeVar("_Record", bound=BaseModel)
_PAGE_SIZE = 1000
_LONGEST_POLL_S = 0.5


class Client:
    """Talks to a warptune service. `url` and `token` default to `WARPTUNE_SERVER` and `WARPTUNE_TOKEN`."""

    def __init__(self, url: str | None = None, *, token: str | None = None, timeout: float = 30.0) -> None:
        self.url = (url or os.environ.get("WARPTUNE_SERVER") or "http://127.0.0.1:8000").rstrip("/")
        if not self.url.lower().startswith(("http://", "https://")):
            raise InvalidInput(f"the server's URL must start with http:// or https://, not {self.url!r}", "server")
        token = (token or os.environ.get("WARPTUNE_TOKEN") or os.environ.get("WARPTUNE_READ_TOKEN") or "").strip()
        if not (token.isascii() and token.isprintable()):
            raise InvalidInput("the token must be printable ASCII", "token")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            self._http = httpx.Client(base_url=self.url, headers=headers, timeout=timeout)
        except httpx.InvalidURL as error:
            raise InvalidInput(f"{self.url!r} is no valid URL: {error}", "server") from None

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
        only: Mapping[str, Sequence[Scalar]] | None = None,
        configs: Iterable[Mapping[str, Scalar]] = (),
    ) -> Job:
        """Queues a search for each problem, and returns at once."""
        budget = {"trials": trials, "seconds": seconds, "trial_timeout_s": trial_timeout_s}
        return self._submit("tune", kernel, problems, configs, device=device, seed=seed, only=only, **budget)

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
        return self._submit(
            "bench", kernel, problems, configs, device=device, seed=seed, trial_timeout_s=trial_timeout_s
        )

    def job(self, job_id: int) -> Job:
        return self._call(Job, "GET", f"/v1/jobs/{_segment(job_id)}")

    def jobs(self, *, state: str | None = None, kernel: str | None = None) -> Iterator[Job]:
        """The newest first."""
        return self._items(Page[Job], "/v1/jobs", {"state": state, "kernel": kernel}, page_size=100)

    def wait(self, job_id: int, timeout: float | None = None) -> Job:
        """The job once it has ended, in whatever state. Raises `TimeoutError` after `timeout` seconds."""
        started, pause = time.monotonic(), 0.02
        while not (job := self.job(job_id)).finished:
            if timeout is not None and time.monotonic() - started >= timeout:
                raise TimeoutError(f"job {job_id} is still {job.state} after {timeout:g} s")
            time.sleep(pause)
            pause = min(pause * 1.2, _LONGEST_POLL_S)
        return job

    def cancel(self, job_id: int) -> Job:
        return self._call(Job, "POST", f"/v1/jobs/{_segment(job_id)}/cancel")

    def trials(self, job_id: int, *, status: str | None = None) -> Iterator[Trial]:
        """In the order in which they ended."""
        return self._items(Page[Trial], f"/v1/jobs/{_segment(job_id)}/trials", {"status": status})

    def best(
        self,
        kernel: str,
        problem: Mapping[str, Scalar],
        *,
        device: str | None = None,
        triton: str | None = None,
        fingerprints: Iterable[str] = (),
    ) -> Answer:
        """The config to use. `triton` and `fingerprints` are the caller's, where they differ from the service's."""
        query = {**problem, "device": device, "_triton": triton, "_fingerprint": ",".join(fingerprints) or None}
        return self._call(Answer, "GET", f"/v1/configs/{_segment(kernel)}", query=query)

    def results(
        self,
        *,
        kernel: str | None = None,
        device: str | None = None,
        problem: Mapping[str, Scalar] | None = None,
        winners: bool = False,
    ) -> Iterator[Result]:
        """The newest first. With `winners`, only those that a lookup can give."""
        filters = {f"problem.{name}": value for name, value in (problem or {}).items()}
        query = {"kernel": kernel, "device": device, "winners": winners or None, **filters}
        return self._items(Page[Result], "/v1/results", query)

    def publish(self, result: Result, *, imported: bool = False) -> Published:
        """Stores a result that was measured elsewhere. It never displaces one that this service measured."""
        query = {"imported": imported or None}
        return self._call(Published, "POST", "/v1/results", query=query, body=result.model_dump(mode="json"))

    def devices(self) -> list[DeviceInfo]:
        return list(self._items(Page[DeviceInfo], "/v1/devices", {}))

    def kernels(self) -> list[KernelInfo]:
        return list(self._items(Page[KernelInfo], "/v1/kernels", {}))

    def kernel(self, name: str) -> KernelInfo:
        return self._call(KernelInfo, "GET", f"/v1/kernels/{_segment(name)}")

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _submit(
        self,
        mode: Mode,
        kernel: str,
        problems: Iterable[Mapping[str, Scalar]],
        configs: Iterable[Mapping[str, Scalar]],
        **options: object,
    ) -> Job:
        body = {"kernel": kernel, "mode": mode, "problems": _listed(problems), "configs": _listed(configs), **options}
        return self._call(Job, "POST", "/v1/jobs", body=_given(body))

    def _items(
        self, page_type: type[Page[_Record]], path: str, query: Mapping[str, Scalar], page_size: int = _PAGE_SIZE
    ) -> Iterator[_Record]:
        cursor = None
        while True:
            page = self._call(page_type, "GET", path, query={**query, "limit": page_size, "cursor": cursor})
            yield from page.items
            if (cursor := page.next) is None:
                return

    def _call(
        self,
        reply_type: type[_Record],
        method: str,
        path: str,
        query: Mapping[str, Scalar] | None = None,
        body: object = None,
    ) -> _Record:
        try:
            request = self._http.build_request(method, path, params=_given(query or {}), json=body)
        except (TypeError, ValueError, httpx.InvalidURL) as error:
            raise InvalidInput(f"the request cannot be sent: {error}") from None
        try:
            response = self._http.send(request)
        except httpx.HTTPError as error:
            raise Unavailable(f"no answer from {self.url}: {error}. Is `warptune serve` running there?") from None
        if not response.is_success:
            raise _error_of(response)
        try:
            return reply_type.model_validate_json(response.content)
        except ValidationError:
            raise Unavailable(f"{self.url}{path} did not answer as a warptune service does") from None


def _segment(value: object) -> str:
    return quote(str(value), safe="")


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _listed(items: Iterable[Mapping[str, Scalar]]) -> list[Mapping[str, Scalar]]:
    return [items] if isinstance(items, Mapping) else list(items)


def _error_of(response: httpx.Response) -> WarptuneError:
    try:
        problem = response.json()
        detail, field = str(problem["detail"]), problem.get("field")
    except (ValueError, KeyError, TypeError):
        return Unavailable(f"{response.url} answered {response.status_code} {response.reason_phrase}")
    if response.status_code in (401, 403):
        return Unauthorized(detail)
    if response.status_code == 404:
        return NotFound(detail, field)
    return InvalidInput(detail, field) if response.is_client_error else Unavailable(detail)
