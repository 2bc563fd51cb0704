"""The backward passes of PyTorch's fused attention back ends, as baselines."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from warptune.kernels.attention.baselines import pytorch
from warptune.kernels.attention.reference import padded
from warptune.kernels.attention_backward import reference
from warptune.kernels.attention_backward.problem import BackwardProblem
from warptune.kernels.attention_backward.tensors import Inputs
from warptune.kernels.core.baselines import accepted


def baselines(problem: BackwardProblem, inputs: Inputs) -> dict[str, Callable[[], Any]]:
    """Each runs its forward pass here, untimed. Its node is then called directly, without autograd's engine."""
    if problem.softcap or problem.sinks:  # SDPA has neither
        return {"unfused": partial(reference.gradients, problem, inputs, inputs.d_out.dtype)}
    leaves: Any = {name: getattr(inputs.forward, name).detach().requires_grad_() for name in "qkv"}
    with torch.enable_grad():
        nodes = {name: call().grad_fn for name, call in pytorch(problem, inputs.forward._replace(**leaves)).items()}
    d_out = inputs.d_out.nan_to_num() if problem.ragged else inputs.d_out
    if inputs.forward.q_offsets is not None:
        d_out, _ = padded(d_out, inputs.forward.q_offsets)
    fused = {name: node for name, node in nodes.items() if node.name().startswith("ScaledDotProduct")}
    return accepted({name: partial(torch.no_grad()(node.__call__), d_out) for name, node in fused.items()})
