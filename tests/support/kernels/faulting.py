"""A kernel whose configs fail in the ways that only a GPU can."""

import pydantic
import torch
import triton
import triton.language as tl

from warptune.kernels import Kernel

STATUSES = {
    "good": "ok",
    "illegal_access": "crashed",
    "spin": "timeout",
    "no_compile": "compile_error",
    "needs_a_gpu_to_build": "ok",
    "good_too": "ok",
}


@triton.jit
def copy(x, out, n, BEHAVIOUR: tl.constexpr):
    at = tl.program_id(0) * 256 + tl.arange(0, 255 if BEHAVIOUR == "no_compile" else 256)
    if BEHAVIOUR == "illegal_access":
        tl.store(out + at.to(tl.int64) + 2**44, 1.0)
    if BEHAVIOUR == "spin":
        while tl.load(x, volatile=True) < 1e30:
            pass
    tl.store(out + at, tl.load(x + at, at < n), at < n)


class Faulting(Kernel):
    name = "faulting"

    class Problem(pydantic.BaseModel):
        n: pydantic.PositiveInt

    def space(self, problem, device):
        return {"behaviour": list(STATUSES)}

    def inputs(self, problem, torch_device):
        return (torch.randn(problem.n, device=torch_device),)

    def output(self, problem, torch_device):
        return torch.empty(problem.n, device=torch_device)

    def reference(self, problem, x):
        return x.double()

    def launch(self, problem, config, out, x):
        if config["behaviour"] == "needs_a_gpu_to_build":
            torch.cuda.get_device_properties(x.device)
        copy[(triton.cdiv(problem.n, 256),)](x, out, problem.n, config["behaviour"])
