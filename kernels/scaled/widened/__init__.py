"""MX and NVFP4 on Hopper, for many rows: upcast once, then multiply in bfloat16."""

from warptune.kernels.common.descriptions import SCALED_HOPPER_GEMM
from warptune.kernels.core.implementations import Implementation
from warptune.kernels.scaled.widened import configs, launch

_DESCRIPTIONS = SCALED_HOPPER_GEMM | {
    "implementation": "MX and NVFP4 on Hopper, for many rows: upcast once, then multiply in bfloat16",
}

IMPLEMENTATION = Implementation(launch.launch, configs, ran_on=("sm_90",), descriptions=_DESCRIPTIONS)
