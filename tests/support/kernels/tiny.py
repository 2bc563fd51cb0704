"""A `--kernels` file: a kernel with an option, and configs that are legal only for some sizes."""

from typing import Literal

import pydantic
import torch

from warptune.kernels import Kernel


class Tiny(Kernel):
    name = "tiny"

    class Problem(pydantic.BaseModel):
        n: pydantic.PositiveInt
        flavour: Literal["plain", "fancy"] = "plain"

    def space(self, problem, device):
        return {"block": [1, 2, 4, 8], "unroll": [1, 2]}

    def rejects(self, problem, config, device):
        return "n must be a multiple of the block" if problem.n % config["block"] else None

    def inputs(self, problem, torch_device):
        return (torch.randn(problem.n, device=torch_device),)

    def output(self, problem, torch_device):
        return torch.empty(problem.n, device=torch_device)

    def reference(self, problem, x):
        return x.double()

    def launch(self, problem, config, out, x):
        out.copy_(x)
