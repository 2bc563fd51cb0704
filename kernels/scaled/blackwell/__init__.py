"""The scaled and grouped matmul for Blackwell, in Gluon. Compiled, not run on hardware."""

from warptune.kernels.core.implementations import Implementation
from warptune.kernels.scaled.blackwell import configs, launch

IMPLEMENTATION = Implementation(launch.launch, configs)
