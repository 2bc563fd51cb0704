"""The interface that built-in kernels and users' kernels implement."""

from warptune.kernels.dtypes import DType, torch_dtype
from warptune.kernels.epilogue import Epilogue, StoringEpilogue
from warptune.kernels.kernel import Cost, Exact, Kernel, Tolerance
from warptune.kernels.launching import device_of
from warptune.kernels.scaled.quantising import Quantised, dequantise, quantise
from warptune.kernels.targets import Target, target_of

__all__ = [
    "Cost",
    "DType",
    "Epilogue",
    "Exact",
    "Kernel",
    "Quantised",
    "StoringEpilogue",
    "Target",
    "Tolerance",
    "dequantise",
    "device_of",
    "quantise",
    "target_of",
    "torch_dtype",
]
