"""Where a program's results come from and go to: the service, the local database and the shipped files.

A service or database that fails or is slow costs one timeout and one warning, and is then left alone.
"""

import hashlib
import json
import logging
import math
import os
import threading
import uuid
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from functools import cache, cached_property, lru_cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import platformdirs
from pydantic import TypeAdapter, ValidationError

from warptune._job_methods import all_pages
from warptune._shipped import packed_results, read_results, shipped_jobs
from warptune.client import Client
from warptune.errors import InvalidInput, NotFound, Unavailable, WarptuneError
from warptune.kernels.lookup.query import Query
from warptune.kernels.lookup.rank import precedence
from warptune.kernels.lookup.store import MemoryStore
from warptune.records import Job, NoResult, Problem, Result, Trial, Tuning, WrongConfig, device_key

if TYPE_CHECKING:
    from warptune.db.core.database import Database

_Reply = TypeVar("_Reply")
_USUAL_TIMEOUT_S = 2.0
_MOST_JOBS, _MOST_TRIALS = 100, 1_000
_WRONG_CONFIGS = TypeAdapter(list[WrongConfig])

log = logging.getLogger("warptune.runtime")


class _Known(NamedTuple):
    winners: list[Result]
    wrong: list[WrongConfig]


class Source(ABC):
    name: str

    def __init__(self) -> None:
        self.is_down = False

    def results(
        self, kernel: str, device: str, problem: Problem | None = None, *, winners: bool = True
    ) -> list[Result] | None:
        """The newest first, or None if the source is down. `problem` is an opaque one, and must match whole."""
        found = self._attempt(lambda: self._results(kernel, device, problem or {}, winners))
        return found and [result for result in found if problem in (None, result.problem)]

    def jobs(self, kernel: str) -> list[Job]:
        """The latest that succeeded."""
        return self._attempt(lambda: self._jobs(kernel)) or []

    def trials(self, job_id: int) -> list[Trial]:
        """The job's first ones."""
        return self._attempt(lambda: self._trials(job_id)) or []

    def publish(self, tuning: Tuning) -> bool:
        """Whether it is stored. Its problem is an opaque one. A refusal, such as of a read-only token, is logged."""

        def stored() -> bool:
            try:
                self._publish(tuning)
            except Unavailable:
                raise
            except WarptuneError as refusal:
                log.warning("%s did not store the result for %s: %s", self.name, _subject(tuning).kernel, refusal)
                return False
            return True

        return bool(self._attempt(stored))

    def _attempt(self, work: Callable[[], _Reply]) -> _Reply | None:
        if self.is_down:
            return None
        try:
            return self._run(work)
        except WarptuneError as error:
            self.is_down = True
            log.warning("warptune goes on without %s: %s", self.name, error)
            return None

    def _run(self, work: Callable[[], _Reply]) -> _Reply:
        return _within_timeout(work)

    @abstractmethod
    def _results(self, kernel: str, device: str, problem: Problem, winners: bool) -> list[Result]: ...

    @abstractmethod
    def _jobs(self, kernel: str) -> list[Job]: ...

    @abstractmethod
    def _trials(self, job_id: int) -> list[Trial]: ...

    @abstractmethod
    def _publish(self, tuning: Tuning) -> None: ...


class Service(Source):
    def __init__(self, url: str) -> None:
        super().__init__()
        # Work that nobody waits for any more may still finish, so the client's own timeout is the usual long one.
        self.client = Client(url, retry_seconds=0)
        self.name = "the service"

    def winners(self, kernel: str, device: str, keep: Callable[[_Known], None]) -> _Known | None:
        """With the kernel's wrong configs. `keep` gets them even if they come too late for this process."""

        def fetch() -> _Known:
            wrong: list[WrongConfig] = []
            try:
                # This process judges them by its own code, which also saves the service the time.
                wrong = list(self.client.wrong_configs(kernel=kernel))
                winners = list(self.client.results(kernel=kernel, device=device, winners=True, unchecked=True))
            except NotFound:  # It has never heard of the kernel or the device, or it is of release 0.1.0.
                winners = self._results(kernel, device, {}, True)
            keep(found := _Known(winners, wrong))
            return found

        return self._attempt(fetch)

    def _results(self, kernel: str, device: str, problem: Problem, winners: bool) -> list[Result]:
        given = {name: value for name, value in problem.items() if value is not None}
        try:
            return list(self.client.results(kernel=kernel, device=device, problem=given, winners=winners))
        except NotFound:  # It has never heard of the device or the kernel.
            return []

    def _jobs(self, kernel: str) -> list[Job]:
        try:
            return list(islice(self.client.jobs(state="succeeded", kernel=kernel), _MOST_JOBS))
        except NotFound:  # It has never heard of the kernel.
            return []

    def _trials(self, job_id: int) -> list[Trial]:
        return list(islice(self.client.trials(job_id), _MOST_TRIALS))

    def _publish(self, tuning: Tuning) -> None:
        try:
            self.client.publish_tuning(tuning)
        except NotFound:  # It is of release 0.1.0.
            if tuning.result:
                self.client.publish(tuning.result)


class LocalDatabase(Source):
    """`warptune.db` is imported late, as SQLAlchemy is slow to load."""

    def __init__(self, url: str | None) -> None:
        super().__init__()
        self._url, self.name = url, "the local database"

    @cached_property
    def _file(self) -> Path | None:
        from warptune.db.core.urls import resolve_url

        url = resolve_url(self._url)
        return Path(str(url.database)) if url.drivername == "sqlite" else None

    @cached_property
    def _database(self) -> "Database":
        from warptune.db.core.database import Database

        return Database(self._url)

    def _run(self, work: Callable[[], _Reply]) -> _Reply:
        return work() if self._file else _within_timeout(work)

    def _results(self, kernel: str, device: str, problem: Problem, winners: bool) -> list[Result]:
        if self._file and not self._file.exists():
            return []
        from warptune.db.core.paging import LARGEST_PAGE, Window
        from warptune.db.results import FieldMatch, ResultFilter, list_results

        wanted = ResultFilter(kernel, device, {name: [FieldMatch(value)] for name, value in problem.items()}, winners)
        return list(all_pages(lambda cursor: list_results(self._database, wanted, Window.of(LARGEST_PAGE, cursor))))

    def wrong_configs(self, kernel: str) -> list[WrongConfig]:
        def read() -> list[WrongConfig]:
            if self._file and not self._file.exists():
                return []
            from warptune.db.core.paging import LARGEST_PAGE, Window
            from warptune.db.wrong_configs import list_wrong_configs

            database = self._database
            return list(all_pages(lambda cursor: list_wrong_configs(database, kernel, Window.of(LARGEST_PAGE, cursor))))

        return self._attempt(read) or []

    def _jobs(self, kernel: str) -> list[Job]:
        if self._file and not self._file.exists():
            return []
        from warptune.db.core.paging import Window
        from warptune.db.jobs import list_jobs

        return list_jobs(self._database, "succeeded", kernel, Window(_MOST_JOBS)).items

    def _trials(self, job_id: int) -> list[Trial]:
        from warptune.db.core.paging import Window
        from warptune.db.trials import list_trials

        return [trial for _, trial in list_trials(self._database, job_id, None, Window(_MOST_TRIALS))]

    def _publish(self, tuning: Tuning) -> None:
        from warptune.db.finished_jobs import add_tuning
        from warptune.db.problems import KeyedProblem

        subject = _subject(tuning)
        key = json.dumps(subject.problem, sort_keys=True, separators=(",", ":"))
        problem = KeyedProblem(subject.kernel, subject.problem, key, key, {})
        add_tuning(self._database, problem, tuning, precedence)


def _subject(tuning: Tuning) -> Result | NoResult:
    subject = tuning.result or tuning.failure
    assert subject
    return subject


def source() -> Source:
    return service() or local_database()


def service() -> Service | None:
    url = os.environ.get("WARPTUNE_SERVER")
    return _service(url, os.getpid()) if url else None


def local_database() -> LocalDatabase:
    return _local_database(os.environ.get("WARPTUNE_DB"), os.getpid())


# By process too: a forked child must not share its parent's connections.
@lru_cache(maxsize=8)
def _service(url: str, process: int) -> Service:
    return Service(url)


@lru_cache(maxsize=8)
def _local_database(url: str | None, process: int) -> LocalDatabase:
    return LocalDatabase(url)


def stores_for(query: Query) -> list[MemoryStore]:
    """For the query's kernel and device, in the order of preference. Each is read once, when it is first needed."""
    kernel, device = query.kernel_name, query.device.name
    fetched = cache(lambda: _fetched(remote, kernel, device) if (remote := service()) else _Known([], []))
    local = local_database()
    return [
        MemoryStore(query, lambda: fetched().winners, lambda: fetched().wrong),
        MemoryStore(query, lambda: local.results(kernel, device) or [], lambda: local.wrong_configs(kernel)),
        MemoryStore(query, lambda: [result for files in shipped_jobs() for result in files.read_results()]),
    ]


def _fetched(remote: Service, kernel: str, device: str) -> _Known:
    """What the service knows, or while it is down what it gave last."""
    name = hashlib.sha256(json.dumps([remote.client.url, kernel, device_key(device)]).encode()).hexdigest()[:32]
    file = platformdirs.user_cache_path("warptune", appauthor=False) / "results-v1" / f"{name}.jsonl.gz"
    wrong_file = file.with_name(f"{name}.wrong.json")
    if (known := remote.winners(kernel, device, lambda arrived: _save_copy(file, wrong_file, arrived))) is not None:
        return known
    try:
        wrong = _WRONG_CONFIGS.validate_json(wrong_file.read_bytes()) if wrong_file.exists() else []
        return _Known(read_results(file) if file.exists() else [], wrong)
    except (InvalidInput, OSError, ValidationError) as error:
        log.warning("warptune goes on without its copy of the service's results: %s", error)
        return _Known([], [])


def _save_copy(file: Path, wrong_file: Path, known: _Known) -> None:
    try:
        if known.wrong or wrong_file.exists():
            replace_file(wrong_file, _WRONG_CONFIGS.dump_json(known.wrong))
        replace_file(file, packed_results(known.winners, level=1))
    except OSError as error:
        log.warning("warptune cannot keep a copy of the service's results: %s", error)


def replace_file(file: Path, content: bytes) -> None:
    """A reader sees the old content or the new, and never a part."""
    file.parent.mkdir(parents=True, exist_ok=True)
    temporary = file.parent / f".{file.name}.{uuid.uuid4().hex}"
    try:
        temporary.write_bytes(content)
        temporary.replace(file)
    finally:
        temporary.unlink(missing_ok=True)


def timeout_s() -> float:
    text = os.environ.get("WARPTUNE_TIMEOUT") or _USUAL_TIMEOUT_S
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < threading.TIMEOUT_MAX:
        raise InvalidInput(f"WARPTUNE_TIMEOUT must be a positive number of seconds, not {text!r}", "WARPTUNE_TIMEOUT")
    return seconds


def _within_timeout(work: Callable[[], _Reply]) -> _Reply:
    """A socket's timeout covers neither a name look-up nor a reply that trickles in, so a thread does the waiting."""
    outcome: Future[_Reply] = Future()

    def run() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    seconds = timeout_s()
    threading.Thread(target=run, name="warptune source", daemon=True).start()
    try:
        return outcome.result(seconds)
    except TimeoutError:
        raise Unavailable(f"it gave no answer within {seconds:g} s (WARPTUNE_TIMEOUT)") from None
