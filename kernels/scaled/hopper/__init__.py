"""The scaled and grouped matmul for Hopper, in Gluon."""

from warptune.kernels.core.implementations import Implementation
from warptune.kernels.scaled.hopper import configs, launch

IMPLEMENTATION = Implementation(launch.launch, configs, ran_on=("sm_90",))
