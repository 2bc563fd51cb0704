"""One launch or one build in this very process, where a debugger or a profiler can see it.

Triton is imported only once it is known whether it has to interpret.
"""

import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from warptune.records import Config, Device, Resources, Trial
from warptune.tuner.process import platform
from warptune.tuner.process.child import Failure
from warptune.tuner.task import TaskFailed


class Compiled(NamedTuple):
    target: str
    config: Config
    resources: Resources
    assembly: str
    compile_s: float


def launch_once(
    sources: Sequence[str], kernel_name: str, fields: Mapping[str, object], config: Config | None, seed: int = 0
) -> tuple[Device, Trial]:
    platform.require_triton()
    on_gpu = platform.gpu_count() > 0
    platform.use_interpreter(not on_gpu)
    import torch

    from warptune.kernels.core.admission import admit
    from warptune.kernels.core.launching import device_of
    from warptune.kernels.core.problems import parse_problem, problem_fields
    from warptune.kernels.core.registry import Registry
    from warptune.kernels.core.space import Space
    from warptune.tuner.measure.diagnosis import failed_trial, failure_of
    from warptune.tuner.measure.verify import Verifier

    registry = Registry(sources)
    kernel = registry.get(kernel_name)
    problem = parse_problem(kernel, fields)
    probe = torch.empty(0, device="cuda" if on_gpu else "cpu")
    device = device_of(probe)
    admit(kernel, problem, device)
    space = Space(kernel, problem, device)
    config = space.complete(config) if config else space.default()
    verifier = Verifier(kernel, problem, device, probe.device, seed)
    try:
        verifier.verify(verifier.candidate(config))
    except Exception as error:
        return device, failed_trial(registry, space, config, failure_of(error), seed)
    return device, Trial(problem=problem_fields(problem), config=config, status="ok")


def compile_once(
    sources: Sequence[str], kernel_name: str, fields: Mapping[str, object], target: str, config: Config | None
) -> Compiled:
    platform.require_triton()
    platform.use_interpreter(False)
    from warptune.kernels.core.problems import parse_problem
    from warptune.kernels.core.registry import Registry
    from warptune.kernels.core.space import Space
    from warptune.kernels.core.targets import nominal_device
    from warptune.tuner.compile import assembly_of, dry_run, resources_of

    kernel, device = Registry(sources).get(kernel_name), nominal_device(target)
    space = Space(kernel, parse_problem(kernel, fields), device)
    config = space.complete(config) if config else space.default()
    started = time.monotonic()
    try:
        binaries = dry_run(kernel, space.problem, config, device)
    except Failure as failure:
        raise TaskFailed(f"{failure.status}: {failure.detail}") from None
    compile_s = time.monotonic() - started
    if (resources := resources_of(binaries)) is None:
        raise TaskFailed(f"{kernel_name} launched no Triton kernel")
    return Compiled(device.target, config, resources, "\n".join(map(assembly_of, binaries)), compile_s)
