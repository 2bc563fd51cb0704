"""The scaled and grouped matmul for Hopper, in Gluon."""

from warptune.kernels.common.descriptions import SCALED_HOPPER_GEMM
from warptune.kernels.core.implementations import Implementation
from warptune.kernels.scaled.hopper import configs, launch

_DESCRIPTIONS = SCALED_HOPPER_GEMM | {
    "implementation": "The scaled and grouped matmul for Hopper, in Gluon",
}

IMPLEMENTATION = Implementation(
    launch.launch, configs, ran_on=("sm_90",), descriptions=_DESCRIPTIONS, estimate=configs.estimate
)
