"""`attention_backward` as a `Kernel`: its inputs, its reference and its implementations."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from warptune.kernels.attention.cost import cost_of
from warptune.kernels.attention_backward import baselines, hopper, portable, reference
from warptune.kernels.attention_backward.inputs import empty_gradients, random_inputs
from warptune.kernels.attention_backward.problem import BackwardProblem
from warptune.kernels.attention_backward.suites import SUITES
from warptune.kernels.attention_backward.tensors import Gradients, Inputs
from warptune.kernels.core.implementations import Implementation, ImplementedKernel
from warptune.kernels.core.kernel import Cost, Tolerance
from warptune.records import Config, Scalar

# The default is the first that can run the problem.
_IMPLEMENTATIONS: dict[Scalar, Implementation] = {
    "hopper": hopper.IMPLEMENTATION,
    "portable": portable.IMPLEMENTATION,
}


class AttentionBackward(ImplementedKernel):
    """Flash attention's backward pass: the gradients of q, k, v and the sinks."""

    name = "attention_backward"
    Problem = BackwardProblem
    implementations = _IMPLEMENTATIONS

    def inputs(self, problem: BackwardProblem, torch_device: torch.device) -> Sequence[Any]:
        """`d_out`, `d_lse`, and then all of the forward pass's `Tensors`."""
        d_out, d_lse, forward = random_inputs(problem, torch.device(torch_device))
        return d_out, d_lse, *forward

    def output(self, problem: BackwardProblem, torch_device: torch.device) -> Any:
        """dq, dk and dv, and with `sinks` theirs."""
        return empty_gradients(problem, torch_device)[: 3 + problem.sinks]

    def reference(self, problem: BackwardProblem, *inputs: Any) -> Any:
        return reference.gradients(problem, Inputs.of(*inputs))[: 3 + problem.sinks]

    def tolerance(self, problem: BackwardProblem) -> Sequence[Tolerance]:
        """P and dS are rounded before they are multiplied. Where one key has all the weight, dS cancels to noise."""
        unit = torch.finfo(getattr(torch, problem.dtype)).eps
        of_sinks = Tolerance(relative=2**-14, absolute=2**-14 * math.sqrt(problem.batch * problem.q_len))
        return [Tolerance(relative=unit, of_rms=4 * unit, absolute=2**-12)] * 3 + [of_sinks] * problem.sinks

    def launch(self, problem: BackwardProblem, config: Config, out: Any, *inputs: Any) -> None:
        self.implementation(config).launch(problem, config, (Gradients(*out), Inputs.of(*inputs)))

    def baselines(self, problem: BackwardProblem, *inputs: Any) -> dict[str, Callable[[], object]]:
        return baselines.baselines(problem, Inputs.of(*inputs))

    def cost(self, problem: BackwardProblem) -> Cost:
        """Five products to the forward pass's two. Each of its tensors is read, and has a gradient."""
        flops, moved = cost_of(problem)
        dim, v_dim = problem.head_dim, problem.v_head_dim
        return Cost(flops * (3 * dim + 2 * v_dim) / (dim + v_dim), 2 * moved)

    def suites(self) -> dict[str, list[dict[str, Scalar]]]:
        return SUITES
