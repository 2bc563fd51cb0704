"""A `--kernels` file: a kernel whose estimate has the right parts, and takes its launches for ten times too cheap."""

import pydantic
import torch

from warptune.kernels import Kernel

BLOCKS = [4, 8, 16, 32, 64, 128, 256, 512]
TRUE_WEIGHTS = {"launches": 10.0, "padding": 1.0}


class Estimated(Kernel):
    name = "estimated"

    class Problem(pydantic.BaseModel):
        n: pydantic.PositiveInt

    def space(self, problem, device):
        return {"block": BLOCKS}

    def estimate(self, problem, config, device):
        return {"launches": 1e-6 * problem.n / config["block"], "padding": 1e-6 * config["block"]}

    def starts(self, problem, device):
        yield from sorted(({"block": block} for block in BLOCKS), key=lambda config: seconds(self, problem, config))

    def default(self, problem, device):
        return next(self.starts(problem, device))

    def inputs(self, problem, torch_device):
        return (torch.randn(problem.n, device=torch_device),)

    def output(self, problem, torch_device):
        return torch.empty(problem.n, device=torch_device)

    def reference(self, problem, x):
        return x.double()

    def launch(self, problem, config, out, x):
        out.copy_(x)


def seconds(kernel, problem, config, weights=None):
    parts = Estimated.estimate(kernel, problem, config, None)
    return sum(part * (weights[name] if weights else 1) for name, part in parts.items())
