"""What runs inside a program: tuned ops, and a drop-in `autotune`."""

from warptune.runtime.acceleration.model import accelerate, acceleration_report
from warptune.runtime.autotuning.decorator import autotune
from warptune.runtime.ops import attention_backward  # noqa: F401 (it registers the gradient)
from warptune.runtime.ops.attention import attention
from warptune.runtime.ops.launch import launch
from warptune.runtime.ops.matmul import matmul
from warptune.runtime.ops.quantise import quantise
from warptune.runtime.ops.rms_norm import rms_norm
from warptune.runtime.ops.scaled import grouped_matmul, scaled_matmul
from warptune.runtime.routing.route import wait_for_builds
from warptune.runtime.snapshots import load_snapshot, save_snapshot, warmup

__all__ = [
    "accelerate",
    "acceleration_report",
    "attention",
    "autotune",
    "grouped_matmul",
    "launch",
    "load_snapshot",
    "matmul",
    "quantise",
    "rms_norm",
    "save_snapshot",
    "scaled_matmul",
    "wait_for_builds",
    "warmup",
]
