"""Kernels for the tuner's tests."""

import faulthandler
import os
import time

import pydantic
import torch
import triton
import triton.language as tl

from warptune.kernels import Kernel


@triton.jit
def double(x, out, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + at, 2 * tl.load(x + at, at < n), at < n)


class Double(Kernel):
    name = "double"

    class Problem(pydantic.BaseModel):
        n: pydantic.PositiveInt

    def space(self, problem, device):
        return {"block": [256, 1024, 4096], "num_warps": [2, 4, 8]}

    def inputs(self, problem, torch_device):
        return (torch.randn(problem.n, device=torch_device),)

    def output(self, problem, torch_device):
        return torch.empty(problem.n, device=torch_device)

    def reference(self, problem, x):
        return 2 * x.double()

    def launch(self, problem, config, out, x):
        grid = (triton.cdiv(problem.n, config["block"]),)
        double[grid](x, out, problem.n, config["block"], num_warps=config["num_warps"])


class Tiring(Double):
    """`tiring` is much the faster, but stops writing after its trial."""

    name = "tiring"
    launches = 0

    def space(self, problem, device):
        return {"way": ["tiring", "steady"]}

    def launch(self, problem, config, out, x):
        if config["way"] == "steady":
            time.sleep(0.2)
        else:
            self.launches += 1
        if config["way"] == "steady" or self.launches <= 2:
            out.copy_(2 * x)


class Racy(Tiring):
    """`racy` is much the faster, but one element of each tenth launch is wrong."""

    name = "racy"

    def space(self, problem, device):
        return {"way": ["racy", "steady"]}

    def launch(self, problem, config, out, x):
        out.copy_(2 * x)
        if config["way"] == "steady":
            time.sleep(0.02)
        else:
            self.launches += 1
            out[3] += self.launches % 10 == 0


class Blank(Double):
    name = "blank"

    def inputs(self, problem, torch_device):
        return (torch.zeros(problem.n, device=torch_device),)


class ColdStart(Double):
    """Only its first launch in a process is slow."""

    name = "cold_start"
    pause_s = 1.0

    def launch(self, problem, config, out, x):
        time.sleep(self.pause_s)
        self.pause_s = 0
        out.copy_(2 * x)


class Hopeless(Double):
    name = "hopeless"

    def space(self, problem, device):
        return {"first": range(100), "second": range(100)}

    def launch(self, problem, config, out, x):
        out.copy_(x)


class BadReference(Double):
    name = "bad_reference"

    def reference(self, problem, x):
        return x.missing


@triton.jit
def square(x, out, SIDE: tl.constexpr, DEPTH: tl.constexpr):
    tile = tl.load(x + tl.arange(0, SIDE)[:, None] * DEPTH + tl.arange(0, DEPTH)[None, :])
    tl.store(out + tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :], tl.dot(tile, tl.trans(tile)))


class Unbuildable(Double):
    """Each config but `good` goes wrong in its own way as it is built."""

    name = "unbuildable"

    def space(self, problem, device):
        return {"fault": ["good", "odd_block", "many_warps", "much_shared", "abort", "hang", "reads_data"]}

    def launch(self, problem, config, out, x):
        fault = config["fault"]
        if fault == "abort":
            faulthandler.disable()  # pytest's, which would print to the terminal
            os.write(2, b"last words")
            os.abort()
        if fault == "hang":
            time.sleep(3600)
        if fault == "reads_data":
            x[0].item()
        if fault == "much_shared":
            square[(1,)](x.half(), out, 64, 2048, num_warps=16)
        block, warps = 100 if fault == "odd_block" else 256, 64 if fault == "many_warps" else 4
        double[(1,)](x, out, problem.n, block, num_warps=warps)


class Spoiling(Double):
    """Once `spoiler` has run, no config writes anything in that process."""

    name = "spoiling"
    spoilt = False

    def space(self, problem, device):
        return {"behaviour": ["spoiler", "good"]}

    def launch(self, problem, config, out, x):
        self.spoilt |= config["behaviour"] == "spoiler"
        if not self.spoilt:
            super().launch(problem, {"block": 256, "num_warps": 4}, out, x)
