"""The matmul for one or two rows, which uses no tensor cores."""

from warptune.kernels.common.descriptions import GEMM
from warptune.kernels.core.implementations import Implementation
from warptune.kernels.matmul.gemv import configs, launch

_DESCRIPTIONS = GEMM | {
    "implementation": "The matmul for one or two rows, which uses no tensor cores",
    "block_m": "Rows of `a` for each program",
    "block_n": "Whole rows of `b` that each program reads",
    "block_k": "Elements of each row that are read at a time",
}

IMPLEMENTATION = Implementation(
    launch.launch, configs, ran_on=("sm_90",), descriptions=_DESCRIPTIONS, estimate=configs.estimate
)
