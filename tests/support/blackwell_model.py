"""The model of an SM, with Blackwell's tensor memory and its matrix unit, which works through one queue."""

from types import SimpleNamespace

from support.sm_model import ASYNC_PROXY, Machine, allocate
from support.sm_values import nothing


class Blackwell(Machine):
    engines = ("copies", "products")

    def builtins(self):
        common = super().builtins()
        blackwell = SimpleNamespace(
            **ASYNC_PROXY, mbarrier=common["mbarrier"], allocate_tensor_memory=allocate, TensorMemoryLayout=nothing,
            tcgen05_mma=self._multiply, tcgen05_commit=lambda barrier: self._engines["products"].append(barrier.arrive),
        )  # fmt: skip
        return common | {"blackwell": blackwell, "tensor_memory_registers": nothing}

    def _multiply(self, a, b, total, use_acc):
        adds = float(use_acc)
        self._engines["products"].append(lambda: total.data.addmm_(a.data.float(), b.data.float(), beta=adds))
