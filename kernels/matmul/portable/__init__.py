"""The matmul for any target, in plain Triton."""

from warptune.kernels.common.descriptions import GEMM
from warptune.kernels.core.implementations import Implementation
from warptune.kernels.matmul.portable import configs, launch

_DESCRIPTIONS = GEMM | {
    "implementation": "The matmul for any target, in plain Triton",
    "loads": "How the operands are read. With `tma` the output also goes by TMA where it can",
    "waves_per_eu": "On AMD, the compiler's occupancy hint. 0 leaves it open",
    "kpack": "On AMD, the width of an LDS read, in MFMA operands",
}

IMPLEMENTATION = Implementation(launch.launch, configs, ran_on=("sm_90",), descriptions=_DESCRIPTIONS)
