"""Problems that are too large are refused before any memory is asked for."""

import pytest
import torch
from support.kernels.tiny import Tiny

from warptune import Device, InvalidInput
from warptune.kernels.core.admission import INTERPRETER_ELEMENTS, admit
from warptune.kernels.core.targets import INTERPRETER_DEVICE
from warptune.kernels.matmul import Matmul

CARD = Device(name="Test Card", target="sm_90", sm_count=132, memory_bytes=80 * 2**30)


def test_the_interpreters_limit_is_named():
    admit(Tiny(), Tiny.Problem(n=INTERPRETER_ELEMENTS // 2), INTERPRETER_DEVICE)
    with pytest.raises(InvalidInput, match=r"n=524289 is too large for cpu-interpreter.*1,048,576"):
        admit(Tiny(), Tiny.Problem(n=INTERPRETER_ELEMENTS // 2 + 1), INTERPRETER_DEVICE)


def test_a_devices_memory_is_named():
    admit(Matmul(), Matmul.Problem(m=32768, n=32768, k=32768), CARD)
    with pytest.raises(InvalidInput, match=r"memory of Test Card.*has 80.0 GiB"):
        admit(Matmul(), Matmul.Problem(m=2**17, n=2**17, k=64), CARD)


def test_sizes_that_overflow_are_refused():
    with pytest.raises(InvalidInput, match="overflow"):
        admit(Tiny(), Tiny.Problem(n=2**62), CARD)


@pytest.mark.parametrize(
    "make",
    [
        lambda n: torch.randn(n, device="cuda"),
        lambda n: torch.randn(n, device=0),
        lambda n: torch.randn(n).cuda(),
        lambda n: torch.randn(n).to(torch.device("cuda:0"), torch.float16),
    ],
)
def test_inputs_that_name_the_gpu_are_measured_without_one(make):
    kernel = type("OnCuda", (Tiny,), {"inputs": lambda self, problem, place: [make(problem.n)]})()
    with pytest.raises(InvalidInput, match="too large for the memory"):
        admit(kernel, Tiny.Problem(n=2**40), CARD)
