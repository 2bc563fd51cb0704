"""A kernel whose configs misbehave in every way that the tuner must survive."""

import os
import time

import pydantic
import torch
import triton
import triton.language as tl

from warptune.kernels import Kernel

STATUSES = {
    "good": "ok",
    "abort": "crashed",
    "hang": "timeout",
    "raise": "crashed",
    "write_nothing": "wrong",
    "write_half": "wrong",
    "write_past": "wrong",
    "nan": "wrong",
    "change_input": "wrong",
    "good_too": "ok",
}
BLOCK = 256


@triton.jit
def double(x, out, n, stop, BEHAVIOUR: tl.constexpr, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    values = 2 * tl.load(x + at, at < n, 0.0)
    if BEHAVIOUR == "nan":
        values = tl.where(at == n // 2, float("nan"), values)
    if BEHAVIOUR == "change_input":
        tl.store(x + at, values, at == n - 1)
    tl.store(out + at, values, at < stop)


class Hostile(Kernel):
    name = "hostile"

    class Problem(pydantic.BaseModel):
        n: pydantic.PositiveInt

    def space(self, problem, device):
        return {"behaviour": list(STATUSES)}

    def inputs(self, problem, torch_device):
        return (torch.randn(problem.n, device=torch_device),)

    def output(self, problem, torch_device):
        return torch.empty(problem.n, device=torch_device)

    def reference(self, problem, x):
        return 2 * x.double()

    def launch(self, problem, config, out, x):
        behaviour, n = config["behaviour"], problem.n
        if behaviour == "abort":
            os.abort()
        if behaviour == "hang":
            time.sleep(3600)
        if behaviour == "raise":
            raise RuntimeError("this config <b>always</b> raises")
        stop = {"write_nothing": 0, "write_half": n // 2, "write_past": n + 1}.get(behaviour, n)
        double[(triton.cdiv(n + 1, BLOCK),)](x, out, n, stop, behaviour, BLOCK)
