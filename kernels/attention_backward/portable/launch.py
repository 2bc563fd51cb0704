"""The portable backward pass's launcher."""

from typing import Any

import torch

from warptune.kernels.attention.common.strided import strided
from warptune.kernels.attention_backward.common.configs import split_count
from warptune.kernels.attention_backward.common.preprocess import preprocess
from warptune.kernels.attention_backward.common.sequences import sizes_of, slot_count, tables_of
from warptune.kernels.attention_backward.common.softmax import score_factors
from warptune.kernels.attention_backward.common.splits import Destination, key_destinations
from warptune.kernels.attention_backward.portable.configs import Tiling, tilings
from warptune.kernels.attention_backward.portable.device import Plan, portable_key_gradients, portable_query_gradients
from warptune.kernels.attention_backward.problem import BackwardProblem
from warptune.kernels.attention_backward.tensors import Gradients, Inputs
from warptune.kernels.common.compat import FP_FUSION
from warptune.kernels.common.sizes import next_power_of_two
from warptune.kernels.core.launching import device_of
from warptune.kernels.core.targets import target_of


def launch(problem: BackwardProblem, config: dict[str, Any], tensors: tuple[Gradients, Inputs]) -> None:
    gradients, inputs = tensors
    forward, sizes, (keys, queries) = inputs.forward, sizes_of(problem, inputs.forward), tilings(config)
    operands = *map(strided, (forward.q, forward.k, forward.v, inputs.d_out)), preprocess(problem, *tensors, sizes)
    common = *tables_of(forward), forward.scale, *score_factors(problem, forward), *sizes
    slots, splits = slot_count(problem, sizes.kv_rows, keys.held), split_count(problem, config)
    with key_destinations(gradients, splits) as destinations:
        portable_key_gradients[(problem.kv_heads * splits * slots,)](
            *operands, *destinations, *common, slots, splits, **_options(problem, keys, forward.q)
        )
    slots, dq = slot_count(problem, sizes.q_rows, queries.held), Destination(strided(gradients.q), None)
    portable_query_gradients[(problem.heads * slots,)](
        *operands, dq, *common, slots, **_options(problem, queries, forward.q)
    )


def _options(problem: BackwardProblem, tiling: Tiling, tensor: torch.Tensor) -> dict[str, Any]:
    dim, v_dim, upcast = problem.head_dim, problem.v_head_dim, target_of(device_of(tensor)).backend == "cpu"
    plan = Plan(tiling.held, tiling.streamed, dim, v_dim, next_power_of_two(dim), next_power_of_two(v_dim), upcast)
    return {"PLAN": plan, "num_warps": tiling.warps, "num_stages": tiling.stages, **FP_FUSION}
