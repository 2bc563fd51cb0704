"""A `--kernels` file for the dashboard: two implementations, two precisions and a cost model."""

import math
from typing import Literal

import pydantic

from warptune.kernels import Cost, Kernel


class Modelled(Kernel):
    """A product whose time goes up with each tile of tokens."""

    name = "modelled"

    class Problem(pydantic.BaseModel):
        m: pydantic.PositiveInt
        n: pydantic.PositiveInt
        format: Literal["bfloat16", "fp8", "float32"] = "bfloat16"

    def space(self, problem, device):
        shared = {"block": [16, 64], "stages": [2, 3]}
        return [{"implementation": ["fast"], **shared}, {"implementation": ["slow"], **shared, "warps": [1, 8]}]

    def estimate(self, problem, config, device):
        slowdown = 1 if config["implementation"] == "fast" else 2
        return 1e-6 * slowdown * math.ceil(problem.m / config["block"]) * (config["block"] + 16)

    def cost(self, problem):
        return Cost(2 * problem.m * problem.n, problem.m)

    def launch(self, *arguments):
        raise NotImplementedError("scripted workers run nothing")

    inputs = output = reference = launch
