"""Which configs exist, which are legal, which are worth a trial, and which come first."""

from collections.abc import Iterator
from typing import Any

from warptune.kernels.core.kernel import Choices
from warptune.kernels.scaled.hopper import configs as hopper_space
from warptune.kernels.scaled.hopper import configs as hopper_starts
from warptune.kernels.scaled.problem import Product
from warptune.kernels.scaled.widened.launch import in_bfloat16
from warptune.records import Config, Device

_MOST_BYTES = 2 << 30  # a server that has filled its GPU with a model keeps little free
# Of an average expert. With fewer rows, writing and reading the converted weights takes longer than it saves.
_FEWEST_ROWS_TO_TRY, _FEWEST_ROWS_TO_START = 64, 256


def space(device: Device) -> Choices | None:
    choices = hopper_space.space(device)
    return choices and {**choices, "implementation": ["widened"]}


def _obstacle(problem: Product) -> str | None:
    if not problem.spec.is_microscaled:
        return f"only MX and NVFP4 are converted, not {problem.format}"
    wide = in_bfloat16(problem)
    if (needed := (wide.m + wide.groups * wide.n) * wide.spec.row_bytes(wide.k)) > _MOST_BYTES:
        return f"the converted operands would take {needed:,} bytes, and the limit is {_MOST_BYTES:,}"
    return None


def rejects(problem: Product, config: dict[str, Any], device: Device) -> str | None:
    return _obstacle(problem) or hopper_space.rejects(in_bfloat16(problem), config, device)


def skips(problem: Product, config: dict[str, Any], device: Device) -> bool:
    return problem.m < _FEWEST_ROWS_TO_TRY * problem.groups or hopper_space.skips(in_bfloat16(problem), config, device)


def starts(problem: Product, device: Device) -> Iterator[Config]:
    if problem.m >= _FEWEST_ROWS_TO_START * problem.groups and not _obstacle(problem):
        for config in hopper_starts.starts(in_bfloat16(problem), device):
            yield {**config, "implementation": "widened"}
