"""A kernel's real launcher on the emulator, checked against the kernel's reference."""

import math
from contextlib import contextmanager
from unittest import mock

import torch

from warptune.kernels.attention import reference
from warptune.kernels.attention.inputs import empty_outputs, random_tensors
from warptune.kernels.attention.kernel import Attention
from warptune.kernels.core.launching import standing_in_for
from warptune.records import Device

CPU = torch.device("cpu")


@contextmanager
def emulating(launcher, name, emulator, priorities, device):
    """The kernel that the module `launcher` knows as `name` then runs on `emulator`."""
    with mock.patch.object(launcher, name, emulator(getattr(launcher, name), priorities)), standing_in_for(device):
        yield


def small_device(target, sm_count):
    """With so few SMs a persistent program has several tiles of a small problem."""
    return Device(name="emulator", target=target, sm_count=sm_count)


def assert_within(got, wanted, tolerance):
    torch.testing.assert_close(got.float(), wanted, rtol=tolerance.relative, atol=tolerance.absolute)


def check_scaled(space, config):
    """Inside `emulating`."""
    kernel, problem = space.kernel, space.problem
    assert space.rejects(config) is None
    torch.manual_seed(0)
    inputs = kernel.inputs(problem, CPU)
    out = kernel.initial(problem, *inputs) if problem.grouped else kernel.output(problem, CPU).fill_(math.nan)
    kernel.launch(problem, config, out, *inputs)
    assert_within(out, kernel.reference(problem, *inputs), kernel.tolerance(problem))


def check_attention(launch, problem, config, logit_gain=1.0, twist=lambda tensors: tensors):
    torch.manual_seed(0)
    out, lse = (None if each is None else each.fill_(math.nan) for each in empty_outputs(problem, CPU))
    tensors = twist(random_tensors(problem, CPU))
    tensors = tensors._replace(out=out, lse=lse, scale=tensors.scale * logit_gain)
    launch(problem, config, tensors)
    (wanted, wanted_lse), tolerance = reference.attention(problem, tensors), Attention().tolerance(problem)
    assert_within(out, wanted, tolerance[0] if problem.lse else tolerance)
    if problem.lse:
        assert_within(lse, wanted_lse, tolerance[1])
