"""Attention for Hopper, in Gluon."""

from warptune.kernels.attention.hopper import configs, launch
from warptune.kernels.common.descriptions import ATTENTION
from warptune.kernels.core.implementations import Implementation

_DESCRIPTIONS = ATTENTION | {
    "implementation": "Attention for Hopper, in Gluon",
    "consumers": "Warpgroups that run `wgmma` and the softmax. A tile has 64 queries for each",
    "swizzle": "Bytes in a swizzled row of Q and K. With 64, a head of 96 needs no padding",
    "overlap": "A consumer does the softmax while its own product with V runs. Otherwise only the other consumers' do ",
    "hold_q": "Q stays in registers, so the scores read only K from shared memory",
    "persistent": "One program for each SM, looping over tiles",
}

IMPLEMENTATION = Implementation(launch.launch, configs, ran_on=("sm_90",), descriptions=_DESCRIPTIONS)
