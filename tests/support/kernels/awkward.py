"""A `--kernels` file: a kernel whose defaults, space and code all depend on more than most kernels' do."""

from typing import ClassVar, Literal

import pydantic
import tiny


class Awkward(tiny.Tiny):
    name = "awkward"
    added_parameters: ClassVar = {"unroll": 1}

    class Problem(pydantic.BaseModel):
        n: int = pydantic.Field(gt=0, le=1000)
        depth: int | None = None
        rows: int = 2
        lanes: Literal[2, 4] = 2
        wide: bool = pydantic.Field(default_factory=lambda fields: fields.get("n") in (6, 24))

    def space(self, problem, device):
        return {"block": [1, 2, 4, 8] if problem.n > 8 else [1, 2], "unroll": [1, 2]}

    def code(self, problem, config):
        return self.launch, "broad" if config["block"] > 2 else "narrow"
