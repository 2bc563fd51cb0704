"""`rms_norm` and `quantise` as `Kernel`s."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from warptune.kernels.core.implementations import Implementation, ImplementedKernel
from warptune.kernels.core.kernel import Cost, Tolerance
from warptune.kernels.rowwise import configs, launch, reference
from warptune.kernels.rowwise.inputs import random_inputs
from warptune.kernels.rowwise.problem import NormProblem, QuantiseProblem, RowProblem, with_rounded_rows
from warptune.kernels.rowwise.suites import NORM_SUITES, QUANTISE_SUITES
from warptune.kernels.rowwise.tensors import Inputs, empty_outputs, named_outputs
from warptune.records import Config, Scalar

_DESCRIPTIONS = {
    "implementation": "One plain Triton kernel for every size and target",
    "block_m": "Rows for each program",
    "block_k": "Values of each row in a chunk",
    "chunks": "Chunks that a program holds in registers. If a row that is needed whole is longer, it is read again",
    "num_warps": "Warps in each program",
}
_IMPLEMENTATIONS: dict[Scalar, Implementation] = {
    "portable": Implementation(launch.launch, configs, ran_on=("sm_90",), descriptions=_DESCRIPTIONS)
}
_META = torch.device("meta")


class _RowKernel(ImplementedKernel):
    implementations = _IMPLEMENTATIONS

    def rounded(self, problem: RowProblem) -> RowProblem:
        return with_rounded_rows(problem)

    def inputs(self, problem: RowProblem, torch_device: torch.device) -> Sequence[Any]:
        return random_inputs(problem, torch.device(torch_device))

    def output(self, problem: RowProblem, torch_device: torch.device) -> tuple[torch.Tensor, ...]:
        return empty_outputs(problem, torch_device).listed()

    def reference(self, problem: RowProblem, *inputs: Any) -> tuple[torch.Tensor, ...]:
        return reference.outputs_of(problem.fused, problem.operand, Inputs(*inputs)).listed()

    def launch(self, problem: RowProblem, config: Config, out: Any, *inputs: Any) -> None:
        self.implementation(config).launch(problem, config, (named_outputs(problem, out), Inputs(*inputs)))

    def baselines(self, problem: RowProblem, *inputs: Any) -> dict[str, Callable[[], object]]:
        """`copy` moves as many bytes, and computes nothing."""
        compiled = reference.compiled(reference.outputs_of)
        source = inputs[0].new_zeros(int(self.cost(problem).bytes_moved) // 32 * 2, dtype=torch.int64)
        return {
            "torch.compile": partial(compiled, problem.fused, problem.operand, Inputs(*inputs)),
            "copy": partial(torch.empty_like(source).copy_, source),
        }

    def cost(self, problem: RowProblem) -> Cost:
        tensors = (*random_inputs(problem, _META), *empty_outputs(problem, _META))
        return Cost(0, sum(each.nbytes for each in tensors if isinstance(each, torch.Tensor)))


class RmsNorm(_RowKernel):
    """RMS normalisation of each row, with an optional residual added first."""

    name = "rms_norm"
    Problem = NormProblem

    def tolerance(self, problem: NormProblem) -> list[Tolerance]:
        """The reference is rounded too, so the two may be a last place apart. The sum is exact."""
        limits = torch.finfo(getattr(torch, problem.dtype))
        return [Tolerance(max(2**-19, limits.eps), absolute=limits.tiny * limits.eps)] + [
            Tolerance()
        ] * problem.residual

    def suites(self) -> dict[str, list[dict[str, Scalar]]]:
        return NORM_SUITES


class Quantise(_RowKernel):
    """Activations to FP8, MX or NVFP4 with their scales, optionally after an RMS norm or SwiGLU."""

    name = "quantise"
    Problem = QuantiseProblem

    def tolerance(self, problem: QuantiseProblem) -> Tolerance:
        return Tolerance()

    def suites(self) -> dict[str, list[dict[str, Scalar]]]:
        return QUANTISE_SUITES
