"""A `--kernels` file for the dashboard: every kind of field, and markup wherever a kernel's author can put it."""

import enum
from typing import ClassVar

import pydantic

from warptune.kernels import Kernel

MARKUP = """<img src=x onerror="alert('1')"><b>bold"""


class Rounding(enum.StrEnum):
    UP = "up"
    DOWN = "down"


class Marked(Kernel):
    """<img src=x onerror="alert('1')"><b>bold"""

    name = "marked"

    class Problem(pydantic.BaseModel):
        n: pydantic.PositiveInt = pydantic.Field(description=MARKUP)
        scale: float = 1.0
        rounding: Rounding = Rounding.UP
        masked: bool | None = True
        note: str = ""

    parameter_descriptions: ClassVar = {"block": f"Elements for each `program` {MARKUP}"}

    def space(self, problem, device):
        return {"block": [1, 2, 4, 8], MARKUP: ["plain", MARKUP], "unroll": [1, 2, 3, 4]}

    def run_on_hardware(self, implementation, target):
        return target == "sm_90"

    def suites(self):
        return {"small": [{"n": 1}, {"n": 2}]}

    def launch(self, *arguments):
        raise NotImplementedError("scripted workers run nothing")

    inputs = output = reference = launch
