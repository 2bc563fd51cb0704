"""The matmul for one or two rows, which uses no tensor cores."""

from warptune.kernels.core.implementations import Implementation
from warptune.kernels.matmul.gemv import configs, launch

IMPLEMENTATION = Implementation(launch.launch, configs, ran_on=("sm_90",))
