"""Attention for Hopper, in Gluon."""

from warptune.kernels.attention.hopper import configs, launch
from warptune.kernels.core.implementations import Implementation

IMPLEMENTATION = Implementation(launch.launch, configs, ran_on=("sm_90",))
