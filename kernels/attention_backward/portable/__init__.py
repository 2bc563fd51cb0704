"""Attention's backward pass for any target, in plain Triton."""

from warptune.kernels.attention_backward.common.configs import DESCRIPTIONS
from warptune.kernels.attention_backward.portable import configs, launch
from warptune.kernels.core.implementations import Implementation

_DESCRIPTIONS = DESCRIPTIONS | {
    "implementation": "Attention's backward pass for any target, in plain Triton",
    "block_n": "Keys that a program holds while it sums their dK and dV",
    "block_m": "Queries in each of its steps",
    "num_warps": "Warps in each of those programs",
    "num_stages": "The depth to which Triton pipelines their loads of Q and dO",
    "dq_block_m": "Queries that a program of the second kernel holds while it sums their dQ",
    "dq_block_n": "Keys in each of its steps",
    "dq_num_warps": "Warps in each of those programs",
    "dq_num_stages": "The depth to which Triton pipelines their loads of K and V",
}

IMPLEMENTATION = Implementation(launch.launch, configs, ran_on=("sm_90",), descriptions=_DESCRIPTIONS)
