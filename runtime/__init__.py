"""What runs inside a program: tuned ops, and a drop-in `autotune`."""

from warptune.runtime.autotuning.decorator import autotune

__all__ = ["autotune"]
