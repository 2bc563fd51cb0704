"""Attention for Blackwell, in Gluon. Compiled, not run on hardware."""

from warptune.kernels.attention.blackwell import configs, launch
from warptune.kernels.core.implementations import Implementation

IMPLEMENTATION = Implementation(launch.launch, configs)
