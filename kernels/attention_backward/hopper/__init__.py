"""Attention's backward pass for Hopper, in Gluon."""

from warptune.kernels.attention_backward.common.configs import DESCRIPTIONS
from warptune.kernels.attention_backward.hopper import configs, launch
from warptune.kernels.core.implementations import Implementation

_DESCRIPTIONS = DESCRIPTIONS | {
    "implementation": "Attention's backward pass for Hopper, in Gluon",
    "dq": "`fused` makes dQ from the same dS as dK, and adds it to float32 sums in no fixed order. `separate` gives "
    "it a pass of its own, which computes the scores again",
    "num_stages": "Blocks of Q and dO in shared memory",
    "kv_stages": "Tiles of K and V in shared memory. With 2, the next tile loads during this one",
    "late_dq": "A fused dQ comes a step late, so that neither consumer waits for the other's dS",
    "persistent": "One program for each SM, looping over tiles",
    "paired": "A program takes a long and then a short causal tile",
}

IMPLEMENTATION = Implementation(launch.launch, configs, ran_on=("sm_90",), descriptions=_DESCRIPTIONS)
