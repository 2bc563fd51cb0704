"""Which device a launch is for: a real GPU, the interpreter, or the one that a dry run stands in for."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

import torch

from warptune.kernels.core.targets import INTERPRETER_DEVICE
from warptune.records import Device

_stand_in: ContextVar[Device] = ContextVar("stand_in", default=INTERPRETER_DEVICE)


def device_of(tensor: torch.Tensor) -> Device:
    """The device that a launch on this tensor runs on. Unlike `torch.cuda`, it also works in a build's dry run."""
    return gpu_device(tensor.device.index) if tensor.is_cuda else _stand_in.get()


@cache
def gpu_device(index: int) -> Device:
    gpu = torch.cuda.get_device_properties(index)
    target = gpu.gcnArchName.split(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"
    return Device(name=gpu.name, target=target, sm_count=gpu.multi_processor_count, memory_bytes=gpu.total_memory)


@contextmanager
def standing_in_for(device: Device) -> Iterator[None]:
    token = _stand_in.set(device)
    try:
        yield
    finally:
        _stand_in.reset(token)
