"""Attention for any target, and for decode, in plain Triton."""

from warptune.kernels.attention.portable import configs, estimate, launch
from warptune.kernels.common.descriptions import ATTENTION
from warptune.kernels.core.implementations import Implementation

_DESCRIPTIONS = ATTENTION | {
    "implementation": "Attention for any target, and for decode, in plain Triton",
    "block_m": "Rows of a tile: queries, each with all the heads that share their keys",
    "block_d": "The head is cut into strips this wide. 96 is three of 32, with no padding",
    "num_warps": "Warps in each program",
    "num_stages": "The depth to which Triton pipelines the loads of K and V",
    "hold_q": "Q is loaded once. Otherwise it is staged with each strip of K, so that a head of 512 fits in 64 KiB of "
    "LDS",
    "swap": "K is the first operand, and all tiles are transposed. The keys then fill the matrix unit's long side",
    "loads": "How K and V are read. `tma` takes no left padding or packed keys, and with pages needs a `block_n` "
    "that divides `page_size`",
    "programs_per_sm": "The keys are split until there are about so many programs for each SM. 0 never splits",
    "merge": "Who sums the splits: a second `kernel`, or the `last` split to arrive. With `stream_k` the last "
    "sums too, and programs take equal shares of all sequences' keys, however uneven those are",
}

IMPLEMENTATION = Implementation(
    launch.launch, configs, ran_on=("sm_90",), descriptions=_DESCRIPTIONS, estimate=estimate.estimate
)
