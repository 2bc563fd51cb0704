"""Stands in for a GPU's driver and for the compiler. Launchers and Triton's own specialisation run for real."""

import re
from collections import defaultdict
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import pytest
import torch
import triton
from torch._C._dynamo import guards
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from warptune.kernels.common import split_k
from warptune.kernels.core.launching import standing_in_for
from warptune.kernels.core.targets import nominal_device
from warptune.runtime.ops import launch_replay, op


class Metadata(NamedTuple):
    tensordesc_meta: list


class Started(NamedTuple):
    binary: Any
    boxes: list
    grid: tuple
    stream: int
    arguments: tuple
    by_launcher: bool


class RecordingDriver:
    def __init__(self):
        self.stream, self.started, self.built, self.allocated = 7, [], [], []
        self.counters = defaultdict(lambda: torch.zeros(4096, dtype=torch.int32))

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def get_current_device(self):
        return id(self)  # Triton keeps binaries by device.

    def get_current_stream(self, device):
        return self.stream

    def compile(self, source, **options):
        blocks = re.findall(r"tensordesc<\w+\[([\d, ]+)\]", str(source.signature))
        metadata = Metadata([{"block_size": list(map(int, block.split(",")))} for block in blocks])
        binary = SimpleNamespace(function=object(), packed_metadata=(4, 1, object()), name=source.name, asm={})
        binary.launch_metadata, binary._init_handles = lambda *given: {}, lambda: None
        binary.src, binary.metadata, binary.run = binary, metadata, self.launcher_cls(binary, metadata)
        self.built.append(binary)
        return binary

    def launcher_cls(self, binary, metadata):
        boxes = [each["block_size"] for each in metadata.tensordesc_meta]

        def run(x, y, z, stream, function, packed, described, enter, leave, *arguments):
            assert (function, packed) == (binary.function, binary.packed_metadata)
            self.started.append(Started(binary, boxes, (x, y, z), stream, arguments, described is not None))

        return run

    def watch(self, call):
        """What it returns, and what it starts."""
        self.started, self.allocated = [], []
        return call(), self.started


def _compile(source, real=triton.compiler.compile, **options):
    """A jit function keeps the `compile` that it met last, for all devices. So this one outlives its test."""
    return (driver._active.compile if isinstance(driver._active, RecordingDriver) else real)(source, **options)


_KEPT = []  # So that no later driver gets an earlier one's id.


@contextmanager
def recording_driver():
    """CPU tensors then pass for an H100's."""
    _KEPT.append(recorder := RecordingDriver())
    allocate = guards._empty_strided_cpu

    def noted(*arguments, **options):
        recorder.allocated.append(made := allocate(*arguments, **options))
        return made

    with pytest.MonkeyPatch.context() as patch, standing_in_for(nominal_device("sm_90")):
        patch.setattr(driver, "_active", recorder)
        for module in (triton, triton.compiler):
            patch.setattr(module, "compile", _compile)
        patch.setattr(guards, "_empty_strided_cpu", noted)
        for module in (split_k, launch_replay):
            patch.setattr(module, "zeroed_counters", lambda count, device: recorder.counters[recorder.stream])
        try:
            yield recorder
        finally:
            op.forget_signatures()
            launch_replay.counters_of.cache_clear()
