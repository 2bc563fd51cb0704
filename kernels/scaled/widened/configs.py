"""`hopper`'s configs, for the problems where dequantising first fits in memory and pays."""

from collections.abc import Iterator
from typing import Any

from warptune.kernels.core.kernel import Choices
from warptune.kernels.scaled.hopper import configs as hopper
from warptune.kernels.scaled.problem import BaseProblem
from warptune.kernels.scaled.widened.launch import in_bfloat16
from warptune.records import Config, Device

_MOST_BYTES = 2 << 30  # a server that has filled its GPU with a model keeps little free
# Of an average expert. With fewer rows, writing and reading the dequantised weights takes longer than it saves.
_FEWEST_ROWS_TO_TRY, _FEWEST_ROWS_TO_START = 64, 256


def space(device: Device) -> Choices | None:
    choices = hopper.space(device)
    return choices and {**choices, "implementation": ["widened"]}


def _obstacle(problem: BaseProblem) -> str | None:
    if not problem.weights.is_microscaled:
        return f"only MX and NVFP4 are converted, not {problem.format}"
    wide = in_bfloat16(problem)
    if (needed := (wide.m + wide.groups * wide.n) * wide.weights.row_bytes(wide.k)) > _MOST_BYTES:
        return f"the converted operands would take {needed:,} bytes, and the limit is {_MOST_BYTES:,}"
    return problem.mixed_obstacle()


def rejects(problem: BaseProblem, config: dict[str, Any], device: Device) -> str | None:
    return _obstacle(problem) or hopper.rejects(in_bfloat16(problem), config, device)


def skips(problem: BaseProblem, config: dict[str, Any], device: Device) -> bool:
    return problem.m < _FEWEST_ROWS_TO_TRY * problem.groups or hopper.skips(in_bfloat16(problem), config, device)


def starts(problem: BaseProblem, device: Device) -> Iterator[Config]:
    if problem.m >= _FEWEST_ROWS_TO_START * problem.groups and not _obstacle(problem):
        for config in hopper.starts(in_bfloat16(problem), device):
            yield {**config, "implementation": "widened"}
