"""The scaled and grouped matmul for Blackwell, in Gluon. Compiled, not run on hardware."""

from warptune.kernels.common.descriptions import GEMM
from warptune.kernels.core.implementations import Implementation
from warptune.kernels.scaled.blackwell import configs, launch

_DESCRIPTIONS = GEMM | {
    "implementation": "The scaled and grouped matmul for Blackwell, in Gluon",
    "block_m": "Rows of a tile: one CTA, a pair of CTAs, or a cluster of two pairs that load B once. Above 128 needs "
    "Triton 3.9",
    "block_n": "Columns of a tile. At least 128 for MX and NVFP4",
    "block_k": "Values along k in a K tile. At least 128 for MX, and exactly 128 for `fp8_block`",
    "accumulator_stages": "Accumulators of `block_n` columns. With the scales they must fit in tensor memory's 512",
    "store": "How the output is written. A tile that overhangs its expert's rows is always stored directly",
    "store_columns": "Columns that are read from tensor memory and written at a time",
}

IMPLEMENTATION = Implementation(launch.launch, configs, descriptions=_DESCRIPTIONS)
