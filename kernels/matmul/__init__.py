"""The `matmul` kernel. Internal: reach it by its name."""

from warptune.kernels.matmul.kernel import Matmul

__all__ = ["Matmul"]
