"""The kernel of `scheduler.py`. Its space is the recorded one, and it is never launched."""

from typing import Any, ClassVar, NoReturn

import pydantic

from warptune import Device
from warptune.kernels import Kernel
from warptune.records import Scalar


class Replayed(Kernel):
    name = "replayed"
    choices: ClassVar[dict[str, list[Scalar]]] = {}

    class Problem(pydantic.BaseModel):
        number: pydantic.PositiveInt

    def space(self, problem: Any, device: Device) -> dict[str, list[Scalar]]:
        return self.choices

    def launch(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError("its trials are replayed")

    inputs = output = reference = launch
