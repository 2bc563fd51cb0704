"""The matmul for AMD CDNA, in Gluon. Compiled, not run on hardware."""

from warptune.kernels.core.implementations import Implementation
from warptune.kernels.matmul.cdna import configs, launch

IMPLEMENTATION = Implementation(launch.launch, configs)
