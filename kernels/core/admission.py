"""Refuses a problem that is too large for a device, before any memory is asked for."""

from collections.abc import Sequence

import torch
from pydantic import BaseModel

from warptune.errors import InvalidInput
from warptune.kernels.core.kernel import Kernel
from warptune.kernels.core.problems import sizes
from warptune.kernels.core.tensors import as_tuple, tensors_in, without_data
from warptune.records import INTERPRETER, Device

INTERPRETER_ELEMENTS = 2**20
# For each output element, the reference and the two bounds that verification holds.
_CHECK_BYTES = 12
_GIB = 2**30


def admit(kernel: Kernel, problem: BaseModel, device: Device) -> None:
    try:
        inputs, output = without_data(kernel, problem)
    except Exception as error:
        if "overflow" in str(error).lower():
            raise InvalidInput(f"{_named(problem)} is too large: its tensors' sizes overflow 64 bits") from None
        return  # it needs real tensors; the worker checks those
    admit_tensors(problem, tensors_in(inputs), tensors_in(as_tuple(output)), device)


def admit_tensors(
    problem: BaseModel, inputs: Sequence[torch.Tensor], outputs: Sequence[torch.Tensor], device: Device
) -> None:
    elements = sum(tensor.numel() for tensor in (*inputs, *outputs))
    if device.name == INTERPRETER and elements > INTERPRETER_ELEMENTS:
        raise InvalidInput(
            f"{_named(problem)} is too large for {INTERPRETER}: its tensors hold {elements:,} elements, and the limit "
            f"is {INTERPRETER_ELEMENTS:,}. Use smaller sizes, or a machine with a GPU."
        )
    # Inputs are held twice, to see whether a config changes them.
    needed = sum(2 * tensor.nbytes for tensor in inputs) + sum(
        out.nbytes + _CHECK_BYTES * out.numel() for out in outputs
    )
    if device.memory_bytes is not None and needed > device.memory_bytes:
        raise InvalidInput(
            f"{_named(problem)} is too large for the memory of {device.name}: running and verifying it takes "
            f"{needed / _GIB:,.1f} GiB, and the device has {device.memory_bytes / _GIB:,.1f} GiB."
        )


def _named(problem: BaseModel) -> str:
    return " ".join(f"{name}={size}" for name, size in sizes(problem).items()) or "the problem"
