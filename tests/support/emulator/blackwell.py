"""Emulates a Blackwell SM: tensor memory, and the one queue of `tcgen05` copies and MMAs, block-scaled ones too."""

import threading
from types import SimpleNamespace

import torch
from support.emulator.sm import ASYNC_PROXY, Emulator, allocate
from support.emulator.values import Memory, nothing

from warptune.kernels.scaled.formats.elements import E2M1, E4M3, E8M0, bits_of


class Blackwell(Emulator):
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


_ELEMENTS = {"e4m3": E4M3.decode, "e2m1": E2M1.decode}


class Bytes(Memory):
    """Read anew at each use, as torch has no view for the scales' order and a copy would hide a missing wait."""

    def __init__(self, read):
        self._read, self.shape = read, read().shape

    @property
    def data(self):
        return self._read()

    def index(self, index):
        part = super().index(index)
        return Bytes(lambda: part.data)

    def reshape(self, shape):
        return Bytes(lambda: self.data.reshape(shape))

    def permute(self, order):
        return Bytes(lambda: self.data.permute(order))


class ScaledBlackwell(Blackwell):
    def builtins(self):
        common = super().builtins()
        vars(common["gl"]).update(allocate_shared_memory=_allocate, num_warps=self._own_warps)
        vars(common["blackwell"]).update(
            allocate_tensor_memory=_allocate, tcgen05_copy=self._copy, tcgen05_mma_scaled=self._multiply_scaled
        )
        return common | {"hopper": common["blackwell"]}  # the shared staging code fences and waits under this name

    def _own_warps(self):
        return getattr(threading.current_thread(), "warps", self._warps)

    def _copy(self, source, target):
        assert source.shape == target.shape
        self._engines["products"].append(lambda: bits_of(target.data).copy_(bits_of(source.data)))

    def _multiply_scaled(self, a, b, total, scales_a, scales_b, element_a, element_b, use_acc):
        adds = float(use_acc)

        def multiply():
            left, right = _decoded(a.data, scales_a.data, element_a), _decoded(b.data.T, scales_b.data, element_b)
            total.data.addmm_(left, right.T, beta=adds)

        self._engines["products"].append(multiply)


def _allocate(dtype, shape, layout):
    memory = allocate(dtype, shape, layout)
    return memory if dtype.itemsize > 1 else Bytes(lambda: memory.data)


def _decoded(rows, scales, element):
    values = _ELEMENTS[element](bits_of(rows))
    factors = (E8M0 if scales.dtype == torch.uint8 else E4M3).decode(bits_of(scales))
    return values * factors.repeat_interleave(values.shape[1] // factors.shape[1], 1)
