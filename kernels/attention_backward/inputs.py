"""Random inputs: attention's, what its reference makes of them, and gradients with NaN for padding."""

import math

import torch

from warptune.kernels.attention import reference
from warptune.kernels.attention.inputs import empty_heads, empty_outputs, random_tensors
from warptune.kernels.attention.tensors import Tensors
from warptune.kernels.attention_backward.problem import BackwardProblem
from warptune.kernels.attention_backward.tensors import Gradients, Inputs
from warptune.kernels.common.addressing import fill_normal


def random_inputs(problem: BackwardProblem, device: torch.device) -> Inputs:
    return inputs_after(problem, random_tensors(problem, device))


def inputs_after(problem: BackwardProblem, forward: Tensors) -> Inputs:
    """For a forward pass's inputs."""
    with_lse, device = problem.model_copy(update={"lse": True}), forward.q.device
    (out, lse), (d_out, d_lse) = empty_outputs(with_lse, device), empty_outputs(problem, device)
    assert lse is not None
    if not out.is_meta:
        for output, value in zip((out, lse), reference.attention(problem, forward), strict=True):
            output.copy_(value)
        padding = forward.q[..., 0].isnan()
        fill_normal(d_out).masked_fill_(padding[..., None], math.nan)
        if d_lse is not None:
            fill_normal(d_lse).masked_fill_(padding, math.nan)
    return Inputs(d_out, d_lse, forward._replace(out=out, lse=lse))


def empty_gradients(problem: BackwardProblem, device: torch.device) -> Gradients:
    like = random_tensors(problem, torch.device("meta"))
    dq, dk, dv = (empty_heads(problem, each.shape, device) for each in (like.q, like.k, like.v))  # type: ignore[arg-type]
    return Gradients(
        dq, dk, dv, torch.empty(problem.heads, dtype=torch.float32, device=device) if problem.sinks else None
    )
