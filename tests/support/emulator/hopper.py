"""Emulates a Hopper SM: `wgmma`, `cp.async`, and what the kernels' inline assembly computes."""

import threading
from types import SimpleNamespace

import torch
from support.emulator.sm import ASYNC_PROXY, Emulator
from support.emulator.values import Memory, poison, value

_LANES = 32


class Product:
    """A `wgmma` under way. It is no value until a wait has covered it, and its operands must last as long."""

    def __init__(self, a, b, total, adds):
        self._read = [(each.data, _bits(each.data).clone()) for each in (a, b) if isinstance(each, Memory)]
        result = a.data.float() @ b.data.float()
        assert result.shape == total.shape
        if adds:
            result = result + (total.result if isinstance(total, Product) else total)
        self.result, self.shape, self.done = value(result), result.shape, False

    def finish(self):
        for now, before in self._read:
            assert torch.equal(_bits(now), before), "an operand changed under its product"
        self.done = True


def _bits(data):
    return data.view(torch.int8 if data.itemsize == 1 else torch.int16)


def _multiply(a, b, total, *, use_acc=True, is_async):
    assert is_async
    threading.current_thread().products.append(product := Product(a, b, total, use_acc))
    return product


def wait_for_products(pending):
    role = threading.current_thread()
    role.pause()
    while len(role.products) > pending:
        role.products.popleft().finish()


def _wait_for_results(pending, deps):
    wait_for_products(pending)
    results = tuple(each.result if isinstance(each, Product) and each.done else each for each in deps)
    return results[0] if len(results) == 1 else results


def _assembly(code, constraints, operands, dtype, is_pure, pack):
    [values] = operands
    if code.startswith("cvt.rn"):
        assert code == f"cvt.rn.{'bf16' if dtype == torch.bfloat16 else 'f16'}x2.f32 $0, $2, $1;"
        return values.to(dtype)
    assert code == "", f"the emulator does not know {code!r}"
    return values + 0


class Hopper(Emulator):
    """`cp.async` is an engine apart from TMA's, as neither keeps order with the other."""

    engines = ("copies", "small copies")

    def builtins(self):
        common = super().builtins()
        common["gl"].inline_asm_elementwise = _assembly
        hopper = SimpleNamespace(
            **ASYNC_PROXY, mbarrier=common["mbarrier"], warpgroup_mma_init=lambda total: total,
            warpgroup_mma=_multiply, warpgroup_mma_wait=_wait_for_results,
        )  # fmt: skip
        async_copy = SimpleNamespace(mbarrier_arrive=self._arrive_after_copies)
        return common | {"hopper": hopper, "async_copy": async_copy, "copy_async": self._copy}

    def _copy(self, buffer, pointers, mask):
        values = pointers.load(mask, 0)  # `cp.async` fills what is masked with zeros
        assert values.shape == buffer.shape
        poison(buffer.data)
        self._engines["small copies"].append(lambda: buffer.data.copy_(values))

    def _arrive_after_copies(self, barrier, increment_count=True):
        """Every lane of the role does."""
        lanes = _LANES * threading.current_thread().warps
        barrier.pending += lanes * increment_count
        self._engines["small copies"].append(lambda: barrier.arrive(lanes))
