"""The Ray actor that holds one GPU of a node, and runs the same worker process as the local pool."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import joblib

from warptune.records import Trial
from warptune.service.pools.ray.bundle import Bundle
from warptune.service.pools.ray.installed_code import installed_code
from warptune.tuner.process.worker import Worker
from warptune.tuner.task import Task, TaskFailed, WorkerLost

# A kind and its content. Records travel as plain values, since a node may have another version of their classes.
Message = tuple[str, Any]
_POLL_S = 0.05


class WarptuneWorker:
    """Its methods run in threads, in no order. So tasks are numbered, and a cancel names its task."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._running = self._cancelled = 0

    def placed(self) -> None:
        """Returns once Ray has given it a GPU."""

    def start(self, bundle: Bundle, gpus_on_node: int) -> Message:
        self._folder = bundle.unpack()
        paths = [*bundle.module_folders_in(self._folder), os.environ.get("PYTHONPATH")]
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
        # Ray shows the worker its own GPU alone, so it cannot tell how many share the cores. joblib obeys this.
        os.environ["LOKY_MAX_CPU_COUNT"] = str(-(-joblib.cpu_count() // gpus_on_node))
        self._worker = Worker(bundle.sources_in(self._folder))
        try:
            return "ready", (self._worker.ready().model_dump(), installed_code())
        except WorkerLost as error:
            return "lost", self._with_service_paths(str(error))

    def outlive_worker(self) -> None:
        while not self._worker.has_died:
            time.sleep(_POLL_S)

    def run(self, number: int, task: dict[str, Any]) -> Iterator[Message]:
        with self._lock:
            if self._cancelled >= number:
                return
            self._running = number
        try:
            with closing(self._worker.run(Task.model_validate(task))) as events:
                for event in events:
                    if isinstance(event, Trial):
                        event.command = event.command and self._with_service_paths(event.command)
                        event.detail = event.detail and self._with_service_paths(event.detail)
                    yield "trial" if isinstance(event, Trial) else "result", event.model_dump()
                    if self._cancelled >= number:  # The cancel reached the worker ahead of the task.
                        return
        except (TaskFailed, WorkerLost) as error:
            yield "failed" if isinstance(error, TaskFailed) else "lost", self._with_service_paths(str(error))

    def cancel(self, number: int) -> None:
        with self._lock:
            self._cancelled = max(self._cancelled, number)
            if self._running == number:
                self._worker.cancel()

    def _with_service_paths(self, text: str) -> str:
        return text.replace(str(self._folder), "")
