"""Which device a launch is for: a real GPU, the interpreter, or the one that a dry run stands in for."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from typing import Any

import torch

from warptune.kernels.core.targets import INTERPRETER_DEVICE
from warptune.records import Device

_PCI_DEVICES = Path("/sys/bus/pci/devices")
_stand_in: ContextVar[Device] = ContextVar("stand_in", default=INTERPRETER_DEVICE)


def device_of(tensor: torch.Tensor) -> Device:
    """The device that a launch on this tensor runs on. Unlike `torch.cuda`, it also works in a build's dry run."""
    return gpu_device(tensor.device.index) if tensor.is_cuda else _stand_in.get()


@cache
def gpu_device(index: int) -> Device:
    gpu = torch.cuda.get_device_properties(index)
    on_amd = bool(torch.version.hip)
    return Device(
        name=gpu.name,
        target=gpu.gcnArchName.split(":")[0] if on_amd else f"sm_{gpu.major}{gpu.minor}",
        sm_count=gpu.multi_processor_count,
        memory_bytes=gpu.total_memory,
        # Not every build of torch for ROCm tells it.
        shared_bytes=getattr(gpu, "shared_memory_per_block" if on_amd else "shared_memory_per_block_optin", None),
        pci_id=_pci_id(gpu) if on_amd else None,
    )


def _pci_id(gpu: Any) -> int | None:
    """What torch calls `pci_device_id` is the card's slot, and not its model."""
    address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}"
    file = min(_PCI_DEVICES.glob(f"{address}.?/device"), default=None)
    return int(file.read_text(), 16) if file else None


@contextmanager
def standing_in_for(device: Device) -> Iterator[None]:
    token = _stand_in.set(device)
    try:
        yield
    finally:
        _stand_in.reset(token)
