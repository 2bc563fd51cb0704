"""The scaled and grouped matmul for any target, in plain Triton."""

from warptune.kernels.core.implementations import Implementation
from warptune.kernels.scaled.portable import configs, launch

IMPLEMENTATION = Implementation(launch.launch, configs, ran_on=("sm_90",))
