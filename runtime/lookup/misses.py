"""`WARPTUNE_TUNE_MISSES`: asks the service, in the background, to tune the problems that had no exact result."""

import atexit
import hashlib
import json
import math
import os
import threading
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from functools import lru_cache

from warptune.errors import WarptuneError
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.lookup.query import Query
from warptune.kernels.lookup.rank import best
from warptune.kernels.lookup.store import Store
from warptune.kernels.lookup.withheld import NothingLeft
from warptune.records import Job, Problem
from warptune.runtime.lookup.sources import Service, log, service, timeout_s

# These change from call to call. The other sizes are mostly a model's, which are best tuned as they are.
_COUNTS = ("m", "batch", "q_len", "kv_len")
_SIGNIFICANT_BITS = 3
# In elements: 16 bytes of the narrowest format.
_FULL_ALIGNMENT = 32
_THREAD_NAME = "warptune miss"


def wants_jobs() -> bool:
    return os.environ.get("WARPTUNE_TUNE_MISSES", "").strip().lower() in ("1", "true", "yes", "on")


def report_miss(query: Query, stores: Sequence[Store]) -> None:
    """The usual rounding can give a problem whose configs are illegal for ours, as k=128 is for k=127."""
    for rounded in (representative, strict_representative):
        try:
            answer = best(Query(query.kernel, parse_problem(query.kernel, rounded(query)), query.device), stores)
        except NothingLeft:  # A job would only find that again.
            return
        if not query.space.rejects(answer.config):
            break
    if answer.match != "exact":
        ask_for_job(answer.kernel, answer.problem, answer.device)


def representative(query: Query) -> Problem:
    """One problem for all that lie near it, and less than a doubling from each."""
    return query.fields | {
        name: 1 << round(math.log2(size)) if name in _COUNTS else _rounded_up(size)
        for name, size in query.sizes.items()
    }


def strict_representative(query: Query) -> Problem:
    """It stands for fewer problems, but no size is smaller or better aligned than theirs."""
    return query.fields | {name: _rounded_up_as_aligned(size) for name, size in query.sizes.items()}


def _rounded_up(size: int) -> int:
    step = 1 << max(0, size.bit_length() - _SIGNIFICANT_BITS)
    return -(-size // step) * step


def _rounded_up_as_aligned(size: int) -> int:
    rounded, alignment = _rounded_up(size), size & -size
    return rounded - alignment if rounded != size and alignment < _FULL_ALIGNMENT else rounded


def ask_for_job(kernel: str, problem: Problem, device: str) -> None:
    if (remote := service()) and not remote.is_down:
        _ask_once(remote, json.dumps({"kernel": kernel, "problems": [problem], "device": device}, sort_keys=True))


@lru_cache(maxsize=4096)
def _ask_once(remote: Service, request: str) -> None:
    # All clients that ask on one day share a job. One that has failed is tried again on the next.
    key = f"miss-{datetime.now(UTC):%Y%m%d}-{hashlib.sha256(request.encode()).hexdigest()}"

    def submit() -> None:
        job = json.loads(request)
        try:
            # The service may have tuned it since. If it has another Triton, a job would give one more stale result.
            if remote.client.best(job["kernel"], job["problems"][0], device=job["device"]).match != "exact":
                remote.client._call(Job, "POST", "/v1/jobs", body=job, headers={"Idempotency-Key": key})
        except WarptuneError as error:
            log.warning("the service took no job for %s: %s", request, error)

    threading.Thread(target=submit, name=_THREAD_NAME, daemon=True).start()


@atexit.register
def finish_asking() -> None:
    """Requests still on their way share one timeout."""
    if asking := [thread for thread in threading.enumerate() if thread.name == _THREAD_NAME]:
        deadline = time.monotonic() + timeout_s()
        for thread in asking:
            thread.join(max(0.0, deadline - time.monotonic()))
