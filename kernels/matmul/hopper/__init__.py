"""The warp-specialised matmul for Hopper, in Gluon."""

from warptune.kernels.common.descriptions import HOPPER_GEMM
from warptune.kernels.core.implementations import Implementation
from warptune.kernels.matmul.hopper import configs, launch

_DESCRIPTIONS = HOPPER_GEMM | {
    "implementation": "The warp-specialised matmul for Hopper, in Gluon",
    "repack": "First copies each operand whose rows do not start on 128 bytes into padded rows that do. The copy is "
    "part of the time",
    "producers": "Warps that issue TMA loads: one for both operands, or one each",
    "take_turns": "Ping-pong: each consumer has whole tiles, and runs its epilogue while another runs `wgmma`",
    "overlap": "A stage is handed back once the next one's products have started. Without it the matrix units pause, "
    "but one more stage is on its way",
}

IMPLEMENTATION = Implementation(
    launch.launch, configs, ran_on=("sm_90",), descriptions=_DESCRIPTIONS, estimate=configs.estimate
)
