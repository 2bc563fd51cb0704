"""A correct kernel that prints, from Python and from below it, and that has a suite and a cost."""

import os

import pydantic
import torch
import triton
import triton.language as tl

from warptune.kernels import Kernel

print("noise at import")


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


class Noisy(Kernel):
    """Doubles [bold]a vector[/oops]."""

    name = "noisy"

    class Problem(pydantic.BaseModel):
        n: pydantic.PositiveInt
        note: str = "none"

    def space(self, problem, device):
        return {"block": [32, 64, 128], "masked": [True]}

    def inputs(self, problem, torch_device):
        return (torch.randn(problem.n, device=torch_device),)

    def output(self, problem, torch_device):
        return torch.empty(problem.n, device=torch_device)

    def reference(self, problem, x):
        return 2 * x.double()

    def launch(self, problem, config, out, x):
        os.write(1, b"noise at launch\n")
        double[(triton.cdiv(problem.n, config["block"]),)](x, out, problem.n, config["block"])

    def cost(self, problem):
        return problem.n, 8 * problem.n

    def suites(self):
        return {"pair": [{"n": 40}, {"n": 70}]}
