"""Attention for Blackwell, in Gluon. Compiled, not run on hardware."""

from warptune.kernels.attention.blackwell import configs, launch
from warptune.kernels.common.descriptions import ATTENTION
from warptune.kernels.core.implementations import Implementation

_DESCRIPTIONS = ATTENTION | {
    "implementation": "Attention for Blackwell, in Gluon",
    "block_m": "Queries in a tile. With 256, one half's products run during the other's softmax",
    "score_stages": "Blocks of scores in tensor memory. With 2, the next block's are computed during the softmax",
    "chunk_columns": "Columns in each read and write of tensor memory, and in each store of the output. At most "
    "`block_n`",
    "lazy_rescale": "Rescales the output only when some row's largest unnormalised probability would pass 256",
}

IMPLEMENTATION = Implementation(launch.launch, configs, descriptions=_DESCRIPTIONS)
