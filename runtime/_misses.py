"""Asks the service, in the background, to tune what a program has missed."""

import hashlib
import json
import math
import os
import threading
from datetime import UTC, datetime
from functools import lru_cache

from warptune.errors import WarptuneError
from warptune.kernels.question import Question
from warptune.records import Job, Problem
from warptune.runtime._sources import Service, log, service

# These change from call to call. The other sizes are mostly a model's, which are best tuned as they are.
_COUNTS = ("m", "batch", "q_len", "kv_len")
_SIGNIFICANT_BITS = 3


def wants_jobs() -> bool:
    return os.environ.get("WARPTUNE_TUNE_MISSES", "").strip().lower() in ("1", "true", "yes", "on")


def representative(question: Question) -> Problem:
    """One problem for all that lie near it, and less than a doubling from each."""
    return question.fields | {name: _rounded(name, size) for name, size in question.sizes.items()}


def _rounded(name: str, size: int) -> int:
    if name in _COUNTS:
        return 1 << round(math.log2(size))
    step = 1 << max(0, size.bit_length() - _SIGNIFICANT_BITS)
    return -(-size // step) * step


def ask_for_job(kernel: str, problem: Problem, device: str) -> None:
    if (remote := service()) and not remote.is_down:
        _ask_once(remote, json.dumps({"kernel": kernel, "problems": [problem], "device": device}, sort_keys=True))


@lru_cache(maxsize=4096)
def _ask_once(remote: Service, request: str) -> None:
    # All clients that ask on one day share a job. One that has failed is tried again on the next.
    key = f"miss-{datetime.now(UTC):%Y%m%d}-{hashlib.sha256(request.encode()).hexdigest()}"

    def submit() -> None:
        try:
            remote.client._call(Job, "POST", "/v1/jobs", body=json.loads(request), headers={"Idempotency-Key": key})
        except WarptuneError as error:
            log.warning("the service took no job for %s: %s", request, error)

    threading.Thread(target=submit, name="warptune miss", daemon=True).start()
