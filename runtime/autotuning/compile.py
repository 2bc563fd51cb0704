"""Builds candidates on all cores.

A process with a CUDA context cannot fork, and a fresh one could not import the caller's kernel, so threads do it.
Only Triton's front end holds the GIL: its passes, LLVM and ptxas do not.
"""

import contextvars
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from contextlib import suppress
from typing import Any

import triton

from warptune.runtime.autotuning.kernel_call import KernelCall
from warptune.runtime.autotuning.standalone import builds, load

_MOST_THREADS = 32


def build_all(build: Callable[[Any], Any], configs: Sequence[Any]) -> None:
    """Only a head start: a config that fails here fails again at its launch, where its hooks see the error."""
    # Triton allows a context one AsyncCompileMode, and the caller may have its own.
    contextvars.Context().run(_build_all, build, configs)


def _build_all(build: Callable[[Any], Any], configs: Sequence[Any]) -> None:
    threads = ThreadPoolExecutor(min(len(os.sched_getaffinity(0)), _MOST_THREADS), "warptune build")
    pending: dict[Future[Any], Any] = {}
    with threads, triton.AsyncCompileMode(threads, ignore_errors=True):
        try:
            # Few warps mean long code for each thread, and the slowest builds should start first.
            for config in sorted(configs, key=lambda config: config.num_warps or 0):
                with suppress(Exception):
                    binary = build(config)
                    if future := getattr(binary, "future", None):
                        pending[future] = binary
            # The first load compiles a launcher in C, which need not wait for the other builds.
            for future in as_completed(pending):
                with suppress(Exception):
                    load(pending[future].result())
        finally:
            for future in pending:  # after Ctrl-C
                future.cancel()


def fits(call: KernelCall, config: Any) -> bool:
    return builds(call.build, config)
