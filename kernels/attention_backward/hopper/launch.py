"""The launcher of the backward pass for Hopper."""

from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from warptune.kernels.attention.common.strided import strided
from warptune.kernels.attention_backward.common.configs import split_count
from warptune.kernels.attention_backward.common.preprocess import ROWS, preprocess
from warptune.kernels.attention_backward.common.sequences import Sizes, sizes_of, slot_count, tables_of
from warptune.kernels.attention_backward.common.softmax import score_factors
from warptune.kernels.attention_backward.common.splits import Destination, key_destinations
from warptune.kernels.attention_backward.hopper.configs import Tiling, of_keys, of_queries, widths_of
from warptune.kernels.attention_backward.hopper.device import Plan, hopper_attention_backward
from warptune.kernels.attention_backward.hopper.loads import sequence_descriptor
from warptune.kernels.attention_backward.hopper.postprocess import attention_round_dq
from warptune.kernels.attention_backward.problem import BackwardProblem
from warptune.kernels.attention_backward.tensors import Gradients, Inputs
from warptune.kernels.common.dependent_launch import overlapping
from warptune.kernels.core.launching import device_of

_REGISTERS_AT_LAUNCH = 168
_ROUNDING = {"bfloat16": "cvt.rn.bf16x2.f32 $0, $2, $1;", "float16": "cvt.rn.f16x2.f32 $0, $2, $1;"}
_PIECE = [16, 256]


def launch(problem: BackwardProblem, config: dict[str, Any], tensors: tuple[Gradients, Inputs]) -> None:
    gradients, inputs = tensors
    forward, sizes, widths = inputs.forward, sizes_of(problem, inputs.forward), widths_of(problem)
    rows, fused, device = problem.heads * sizes.workspace_rows, config["dq"] == "fused", device_of(forward.q)
    dq_sums = forward.q.new_empty(rows, widths[0], dtype=torch.float32) if fused else None
    statistics, dq = preprocess(problem, gradients, inputs, sizes, dq_sums), Destination(strided(gradients.q), None)

    def run(tiling: Tiling, sizes: Sizes, splits: int, outputs: list[Any]) -> None:
        order = slice(None, None, -1 if tiling.holds_queries else 1)
        held, streamed = ((forward.k, forward.v), (forward.q, inputs.d_out))[order]
        slots = slot_count(problem, sizes.kv_rows, tiling.held << config["paired"])
        programs = sizes.kv_heads * splits * slots
        if config["persistent"]:
            programs = min(programs, device.sm_count)
        hopper_attention_backward[(programs,)](
            *(sequence_descriptor(tensor, tiling.held, width) for tensor, width in zip(held, widths, strict=True)),
            *(sequence_descriptor(each, tiling.streamed, width) for each, width in zip(streamed, widths, strict=True)),
            _plain_descriptor(statistics, [tiling.held if tiling.holds_queries else tiling.streamed]),
            None if dq_sums is None else _plain_descriptor(dq_sums.view(-1, _PIECE[1]), _PIECE),
            *outputs, *tables_of(forward)[order], forward.scale, *score_factors(problem, forward),
            *sizes, slots, splits, int(config["paired"]), problem.group, _plan(problem, config, tiling),
            num_warps=4, maxnreg=_REGISTERS_AT_LAUNCH, **overlapping(device),
        )  # fmt: skip

    with key_destinations(gradients, splits := split_count(problem, config)) as destinations:
        run(of_keys(problem, config), sizes, splits, destinations)
    if fused:
        attention_round_dq[(rows // ROWS.value,)](
            dq, dq_sums, tables_of(forward)[0], forward.scale, sizes.batch, sizes.q_rows, sizes.workspace_rows,
            problem.head_dim, widths[0], num_warps=8, **overlapping(device),
        )  # fmt: skip
    else:
        run(of_queries(problem), _transposed(sizes), 1, [dq, None])


def _transposed(sizes: Sizes) -> Sizes:
    """With queries in the place of keys, and each head in a group of its own."""
    heads = {"kv_heads": sizes.kv_heads * sizes.group, "group": 1}
    mask = {"ahead": sizes.behind - 1, "behind": sizes.ahead + 1}
    return sizes._replace(q_rows=sizes.kv_rows, kv_rows=sizes.q_rows, **heads, **mask)


def _plan(problem: BackwardProblem, config: dict[str, Any], tiling: Tiling) -> Plan:
    return Plan(
        **tiling._asdict(),
        fused=config["dq"] == "fused",
        dim=problem.head_dim,
        v_dim=problem.v_head_dim,
        late_dq=config["late_dq"] and config["dq"] == "fused",
        rounding=_ROUNDING[problem.dtype],
    )


def _plain_descriptor(tensor: torch.Tensor, block: list[int]) -> object:
    return TensorDescriptor.from_tensor(tensor, block, gl.NVMMASharedLayout(0, 32, len(block)))
