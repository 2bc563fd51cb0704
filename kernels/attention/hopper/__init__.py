"""Attention for Hopper, in Gluon."""

from warptune.kernels.attention.hopper import configs, launch
from warptune.kernels.attention.hopper.estimate import estimate
from warptune.kernels.common.descriptions import ATTENTION
from warptune.kernels.core.implementations import Implementation

_DESCRIPTIONS = ATTENTION | {
    "implementation": "Attention for Hopper, in Gluon",
    "consumers": "Warpgroups that run `wgmma` and the softmax. A tile has 64 rows for each",
    "swizzle": "Bytes in a swizzled row of Q, K and V. With 64, a head of 96 needs no padding",
    "overlap": "A block's scores start ahead of the block before's product with V. Otherwise they follow it",
    "hold_q": "Q stays in registers, so the scores read only K from shared memory",
    "take_turns": "Ping-pong: named barriers make the consumers start their `wgmma`s in turn",
    "pack_heads": "A tile has fewer queries, each with the heads that share its keys",
    "sum_by_mma": "V gets 8 columns of ones, so that `wgmma` sums the weights",
    "splits": "Each tile's keys are split among so many programs, and a second kernel merges them",
    "persistent": "One program for each SM, looping over tiles",
    "order": "`paired` takes a long and a short causal tile in turn. With `longest_first`, a free SM takes the longest "
    "that is left of the band",
    "band": "Heads, or packs of them, whose tiles are taken together. Their K and V should fit in the L2",
}

IMPLEMENTATION = Implementation(
    launch.launch, configs, ran_on=("sm_90",), descriptions=_DESCRIPTIONS, estimate=estimate
)
