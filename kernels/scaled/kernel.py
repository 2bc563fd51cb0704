"""`scaled_matmul` and `grouped_matmul` as `Kernel`s: their inputs, their reference and their implementations."""

import math
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

import torch

from warptune.kernels.core.implementations import Implementation, ImplementedKernel
from warptune.kernels.core.kernel import Cost, Tolerance
from warptune.kernels.scaled import baselines, blackwell, hopper, portable, reference, weight_only, widened
from warptune.kernels.scaled.formats.elements import E4M3
from warptune.kernels.scaled.inputs import busy_experts, random_inputs, uneven_offsets
from warptune.kernels.scaled.problem import BaseProblem, GroupedProblem, ScaledProblem
from warptune.kernels.scaled.suites import GROUPED_SUITES, SCALED_SUITES
from warptune.kernels.scaled.tensors import Tensors
from warptune.records import Config, Scalar

# The default is the first that can run the problem.
_IMPLEMENTATIONS: dict[Scalar, Implementation] = {
    "hopper": hopper.IMPLEMENTATION,
    "widened": widened.IMPLEMENTATION,
    "weight_only": weight_only.IMPLEMENTATION,
    "portable": portable.IMPLEMENTATION,
    # Never the default, as it has only been compiled.
    "blackwell": blackwell.IMPLEMENTATION,
}

# Hopper's FP8 MMA keeps about 14 bits while it sums 128 products.
_FP8_ACCUMULATION_ERROR = 2**-7
_META = torch.device("meta")


class _BaseKernel(ImplementedKernel):
    implementations = _IMPLEMENTATIONS
    added_parameters = MappingProxyType({"multicast": "none"})

    def inputs(self, problem: BaseProblem, torch_device: torch.device) -> Sequence[Any]:
        device = torch.device(torch_device)
        offsets = uneven_offsets(problem.groups, problem.m, device) if problem.grouped else None
        return random_inputs(problem, offsets, device)

    def output(self, problem: BaseProblem, torch_device: torch.device) -> torch.Tensor:
        return torch.empty(problem.m, problem.n, dtype=problem.output_dtype, device=torch_device)

    def reference(self, problem: BaseProblem, *inputs: Any) -> torch.Tensor:
        return reference.product(problem, Tensors(self.output(problem, _META), *inputs))

    def tolerance(self, problem: BaseProblem) -> Tolerance:
        """One rounding of the output, and the error of summing k products of a unit-variance result."""
        floor = _FP8_ACCUMULATION_ERROR if problem.activations.element is E4M3 else 2**-12
        rounding = max(2**-20, torch.finfo(problem.output_dtype).eps)
        return Tolerance(relative=rounding, absolute=max(floor, problem.k * 2**-24))

    def launch(self, problem: BaseProblem, config: Config, out: Any, *inputs: Any) -> None:
        self.implementation(config).launch(problem, config, Tensors(out, *inputs))

    def baselines(self, problem: BaseProblem, *inputs: Any) -> dict[str, Callable[[], object]]:
        return baselines.baselines(problem, Tensors(self.output(problem, _META), *inputs))

    def cost(self, problem: BaseProblem) -> Cost:
        m, n, k = problem.m, problem.n, problem.k
        a, b = (
            each.rows * each.row_bytes(k) + math.prod(each.plain_shape[-2:]) * each.scale_bytes
            for each in (problem.activations, problem.weights)
        )
        busy = busy_experts(problem.groups, m)  # an expert with no rows is never read
        return Cost(2 * m * n * k, a + busy * b + m * n * problem.output_dtype.itemsize)


class ScaledMatmul(_BaseKernel):
    """Matrix product of quantised operands: FP8 with block or row scales, MXFP8, MXFP4 and NVFP4, or 4-bit weights."""

    name = "scaled_matmul"
    Problem = ScaledProblem

    def suites(self) -> dict[str, list[dict[str, Scalar]]]:
        return SCALED_SUITES


class GroupedMatmul(_BaseKernel):
    """A mixture of experts' products, on rows that are sorted by expert: in 16 bits or any scaled format."""

    name = "grouped_matmul"
    Problem = GroupedProblem

    def suites(self) -> dict[str, list[dict[str, Scalar]]]:
        return GROUPED_SUITES
