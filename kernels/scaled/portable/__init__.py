"""The scaled and grouped matmul for any target, in plain Triton."""

from warptune.kernels.common.descriptions import GEMM
from warptune.kernels.core.implementations import Implementation
from warptune.kernels.scaled.portable import configs, launch

_DESCRIPTIONS = GEMM | {
    "implementation": "The scaled and grouped matmul for any target, in plain Triton",
    "block_n": "Columns of a tile of the output",
    "block_k": "Values along k in each step. It may be narrower or wider than the scale block",
}

IMPLEMENTATION = Implementation(launch.launch, configs, ran_on=("sm_90",), descriptions=_DESCRIPTIONS)
