"""`attention` as a `Kernel`: its inputs, its reference and its implementations."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch

from warptune.kernels.attention import baselines, blackwell, hopper, portable, reference
from warptune.kernels.attention.cost import cost_of
from warptune.kernels.attention.inputs import empty_outputs, random_tensors
from warptune.kernels.attention.problem import AttentionProblem, rounded_length
from warptune.kernels.attention.suites import SUITES
from warptune.kernels.attention.tensors import Tensors
from warptune.kernels.core.implementations import Implementation, ImplementedKernel
from warptune.kernels.core.kernel import Cost, Tolerance
from warptune.records import Config, Scalar

# The default is the first that can run the problem.
_IMPLEMENTATIONS: dict[Scalar, Implementation] = {
    "hopper": hopper.IMPLEMENTATION,
    "portable": portable.IMPLEMENTATION,
    # Never the default, as it has only been compiled.
    "blackwell": blackwell.IMPLEMENTATION,
}

_LSE_TOLERANCE = Tolerance(relative=2**-18, absolute=2**-10)


class Attention(ImplementedKernel):
    """Flash attention's forward pass, for prefill and decode: causal, windowed, grouped, ragged or paged."""

    name = "attention"
    Problem = AttentionProblem
    implementations = _IMPLEMENTATIONS
    added_parameters: ClassVar = {"take_turns": True, "pack_heads": False, "sum_by_mma": False, "splits": 1}

    def inputs(self, problem: AttentionProblem, torch_device: torch.device) -> Sequence[Any]:
        """In the order of `Tensors`, after the outputs."""
        return random_tensors(problem, torch.device(torch_device))[2:]

    def output(self, problem: AttentionProblem, torch_device: torch.device) -> Any:
        """`out`, or with `lse` both."""
        out, lse = empty_outputs(problem, torch_device)
        return (out, lse) if problem.lse else out

    def reference(self, problem: AttentionProblem, *inputs: Any) -> Any:
        out, lse = reference.attention(problem, _without_outputs(problem, inputs))
        return (out, lse) if problem.lse else out

    def tolerance(self, problem: AttentionProblem) -> Tolerance | Sequence[Tolerance]:
        """The rounding of the output, and of the few large weights by which unit-variance values are multiplied."""
        unit = torch.finfo(getattr(torch, problem.dtype)).eps
        of_out = Tolerance(relative=unit, absolute=1.5 * unit)
        return (of_out, _LSE_TOLERANCE) if problem.lse else of_out

    def rounded(self, problem: AttentionProblem) -> AttentionProblem:
        lengths = {name: rounded_length(name, getattr(problem, name)) for name in ("q_len", "kv_len")}
        return problem.model_copy(update=lengths)

    def launch(self, problem: AttentionProblem, config: Config, out: Any, *inputs: Any) -> None:
        out, lse = out if problem.lse else (out, None)
        self.implementation(config).launch(problem, config, Tensors(out, lse, *inputs))

    def baselines(self, problem: AttentionProblem, *inputs: Any) -> dict[str, Callable[[], object]]:
        return baselines.baselines(problem, _without_outputs(problem, inputs))

    def cost(self, problem: AttentionProblem) -> Cost:
        return cost_of(problem)

    def suites(self) -> dict[str, list[dict[str, Scalar]]]:
        return SUITES


def _without_outputs(problem: AttentionProblem, inputs: Sequence[Any]) -> Tensors:
    return Tensors(*empty_outputs(problem, torch.device("meta")), *inputs)
