"""The matmul for AMD CDNA, in Gluon. Compiled, not run on hardware."""

from warptune.kernels.common.descriptions import GEMM
from warptune.kernels.core.implementations import Implementation
from warptune.kernels.matmul.cdna import configs, launch

_DESCRIPTIONS = GEMM | {
    "implementation": "The matmul for AMD CDNA, in Gluon",
    "block_k": "The depth of a stage",
    "warp_m": "Rows of a wave's share of the tile. The tile holds 1 to 8 shares, which sets the number of waves",
    "warp_n": "Columns of a wave's share of the tile",
    "num_stages": "Stages in the ring in LDS. One stage costs two barriers a step; more cost one",
    "loads": "The way from global memory to LDS: through `registers`, or on `gfx950` also `direct`",
    "load_bytes": "A lane's widest load. An operand with less alignment gets narrower ones",
    "swizzle": "The bytes of an LDS line within which pieces are permuted; 0 is none",
}

IMPLEMENTATION = Implementation(launch.launch, configs, descriptions=_DESCRIPTIONS)
