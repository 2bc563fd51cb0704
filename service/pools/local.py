"""The pool of this machine's GPUs."""

from collections.abc import Callable, Sequence
from functools import partial

from warptune.service.pools.base import Slot
from warptune.service.pools.supervisor import SupervisedPool
from warptune.tuner.process.worker import Worker


class LocalPool(SupervisedPool):
    """One worker for each visible GPU, or one for the interpreter. The first worker tells how many there are."""

    def __init__(
        self, kernels: Sequence[str], on_change: Callable[[], None], generation: Callable[[], int] = lambda: 0
    ) -> None:
        super().__init__(on_change, generation)
        self._kernels = tuple(kernels)
        self._add_gpus(1)

    def _add_gpus(self, count: int) -> None:
        for index in range(count):
            self._add_gpu(index, f"GPU {index}", partial(_LocalWorker, self._kernels, index, self._add_gpus))


class _LocalWorker(Worker):
    def __init__(self, kernels: Sequence[str], gpu: int, on_gpu_count: Callable[[int], None]) -> None:
        super().__init__(kernels, gpu)
        self._on_gpu_count = on_gpu_count

    def slot(self, held_up: Callable[[str | None], None]) -> Slot:
        info = self.ready()
        self._on_gpu_count(info.gpu_count)
        return Slot(info.device, self)
