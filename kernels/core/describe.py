"""A kernel as the API shows it."""

import inspect
import sys
from contextlib import suppress

from pydantic import BaseModel

from warptune.errors import InvalidInput
from warptune.kernels.core.faults import kernel_code
from warptune.kernels.core.fingerprint import reached_modules
from warptune.kernels.core.kernel import Kernel
from warptune.kernels.core.problems import parse_problem, suites
from warptune.kernels.core.space import Part, Space, configs_of, implementation_of
from warptune.kernels.core.targets import TARGETS, nominal_device
from warptune.records import Implementation, KernelInfo

_SAMPLE_SIZES = (256, 64, 1024, 8, 1)


def describe(kernel: Kernel, detail: bool = False) -> KernelInfo:
    summary = inspect.cleandoc(type(kernel).__doc__ or "").partition("\n")[0]
    schema = kernel.Problem.model_json_schema(by_alias=False) | {"additionalProperties": False}
    info = KernelInfo(name=kernel.name, summary=summary, problem_schema=schema, suites=suites(kernel))
    if not detail:
        return info
    modules = {type(kernel).__module__}
    if (problem := sample_problem(kernel)) is not None:
        for target in TARGETS:
            with suppress(InvalidInput):  # the kernel has no space on this target
                for part in Space(kernel, problem, nominal_device(target)).parts:
                    config = next(configs_of(part))
                    info.spaces.append(_implementation(kernel, implementation_of(config), target, part))
                    modules |= reached_modules(kernel, problem, config)
    for module in sorted(modules):
        with suppress(OSError, TypeError):
            info.source[module] = inspect.getsource(sys.modules[module])
    return info


def _implementation(kernel: Kernel, name: str, target: str, part: Part) -> Implementation:
    with kernel_code(kernel, "describe_parameters"):
        known = kernel.describe_parameters(name)
        descriptions = {parameter: str(known[parameter]) for parameter in part if parameter in known}
    ran = kernel.run_on_hardware(name, target)
    return Implementation(name=name, target=target, run_on_hardware=ran, space=part, descriptions=descriptions)


def sample_problem(kernel: Kernel) -> BaseModel | None:
    """Some valid problem: the first of the kernel's suites, or else one with the same number in each required field."""
    required = [name for name, field in kernel.Problem.model_fields.items() if field.is_required()]
    listed = [problem for problems in suites(kernel).values() for problem in problems]
    listed += [dict.fromkeys(required, size) for size in _SAMPLE_SIZES]
    for fields in listed:
        with suppress(InvalidInput):
            return parse_problem(kernel, fields)
    return None
