"""`WARPTUNE_TUNE_MISSES`: asks the service, in the background, to tune the problems that had no exact result."""

import atexit
import hashlib
import json
import math
import os
import threading
import time
from collections import defaultdict
from collections.abc import Collection, Sequence
from datetime import UTC, datetime
from functools import lru_cache

from warptune._buckets import token_fields
from warptune.errors import WarptuneError
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.lookup.query import Query
from warptune.kernels.lookup.rank import best
from warptune.kernels.lookup.store import Store
from warptune.kernels.lookup.withheld import NothingLeft
from warptune.records import Job, Problem
from warptune.runtime.lookup.sources import Service, log, service, timeout_s

# No model has more shapes of weights than this. Beyond it, a kernel's other sizes evidently change too.
MOST_SHAPES = 64
_SIGNIFICANT_BITS = 3
# In elements: 16 bytes of the narrowest format.
_FULL_ALIGNMENT = 32
_THREAD_NAME = "warptune miss"


def wants_jobs() -> bool:
    return os.environ.get("WARPTUNE_TUNE_MISSES", "").strip().lower() in ("1", "true", "yes", "on")


class Misses:
    def __init__(self) -> None:
        self._shapes: defaultdict[str, set[object]] = defaultdict(set)

    def report(self, query: Query, stores: Sequence[Store]) -> None:
        """The usual rounding can give a problem whose configs are illegal for ours, as m=128 is for m=127 in `tt`."""
        changing = self._changing(query)
        for rounded in (representative, strict_representative):
            problem = parse_problem(query.kernel, rounded(query, changing))
            try:
                answer = best(Query(query.kernel, problem, query.device), stores)
            except NothingLeft:  # A job would only find that again.
                return
            if not query.space.rejects(answer.config):
                break
        if answer.match != "exact":
            ask_for_job(answer.kernel, answer.problem, answer.device)

    def _changing(self, query: Query) -> Collection[str]:
        """The sizes to round. A weight's are tuned as they are."""
        tokens, known = token_fields(query.kernel_name, query.fields), self._shapes[query.kernel_name]
        shape = tuple((name, size) for name, size in query.sizes.items() if name not in tokens)
        if len(known) < MOST_SHAPES:
            known.add(shape)
        return query.sizes.keys() & tokens if shape in known else query.sizes


def representative(query: Query, changing: Collection[str]) -> Problem:
    """One problem for all that lie near it, and less than a doubling from each."""
    tokens, sizes = token_fields(query.kernel_name, query.fields), query.sizes
    return query.fields | {
        name: 1 << round(math.log2(sizes[name])) if name in tokens else _rounded_up(sizes[name]) for name in changing
    }


def strict_representative(query: Query, changing: Collection[str]) -> Problem:
    """It stands for fewer problems, but no size is smaller or better aligned than theirs."""
    return query.fields | {name: _rounded_up_as_aligned(query.sizes[name]) for name in changing}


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
