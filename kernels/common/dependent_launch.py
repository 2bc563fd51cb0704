"""Programmatic dependent launch: a kernel starts while the one before it in the stream still runs.

A kernel that is launched with `overlapping` must call `wait_for_earlier` before it reads or writes device memory, and
in every program.
"""

from typing import Any

import triton
import triton.language as tl

from warptune.kernels.common.compat import FP_FUSION
from warptune.kernels.core.targets import target_of
from warptune.records import Device


def overlapping(device: Device) -> dict[str, Any]:
    """A launch's options, in place of `FP_FUSION`. GPUs before Hopper, and other makers', launch as usual."""
    target = target_of(device)
    return FP_FUSION | {"launch_pdl": True} if target.backend == "cuda" and "tma" in target.features else FP_FUSION


_COMPILED = tl.constexpr(not triton.knobs.runtime.interpret)


@triton.jit
def _control(ACTION: tl.constexpr):
    if _COMPILED and tl.target_info.cuda_capability_geq(9):
        tl.inline_asm_elementwise(ACTION, "=r,~{memory}", [], tl.int32, is_pure=False, pack=1)


@triton.jit
def let_later_start():
    """Once every program has called this or ended, the next kernel may start on whatever the SMs have free."""
    _control("griddepcontrol.launch_dependents;")


@triton.jit
def wait_for_earlier():
    _control("griddepcontrol.wait;")
