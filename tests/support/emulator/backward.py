"""What the backward pass needs beyond a Hopper SM: TMA's additions, and the plain kernels that run before and after."""

import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import torch
from support.emulator.hopper import Hopper
from support.emulator.launch import emulating
from support.emulator.sm import allocate
from support.emulator.values import Memory, nothing, value

from warptune.kernels.attention_backward.common import preprocess, splits
from warptune.kernels.attention_backward.hopper import launch

_KERNELS = [
    (preprocess, "attention_statistics"),
    (preprocess, "attention_sink_gradients"),
    (launch, "hopper_attention_backward"),
    (launch, "attention_round_dq"),
    (splits, "attention_sum_splits"),
]


class SharedMemory(Memory):
    """Unlike tensor memory, it is sliced along any axis."""

    def index(self, index):
        return SharedMemory(super().index(index).data)

    def reshape(self, shape):
        return SharedMemory(self.data.view(shape))

    def slice(self, first, count, axis=0):
        return SharedMemory(self.data.narrow(axis, first, count))


def _allocate(dtype, shape, layout):
    memory = allocate(dtype, shape, layout)
    return SharedMemory(memory.data) if isinstance(memory, Memory) else memory


def _add(target, corner, buffer):
    """It reads the buffer only when it is waited for."""
    inside, held = target.overlap(corner, buffer)
    assert inside.shape == buffer.shape, "an addition outside its tensor"
    threading.current_thread().stores.append((SimpleNamespace(copy_=inside.add_), held))


class Backward(Hopper):
    def builtins(self):
        common = super().builtins()
        others = common["gl"].inline_asm_elementwise

        def assembly(code, constraints, operands, dtype, is_pure, pack):
            if code == "shr.u32 $0, $1, 31;":
                return int(operands[0] < 0)
            if code == "tanh.approx.f32 $0, $1;":
                return operands[0].tanh()
            return others(code, constraints, operands, dtype, is_pure, pack)

        vars(common["gl"]).update(
            inline_asm_elementwise=assembly, allocate_shared_memory=_allocate, NVMMASharedLayout=nothing,
            arange=lambda first, end, layout=None: value(torch.arange(first, end, dtype=torch.int32)),
            zeros=lambda shape, dtype, layout=None: value(torch.zeros(shape, dtype=dtype)),
        )  # fmt: skip
        return common | {"tma_add": _add, "let_later_start": nothing, "wait_for_earlier": nothing}


@contextmanager
def emulating_backward(priorities, device):
    with ExitStack() as stack:
        for module, name in _KERNELS:
            stack.enter_context(emulating(module, name, Backward, priorities, device))
        yield
