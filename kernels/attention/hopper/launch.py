"""The Hopper attention's launcher."""

from typing import Any

from warptune.kernels.attention.common.loads import head_descriptor
from warptune.kernels.attention.common.tile_scheduler import Schedule
from warptune.kernels.attention.hopper.configs import CONSUMER_ROWS, consumer_registers, strip_columns, tile_count
from warptune.kernels.attention.hopper.device import Plan, hopper_attention
from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.attention.tensors import Tensors
from warptune.kernels.common.compat import FP_FUSION
from warptune.kernels.common.sizes import ceil_div, next_power_of_two
from warptune.kernels.core.launching import device_of

# Every thread starts with so many, by the number of consumers. The producer's warpgroup then hands most of its own on.
_REGISTERS_AT_LAUNCH = {1: 160, 2: 168, 3: 128}
_ROUNDING = {"bfloat16": "cvt.rn.bf16x2.f32 $0, $2, $1;", "float16": "cvt.rn.f16x2.f32 $0, $2, $1;"}


def launch(problem: AttentionProblem, config: dict[str, Any], tensors: Tensors) -> None:
    block_n, consumers, paired = config["block_n"], config["consumers"], config["order"] == "paired"
    strip, width = strip_columns(problem, config), next_power_of_two(problem.v_head_dim)
    block_m, swizzle = CONSUMER_ROWS * consumers, config["swizzle"]
    fixed_lengths = tensors.q_lengths is None and tensors.kv_lengths is None
    plan = Plan(
        schedule=Schedule(block_m, block_n, problem.causal, problem.window > 0, paired),
        strips=ceil_div(problem.head_dim, strip),
        stages=config["num_stages"],
        q_stages=config["q_stages"],
        consumers=consumers,
        registers=consumer_registers(config),
        overlap=config["overlap"],
        hold_q=config["hold_q"],
        rounding=_ROUNDING[problem.dtype],
        whole_blocks=fixed_lengths and _in_whole_blocks(problem, block_m, block_n),
    )
    programs = ceil_div(tile_count(problem, config), 2 if paired else 1)
    if config["persistent"]:
        programs = min(programs, device_of(tensors.q).sm_count)
    hopper_attention[(programs,)](
        head_descriptor(tensors.q, CONSUMER_ROWS, strip, swizzle), head_descriptor(tensors.k, block_n, strip, swizzle),
        head_descriptor(tensors.v, block_n, width), head_descriptor(tensors.out, CONSUMER_ROWS, width),
        tensors.lse, tensors.q_lengths, tensors.kv_lengths, tensors.log2_scale,
        problem.batch, problem.heads, problem.group, problem.q_len, problem.kv_len, problem.window, config["band"],
        plan, num_warps=4, maxnreg=_REGISTERS_AT_LAUNCH[consumers], **FP_FUSION,
    )  # fmt: skip


def _in_whole_blocks(problem: AttentionProblem, block_m: int, block_n: int) -> bool:
    """Whether the blocks of every tile, which count down from its last key, end at key 0."""
    if problem.window or problem.kv_len % block_n:
        return False
    return not problem.causal or (problem.q_len <= problem.kv_len and problem.q_len % block_n == block_m % block_n == 0)
