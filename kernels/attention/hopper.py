"""The Hopper attention's launcher."""

from typing import Any

from warptune.kernels.attention.descriptors import head_descriptor
from warptune.kernels.attention.hopper_jit import Plan, hopper_attention
from warptune.kernels.attention.hopper_space import CONSUMER_ROWS, consumer_registers, strip_columns, tile_count
from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.attention.schedule_jit import Schedule
from warptune.kernels.attention.tensors import Tensors
from warptune.kernels.launching import device_of
from warptune.kernels.parts.sizes import ceil_div, next_power_of_two

# Every thread starts with so many, by the number of consumers. The producer's warpgroup then hands most of its own on.
_REGISTERS_AT_LAUNCH = {1: 160, 2: 168, 3: 128}


def launch(problem: AttentionProblem, config: dict[str, Any], tensors: Tensors) -> None:
    block_n, consumers, paired = config["block_n"], config["consumers"], config["order"] == "paired"
    strip, width = strip_columns(problem, config), next_power_of_two(problem.v_head_dim)
    plan = Plan(
        schedule=Schedule(CONSUMER_ROWS * consumers, block_n, problem.causal, problem.window > 0, paired),
        strips=ceil_div(problem.head_dim, strip),
        stages=config["num_stages"],
        q_stages=config["q_stages"],
        consumers=consumers,
        registers=consumer_registers(config),
        overlap=config["overlap"],
        lazy=config["lazy_rescale"],
    )
    programs = ceil_div(tile_count(problem, config), 2 if paired else 1)
    if config["persistent"]:
        programs = min(programs, device_of(tensors.q).sm_count)
    hopper_attention[(programs,)](
        head_descriptor(tensors.q, CONSUMER_ROWS, strip), head_descriptor(tensors.k, block_n, strip),
        head_descriptor(tensors.v, block_n, width), head_descriptor(tensors.out, CONSUMER_ROWS, width),
        tensors.lse, tensors.q_lengths, tensors.kv_lengths, tensors.log2_scale,
        problem.batch, problem.heads, problem.group, problem.q_len, problem.kv_len, problem.window, config["band"],
        plan, num_warps=4, maxnreg=_REGISTERS_AT_LAUNCH[consumers],
    )  # fmt: skip
