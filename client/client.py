"""The HTTP client."""

import json
import os
import uuid
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError

from warptune._job_methods import JobMethods, all_pages
from warptune._retry import Sender
from warptune.errors import InvalidInput, NotFound, QueueFull, Unauthorized, Unavailable, WarptuneError
from warptune.records import (
    CODE_TOKEN_HEADER,
    Answer,
    Comparison,
    Device,
    DeviceInfo,
    Job,
    KernelInfo,
    Page,
    Published,
    RecordedCall,
    RecordedJobRequest,
    Refused,
    Result,
    Scalar,
    Trial,
    Tuning,
    WrongConfig,
)

_Record = TypeVar("_Record", bound=BaseModel)
_PAGE_SIZE = 1000


class Client(JobMethods):
    """Talks to a warptune service. `url` and `token` default to `WARPTUNE_SERVER` and `WARPTUNE_TOKEN`.

    A call that loses its connection or finds the service unavailable is repeated for `retry_seconds`.
    """

    def __init__(
        self, url: str | None = None, *, token: str | None = None, timeout: float = 30.0, retry_seconds: float = 10.0
    ) -> None:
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
        self._sender = Sender(self._http, retry_seconds)

    def job(self, job_id: int) -> Job:
        return self._call(Job, "GET", f"/v1/jobs/{_segment(job_id)}")

    def jobs(self, *, state: str | None = None, kernel: str | None = None) -> Iterator[Job]:
        """The newest first."""
        return self._items(Page[Job], "/v1/jobs", {"state": state, "kernel": kernel}, page_size=100)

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
        # As JSON the values keep their types, which an opaque problem's key needs, and a null stays a null.
        fields = problem if "_problem" in problem else {"_problem": _json(problem)}
        query = {**fields, "device": device, "_triton": triton, "_fingerprint": ",".join(fingerprints) or None}
        return self._call(Answer, "GET", f"/v1/configs/{_segment(kernel)}", query=query)

    def results(
        self,
        *,
        kernel: str | None = None,
        device: str | None = None,
        problem: Mapping[str, Scalar] | None = None,
        winners: bool = False,
        unchecked: bool = False,
    ) -> Iterator[Result]:
        """The newest first. With `winners`, only those that a lookup can give, unless they are `unchecked`."""
        filters = {f"problem.{name}": value for name, value in (problem or {}).items()}
        query = {
            "kernel": kernel,
            "device": device,
            "winners": winners or None,
            "unchecked": unchecked or None,
            **filters,
        }
        return self._items(Page[Result], "/v1/results", query)

    def compare(
        self, a: str, b: str, *, kernel: str | None = None, limit: int = _PAGE_SIZE, cursor: str | None = None
    ) -> Comparison:
        """One page of B against A. A side is `job=7`, or `device=NAME[,triton=VERSION][,date=2026-03-31]`."""
        query: dict[str, Scalar] = {"a": a, "b": b, "kernel": kernel, "limit": limit, "cursor": cursor}
        return self._call(Comparison, "GET", "/v1/compare", query=query)

    def wrong_configs(self, *, kernel: str | None = None) -> Iterator[WrongConfig]:
        """The configs that were found wrong, the newest first. Some may be of code that has changed since."""
        return self._items(Page[WrongConfig], "/v1/wrong-configs", {"kernel": kernel})

    def add_wrong_configs(self, found: Iterable[WrongConfig]) -> list[WrongConfig | Refused]:
        """Stores up to 1,000 that were found wrong elsewhere, so that lookups withhold them here too."""
        body = {"wrong_configs": [each.model_dump(mode="json") for each in found]}
        return self._call(Page[WrongConfig | Refused], "POST", "/v1/wrong-configs", body=body).items

    def publish(self, result: Result, *, imported: bool = False) -> Published:
        """Stores a result that was measured elsewhere. It never displaces one that this service measured."""
        query = {"imported": imported or None}
        return self._call(Published, "POST", "/v1/results", query=query, body=result.model_dump(mode="json"))

    def publish_tuning(self, tuning: Tuning) -> Job:
        """Stores a winner of `autotune` with its trials, as a finished job."""
        return self._call(Job, "POST", "/v1/tunings", body=tuning.model_dump(mode="json"))

    def publish_all(self, results: Iterable[Result], *, imported: bool = False) -> list[Published | Refused]:
        """What became of each of up to 1,000 results. It is much quicker than `publish` for each."""
        query, body = {"imported": imported or None}, {"results": [each.model_dump(mode="json") for each in results]}
        return self._call(Page[Published | Refused], "POST", "/v1/results/batch", query=query, body=body).items

    def store_call(self, archive: bytes) -> RecordedCall:
        """Sends one file of a recording's `calls` folder. It holds code, so this needs `WARPTUNE_CODE_TOKEN`."""
        headers = {"Content-Type": "application/octet-stream", **_code_token()}
        return self._call(RecordedCall, "POST", "/v1/recordings/calls", body=archive, headers=headers)

    def tune_calls(self, request: RecordedJobRequest) -> Job:
        """Queues a job for calls that `store_call` has sent. It needs `WARPTUNE_CODE_TOKEN` too."""
        headers = {"Idempotency-Key": str(uuid.uuid4()), **_code_token()}
        return self._call(Job, "POST", "/v1/recordings/jobs", body=request.model_dump(), headers=headers)

    def devices(self) -> list[DeviceInfo]:
        return list(self._items(Page[DeviceInfo], "/v1/devices", {}))

    def correct_device(self, device: Device) -> Device:
        """Replaces the description of a known device that has no worker attached."""
        return self._call(
            Device, "POST", "/v1/devices/correct", body=device.model_dump(include=set(Device.model_fields))
        )

    def kernels(self, *, autotuned: bool = False) -> list[KernelInfo]:
        """Those that the service has loaded, or with `autotuned` the stored `triton:` ones."""
        return list(self._items(Page[KernelInfo], "/v1/kernels", {"autotuned": autotuned or None}))

    def kernel(self, name: str) -> KernelInfo:
        return self._call(KernelInfo, "GET", f"/v1/kernels/{_segment(name)}")

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _submit(self, request: dict[str, object]) -> Job:
        return self._call(Job, "POST", "/v1/jobs", body=request, headers={"Idempotency-Key": str(uuid.uuid4())})

    def _items(
        self, page_type: type[Page[_Record]], path: str, query: Mapping[str, Scalar], page_size: int = _PAGE_SIZE
    ) -> Iterator[_Record]:
        def fetch(cursor: str | None) -> Page[_Record]:
            return self._call(page_type, "GET", path, query={**query, "limit": page_size, "cursor": cursor})

        return all_pages(fetch)

    def _call(
        self,
        reply_type: type[_Record],
        method: str,
        path: str,
        query: Mapping[str, Scalar] | None = None,
        body: object = None,
        headers: Mapping[str, str] | None = None,
    ) -> _Record:
        content = body if isinstance(body, bytes | None) else _json(body)
        if content:
            headers = {"Content-Type": "application/json", **(headers or {})}
        try:
            request = self._http.build_request(
                method, path, params=_given(query or {}), content=content, headers=headers
            )
        except (TypeError, ValueError, httpx.InvalidURL) as error:
            raise InvalidInput(f"the request cannot be sent: {error}") from None
        try:
            response = self._sender.send(request)
        except httpx.HTTPError as error:
            raise Unavailable(f"no answer from {self.url}: {error}. Is `warptune serve` running there?") from None
        if not response.is_success:
            raise _error_of(response)
        try:
            return reply_type.model_validate_json(response.content)
        except ValidationError:
            raise Unavailable(f"{self.url}{path} did not answer as a warptune service does") from None


def _code_token() -> dict[str, str]:
    token = os.environ.get("WARPTUNE_CODE_TOKEN", "").strip()
    if not (token.isascii() and token.isprintable()):
        raise InvalidInput("WARPTUNE_CODE_TOKEN must be printable ASCII", "WARPTUNE_CODE_TOKEN")
    return {CODE_TOKEN_HEADER: token} if token else {}


def _segment(value: object) -> str:
    return quote(str(value), safe="")


def _given(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def _json(value: object) -> str:
    try:
        return json.dumps(value, default=_plain, allow_nan=False, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise InvalidInput(f"the request cannot be sent: {error}") from None


def _plain(value: object) -> object:
    """What programs have at hand: NumPy's numbers, torch's dtypes, and any mapping or range."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, range):
        return list(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    if (type(value).__module__, type(value).__name__) == ("torch", "dtype"):
        return str(value).removeprefix("torch.")
    raise TypeError(f"a {type(value).__name__} has no form in JSON")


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
    if response.status_code == 429:
        return QueueFull(detail)
    if response.is_client_error:
        return InvalidInput(detail, field, reason=problem.get("reason"), problem_index=problem.get("problem_index"))
    return Unavailable(detail)
