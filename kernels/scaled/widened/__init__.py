"""MX and NVFP4 on Hopper, for many rows: upcast once, then multiply in bfloat16."""

from warptune.kernels.core.implementations import Implementation
from warptune.kernels.scaled.widened import configs, launch

IMPLEMENTATION = Implementation(launch.launch, configs, ran_on=("sm_90",))
