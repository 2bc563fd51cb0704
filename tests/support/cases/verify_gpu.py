"""What verification's GPU test runs in a process of its own."""

import time

import torch

from warptune.tuner.measure.repeat import LAUNCHES, intermittent_fault
from warptune.tuner.measure.verify import Expectation


def check_masked_product(shape, device="cuda"):
    """A product with large rows and a mask. Returns the seconds that the tolerance and the repeated launches took."""
    torch.manual_seed(0)
    a, b = torch.randn(*shape[:-1], 64, device=device), torch.randn(64, shape[-1], device=device).bfloat16()
    a[..., ::50, :] *= 1e4
    a, hidden = a.bfloat16(), torch.arange(shape[-1], device=device) % 8 == 7
    expected, out = (a.float() @ b.float()).masked_fill_(hidden, -1e9), a @ b
    launches = iter(range(LAUNCHES))

    def launch():
        torch.matmul(a, b, out=out).masked_fill_(hidden, -1e9)
        if next(launches) % 12 == 0:
            out.view(-1)[shape[-1]].add_(2)

    Expectation("out", out, expected, None)  # loads its kernels
    started = time.perf_counter()
    expectation = Expectation("out", out, expected, None)
    assert expectation.mismatch(out.masked_fill_(hidden, -1e9)) is None
    built = time.perf_counter()
    fault = intermittent_fault(launch, lambda: expectation.poison(out), lambda: expectation.is_wrong(out))
    assert f"{LAUNCHES // 12} of {LAUNCHES}" in fault
    return built - started, time.perf_counter() - built
