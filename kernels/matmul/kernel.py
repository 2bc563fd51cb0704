"""`matmul` as a `Kernel`: its inputs, its reference and its implementations."""

import math
from collections.abc import Callable, Sequence
from types import MappingProxyType
from typing import Any

import torch

from warptune.kernels.common.addressing import empty_matrix, fill_normal
from warptune.kernels.core.dtypes import torch_dtype
from warptune.kernels.core.epilogue import StoringEpilogue
from warptune.kernels.core.implementations import Implementation, ImplementedKernel
from warptune.kernels.core.kernel import Cost, Tolerance
from warptune.kernels.matmul import baselines, cdna, gemv, hopper, portable
from warptune.kernels.matmul.problem import MatmulProblem
from warptune.kernels.matmul.reference import finished
from warptune.kernels.matmul.suites import SUITES
from warptune.kernels.matmul.tensors import Tensors
from warptune.records import Config, Device, Scalar

# The default is the first that can run the problem.
_IMPLEMENTATIONS: dict[Scalar, Implementation] = {
    "gemv": gemv.IMPLEMENTATION,
    "hopper": hopper.IMPLEMENTATION,
    "portable": portable.IMPLEMENTATION,
    # Never the default, as it has only been compiled.
    "cdna": cdna.IMPLEMENTATION,
}
_SHORT_K = 1024


class Matmul(ImplementedKernel):
    """Dense matrix product in any layout, with fused epilogues."""

    name = "matmul"
    Problem = MatmulProblem
    implementations = _IMPLEMENTATIONS
    added_parameters = MappingProxyType({"multicast": "none"})

    def usable(self, problem: MatmulProblem, device: Device) -> list[Implementation]:
        """Hopper's consumers store unaligned rows element by element, which only a long main loop hides."""
        usual = super().usable(problem, device)
        only_rows = problem.tma_store_obstacle() and not problem.stores_itself and not problem.tma_obstacle()
        if only_rows and problem.m > 32 and problem.k <= _SHORT_K:
            return sorted(usual, key=lambda each: each is not portable.IMPLEMENTATION)
        return usual

    def inputs(self, problem: MatmulProblem, torch_device: torch.device) -> tuple[Any, ...]:
        """a, b, scale, bias, residual and the epilogue's extras. The product has unit variance, whatever k is."""
        m, n, k, dtype, aligned = problem.m, problem.n, problem.k, torch_dtype(problem.dtype), problem.aligned
        a = empty_matrix(m, k, dtype, torch_device, transposed=problem.a_transposed, aligned=aligned)
        b = empty_matrix(k, n, dtype, torch_device, transposed=problem.b_transposed, aligned=aligned)
        return (
            fill_normal(a, k**-0.25),
            fill_normal(b, k**-0.25),
            torch.full((1,), 0.7, device=torch_device) if problem.scale else None,
            fill_normal(torch.empty(n, dtype=dtype, device=torch_device), 0.5) if problem.bias else None,
            fill_normal(self.output(problem, torch_device)) if problem.residual else None,
            *(problem.fused.inputs(problem, torch_device) if problem.fused else ()),
        )

    def output(self, problem: MatmulProblem, torch_device: torch.device) -> Any:
        if isinstance(problem.fused, StoringEpilogue):
            return problem.fused.output(problem, torch_device)
        return empty_matrix(problem.m, problem.width, problem.output_dtype, torch_device, aligned=problem.aligned)

    def initial(self, problem: MatmulProblem, *inputs: Any) -> Any:
        if isinstance(problem.fused, StoringEpilogue):
            return problem.fused.initial(problem, *_tensors(None, inputs).extras)
        return None

    def reference(self, problem: MatmulProblem, *inputs: Any) -> Any:
        tensors, wide = _tensors(None, inputs), torch.float32 if problem.element_bytes == 2 else torch.float64
        return finished(problem, tensors.a.to(wide) @ tensors.b.to(wide), tensors)

    def tolerance(self, problem: MatmulProblem) -> Tolerance | Sequence[Tolerance]:
        """One rounding of the output, and the error of summing k products of a unit-variance result in float32."""
        rounding = max(2**-20, torch.finfo(problem.output_dtype).eps)
        # Matrix units truncate as they accumulate, so their error grows in line with k.
        summing = max(2**-12, problem.k * 2**-24)
        if problem.dtype == "float32":
            product = Tolerance(relative=rounding, absolute=2**-20 * math.sqrt(problem.k))
        elif problem.dtype == "tf32":
            product = Tolerance(relative=max(rounding, 2**-9), absolute=2**-8 + summing)
        else:
            product = Tolerance(relative=rounding, absolute=summing)
        return problem.fused.tolerance(problem, product) if problem.fused else product

    def launch(self, problem: MatmulProblem, config: Config, out: Any, *inputs: Any) -> None:
        self.implementation(config).launch(problem, config, _tensors(out, inputs))

    def code(self, problem: MatmulProblem, config: Config) -> Sequence[object]:
        fused = (problem.fused.function, problem.gated) if problem.fused else ()
        return *super().code(problem, config), *fused

    def baselines(self, problem: MatmulProblem, *inputs: Any) -> dict[str, Callable[[], object]]:
        return baselines.baselines(problem, _tensors(None, inputs), self.output(problem, torch.device("meta")))

    def cost(self, problem: MatmulProblem) -> Cost:
        m, n, k = problem.m, problem.n, problem.k
        read = (m * k + k * n + n * problem.bias) * problem.element_bytes
        return Cost(2 * m * n * k, read + m * problem.width * problem.output_dtype.itemsize * (1 + problem.residual))

    def suites(self) -> dict[str, list[dict[str, Scalar]]]:
        return SUITES


def _tensors(out: Any, inputs: Sequence[Any]) -> Tensors:
    return Tensors(out, *inputs[:5])._replace(extras=tuple(inputs[5:]))
