"""Attention for any target, and for decode, in plain Triton."""

from warptune.kernels.attention.portable import configs, launch
from warptune.kernels.core.implementations import Implementation

IMPLEMENTATION = Implementation(launch.launch, configs, ran_on=("sm_90",))
