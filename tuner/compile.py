"""Compiles a config with no GPU, by a dry run of the kernel's `launch`, and reads the binary's resource usage."""

import contextlib
import os
import re
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import triton
from pydantic import BaseModel
from triton.backends.compiler import GPUTarget
from triton.runtime import driver
from triton.runtime.jit import JITFunction

from warptune.errors import WarptuneError
from warptune.kernels.core.faults import summary
from warptune.kernels.core.kernel import Kernel
from warptune.kernels.core.launching import standing_in_for
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.registry import Registry
from warptune.kernels.core.targets import TENSOR_MEMORY_COLUMNS, Target, target_of
from warptune.kernels.core.tensors import as_tuple, without_data
from warptune.records import Config, Device, Problem, Resources
from warptune.tuner.measure.diagnosis import compile_failure
from warptune.tuner.process.child import Failure

_MOST_THREADS = 1024


def check_limits(binary: Any, target: Target) -> None:
    """Triton compiles past these limits, and objects only when it loads the binary."""
    metadata = binary.metadata
    for what, needed, limit in (
        ("bytes of shared memory", metadata.shared, target.shared_bytes),
        ("columns of tensor memory", getattr(metadata, "tmem_size", None) or 0, TENSOR_MEMORY_COLUMNS),
        ("threads", metadata.num_warps * target.warp_size, _MOST_THREADS),
    ):
        if needed > limit:
            raise Failure("out_of_resources", f"{binary.name} needs {needed:,} {what}, and {target.name} has {limit:,}")


def resources_of(binaries: Sequence[Any]) -> Resources | None:
    if not binaries:
        return None
    registers, spills = zip(*map(_registers_and_spills, binaries), strict=True)
    return Resources(
        shared_bytes=max(binary.metadata.shared for binary in binaries),
        registers=None if None in registers else max(registers),
        spills=None if None in spills else max(spills),
    )


def assembly_of(binary: Any) -> str:
    return str(binary.asm["ptx" if "ptx" in binary.asm else "amdgcn"])


@lru_cache(maxsize=4096)
def _registers_and_spills(binary: Any) -> tuple[int | None, int | None]:
    if "amdgcn" in binary.asm:
        report, patterns = binary.asm["amdgcn"], (r"\.vgpr_count:\s+(\d+)", r"\.private_segment_fixed_size:\s+(\d+)")
    else:
        cubin = next(path for name, path in binary.metadata_group.items() if name.endswith(".cubin"))
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin]
        report = subprocess.run(command, capture_output=True, text=True, check=False).stdout
        patterns = (r"REG:(\d+)", r"STACK:(\d+)")
    registers, spills = (int(found[1]) if (found := re.search(pattern, report)) else None for pattern in patterns)
    return registers, spills


class NoDryRun(WarptuneError):
    """The launch needs a real GPU or real data, so it can only be built where it runs."""


@dataclass(frozen=True)
class Build:
    compile_s: float
    resources: Resources | None


def dry_run(kernel: Kernel, problem: BaseModel, config: Config, device: Device) -> list[Any]:
    """The compiled kernels of one launch. They are also left in Triton's cache, where the GPU's process finds them."""

    def launch() -> None:
        inputs, output = without_data(kernel, problem)
        kernel.launch(problem, dict(config), output, *as_tuple(kernel.prepare(problem, dict(config), *inputs)))

    return compiled_by(launch, kernel.name, device)


def compiled_by(launch: Callable[[], object], name: str, device: Device) -> list[Any]:
    target = target_of(device)
    with _compiling_for(target) as compiled, standing_in_for(device):
        try:
            launch()
        except Failure:
            raise
        except Exception as error:
            raise NoDryRun(f"{name} cannot be built without a GPU: {summary(error)}") from error
    for binary in compiled:
        check_limits(binary, target)
    return compiled


class Builder:
    """Runs in a builder process, which sees no GPU."""

    def __init__(self, registry: Registry, device: Device) -> None:
        self._registry, self._device = registry, device
        become_builder()

    def build(self, kernel_name: str, fields: Problem, config: Config) -> Build | None:
        kernel = self._registry.get(kernel_name)
        return timed_build(lambda: dry_run(kernel, parse_problem(kernel, fields), config, self._device))


def become_builder() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ["HIP_VISIBLE_DEVICES"] = ""
    os.nice(5)  # the process that times comes first


def timed_build(compile_all: Callable[[], list[Any]]) -> Build | None:
    """None if the GPU's process has to build it."""
    started = time.monotonic()
    try:
        compiled = compile_all()
    except NoDryRun:
        return None
    for binary in compiled:
        build_host_stub(binary)
    return Build(time.monotonic() - started, resources_of(compiled))


def build_host_stub(binary: Any) -> None:
    """Triton compiles a C launcher for each signature. Doing it here keeps the GPU from waiting for a C compiler."""
    with contextlib.suppress(Exception):  # only a head start: the GPU's process tries again, and reports the error
        if binary.metadata.target.backend == "cuda":
            from triton.backends.nvidia.driver import CudaLauncher as Launcher
        else:
            from triton.backends.amd.driver import HIPLauncher as Launcher
        Launcher(binary.src, binary.metadata)


class StandInDriver:
    def __init__(self, target: Target) -> None:
        self._target = target

    def get_current_target(self) -> Any:
        name, backend = self._target.name, self._target.backend
        return GPUTarget(backend, int(name.removeprefix("sm_")) if backend == "cuda" else name, self._target.warp_size)

    def get_current_device(self) -> str:
        return self._target.name  # Triton keeps binaries by device, so each target needs its own

    def get_current_stream(self, device: object = None) -> int:
        return 0


@contextlib.contextmanager
def _compiling_for(target: Target) -> Iterator[list[Any]]:
    compiled: list[Any] = []
    real_run, real_driver = JITFunction.run, driver._active

    def compile_only(function: Any, /, *arguments: object, warmup: bool, **options: object) -> Any:
        try:
            compiled.append(real_run(function, *arguments, warmup=True, **options))
        except Exception as error:
            raise compile_failure(error) from error
        return compiled[-1]

    JITFunction.run = compile_only
    driver.set_active(StandInDriver(target))
    try:
        yield compiled
    finally:
        JITFunction.run = real_run
        driver.set_active(real_driver)
