"""The scaled and grouped matmul of 4-bit weights for Hopper, in Gluon."""

from warptune.kernels.common.descriptions import HOPPER_GEMM
from warptune.kernels.core.implementations import Implementation
from warptune.kernels.scaled.weight_only import configs, launch

_DESCRIPTIONS = HOPPER_GEMM | {
    "implementation": "The scaled and grouped matmul of 4-bit weights for Hopper, in Gluon",
    "block_n": "Its columns, likewise. They are `wgmma`'s left operand, and each 64 have a consumer warpgroup",
    "num_stages": "K tiles that are in shared memory or on their way",
    "consumer_registers": "Registers for each consumer thread. Fewer let programs share an SM",
    "split_k": "Stream-K: the most programs for each tile of a last wave that is not full. They share those tiles' "
    "steps evenly, and the last to finish adds a tile's parts in a fixed order",
}

IMPLEMENTATION = Implementation(
    launch.launch, configs, ran_on=("sm_90",), descriptions=_DESCRIPTIONS, estimate=configs.estimate
)
