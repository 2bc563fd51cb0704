"""The rotary embedding's launcher."""

from typing import Any

import torch
from triton import knobs

from warptune.kernels.common.dependent_launch import overlapping
from warptune.kernels.common.sizes import ceil_div, next_power_of_two
from warptune.kernels.core.launching import device_of
from warptune.kernels.rotary.device import Heads, Plan, Table, rotate_heads
from warptune.kernels.rotary.problem import RotaryProblem, Tensors


def launch(problem: RotaryProblem, config: dict[str, Any], tensors: Tensors) -> None:
    half, block, device = problem.head_dim // 2, config["block_heads"], device_of(tensors.q)
    plan = Plan(
        heads=problem.heads,
        kv_heads=problem.kv_heads,
        half=half,
        lanes=next_power_of_two(half),
        second_angles=0 if problem.half_tables else half,
        block_heads=block,
        inverse=problem.inverse,
        interpreted=knobs.runtime.interpret,
    )
    q = Heads(tensors.q_out, tensors.q_weight, tensors.q, *_strides(tensors.q)[:3])
    k = Heads(tensors.k_out, tensors.k_weight, tensors.k, *_strides(tensors.k)[:3])
    cos, sin = (Table(table, *_strides(table)) for table in (tensors.cos, tensors.sin))
    programs = ceil_div(problem.m * problem.heads, block) + ceil_div(problem.m * problem.kv_heads, block)
    rotate_heads[(programs,)](
        q, k, cos, sin, problem.m, tensors.q.shape[2], tensors.eps, tensors.weight_offset,
        plan, num_warps=config["num_warps"], **overlapping(device),
    )  # fmt: skip


def _strides(tensor: torch.Tensor) -> list[int]:
    """Zero for an axis of one element, which broadcasts it, and keeps its arbitrary stride from choosing the build."""
    return [stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)]
