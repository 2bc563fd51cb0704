"""A kernel whose trials take as long as the problem says, so that a test can act in the middle of a job."""

import time

import pydantic
import torch
import triton
import triton.language as tl

from warptune.kernels import Kernel


@triton.jit
def negate(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, -tl.load(x + at, at < n), at < n)


class Paced(Kernel):
    name = "paced"

    class Problem(pydantic.BaseModel):
        n: pydantic.PositiveInt
        pause_ms: pydantic.NonNegativeInt = 0

    def space(self, problem, device):
        return {"block": [64, 128, 256, 512, 1024], "num_warps": [1, 2, 4, 8], "num_stages": [1, 2]}

    def inputs(self, problem, torch_device):
        return (torch.randn(problem.n, device=torch_device),)

    def output(self, problem, torch_device):
        return torch.empty(problem.n, device=torch_device)

    def reference(self, problem, x):
        return -x.double()

    def launch(self, problem, config, out, x):
        time.sleep(problem.pause_ms / 1000)
        grid = (triton.cdiv(problem.n, config["block"]),)
        negate[grid](x, out, problem.n, config["block"], num_warps=config["num_warps"], num_stages=config["num_stages"])
