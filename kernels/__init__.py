"""The interface that built-in kernels and users' kernels implement."""

from warptune.kernels.core.dtypes import DType, torch_dtype
from warptune.kernels.core.epilogue import Epilogue, StoringEpilogue
from warptune.kernels.core.kernel import Cost, Exact, Kernel, Tolerance
from warptune.kernels.core.launching import device_of
from warptune.kernels.core.targets import Target, target_of
from warptune.kernels.scaled.checkpoints import from_awq, from_compressed_tensors, from_gpt_oss, from_gptq
from warptune.kernels.scaled.quantising import Quantised, dequantise, quantise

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
    "from_awq",
    "from_compressed_tensors",
    "from_gpt_oss",
    "from_gptq",
    "quantise",
    "target_of",
    "torch_dtype",
]
