"""The Blackwell attention's launcher. Compiled, not run on hardware."""

from typing import Any

from warptune.kernels.attention.blackwell import configs as budget
from warptune.kernels.attention.blackwell.device import Plan, blackwell_attention
from warptune.kernels.attention.common.loads import head_descriptor
from warptune.kernels.attention.common.tile_scheduler import Schedule
from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.attention.tensors import Tensors
from warptune.kernels.common.compat import FP_FUSION
from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.core.launching import device_of


def launch(problem: AttentionProblem, config: dict[str, Any], tensors: Tensors) -> None:
    block_n, paired = config["block_n"], config["order"] == "paired"
    strip, out_columns = budget.strip_columns(problem), budget.out_columns(problem, config)
    plan = Plan(
        schedule=Schedule(config["block_m"], block_n, problem.causal, problem.window > 0, paired),
        slabs=budget.slabs(config),
        strips=ceil_div(problem.head_dim, strip),
        stages=config["num_stages"],
        q_stages=config["q_stages"],
        score_stages=config["score_stages"],
        score_chunks=block_n // config["chunk_columns"],
        out_chunks=ceil_div(problem.v_head_dim, out_columns),
        lazy=config["lazy_rescale"],
    )
    programs = min(ceil_div(budget.tile_count(problem, config), 2 if paired else 1), device_of(tensors.q).sm_count)
    blackwell_attention[(programs,)](
        head_descriptor(tensors.q, budget.SLAB_ROWS, strip), head_descriptor(tensors.k, block_n, strip),
        head_descriptor(tensors.v, block_n, budget.total_columns(problem)),
        head_descriptor(tensors.out, budget.SLAB_ROWS, out_columns),
        tensors.lse, tensors.q_lengths, tensors.kv_lengths, tensors.log2_scale,
        problem.batch, problem.heads, problem.group, problem.q_len, problem.kv_len, problem.window, config["band"],
        plan, num_warps=4, **FP_FUSION,
    )  # fmt: skip
