"""The processes of GPU tests: some that build ahead, and one that holds the GPU until a hang or a fault."""

import multiprocessing
import os
import random
import signal
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import suppress

from warptune.tuner.compile import Builder
from warptune.tuner.process.child import Failure

# Children fork from a process that has imported torch and Triton, but has not touched the GPU as pytest's may have.
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["warptune.tuner.compile", "warptune.tuner.measure.runner"])


def on_all_cores():
    return ProcessPoolExecutor(len(os.sched_getaffinity(0)), CONTEXT)


def build_all(device, cases_and_configs):
    """On every core. One that fails does so again in its test."""
    # Neighbours often share a build, which each would make if they were started together.
    shuffled = random.Random(0).sample(cases_and_configs, len(cases_and_configs))
    with on_all_cores() as pool:
        wait([pool.submit(_build, device, *each) for each in shuffled])


def _build(device, case, config):
    Builder(case.registry(), device).build(case.kernel, case.fields, config)


class GpuChild:
    def __init__(self):
        self._pool = self._pid = None
        self.losses = 0

    def call(self, allowed_s, function, *arguments):
        if self._pool is None:
            self._pool = ProcessPoolExecutor(1, CONTEXT)
            self._pid = self._pool.submit(os.getpid).result()
        try:
            return self._pool.submit(function, *arguments).result(allowed_s)
        except Exception as error:
            if not _leaves_the_gpu_usable(error):
                self.losses += 1
                self.close()
            raise

    def close(self):
        if self._pool is not None:
            with suppress(ProcessLookupError):
                os.kill(self._pid, signal.SIGKILL)
            self._pool.shutdown()
            self._pool = None


def _leaves_the_gpu_usable(error):
    return error.status != "crashed" if isinstance(error, Failure) else isinstance(error, AssertionError)
