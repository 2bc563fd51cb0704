"""The backward passes of PyTorch's fused attention back ends, as baselines."""

import warnings
from collections.abc import Callable
from contextlib import suppress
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
    d_out = inputs.d_out.nan_to_num() if problem.ragged else inputs.d_out
    if inputs.forward.q_offsets is not None:
        d_out, _ = padded(d_out, inputs.forward.q_offsets)
    found = {}
    for name, forward in pytorch(problem, inputs.forward).items():
        with suppress(RuntimeError), warnings.catch_warnings(action="ignore"):  # a back end that refuses also warns
            if (node := _node_of(forward)).name().startswith("ScaledDotProduct"):
                found[name] = partial(torch.no_grad()(node.__call__), d_out)
    return accepted(found)


def _node_of(forward: Any) -> Any:
    """`forward` is a `partial` of a back end, and of q, k and v as that takes them."""
    backend, *tensors = forward.args
    with torch.enable_grad():
        return forward.func(backend, *(each.detach().requires_grad_() for each in tensors), **forward.keywords).grad_fn
