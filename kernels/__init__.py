"""The interface that built-in kernels and users' kernels implement."""

from warptune.kernels.dtypes import DType, torch_dtype
from warptune.kernels.epilogue import Epilogue, StoringEpilogue
from warptune.kernels.kernel import Cost, Exact, Kernel, Tolerance
from warptune.kernels.launching import device_of
from warptune.kernels.targets import Target, target_of

__all__ = [
    "Cost",
    "DType",
    "Epilogue",
    "Exact",
    "Kernel",
    "StoringEpilogue",
    "Target",
    "Tolerance",
    "device_of",
    "target_of",
    "torch_dtype",
]
