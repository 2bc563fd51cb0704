"""`matmul` as a `Kernel`: its inputs, its reference and its implementations."""

import math
from collections.abc import Callable, Sequence

import torch

from warptune.kernels.dtypes import torch_dtype
from warptune.kernels.kernel import Choices, Cost, Kernel, Tolerance
from warptune.kernels.matmul import portable, portable_space, vendor
from warptune.kernels.matmul.problem import MatmulProblem
from warptune.kernels.matmul.suites import SUITES
from warptune.kernels.parts.matrices import empty_matrix, filled_normally
from warptune.records import Config, Device, Scalar


class Matmul(Kernel):
    """Dense matrix product, in any layout."""

    name = "matmul"
    Problem = MatmulProblem

    def space(self, problem: MatmulProblem, device: Device) -> list[Choices]:
        return [portable_space.space(device)]

    def rejects(self, problem: MatmulProblem, config: Config, device: Device) -> str | None:
        return portable_space.rejects(problem, config, device)

    def skips(self, problem: MatmulProblem, config: Config, device: Device) -> bool:
        return portable_space.skips(problem, config, device)

    def default(self, problem: MatmulProblem, device: Device) -> Config:
        return portable_space.default(problem, device)

    def inputs(self, problem: MatmulProblem, torch_device: torch.device) -> tuple[torch.Tensor, ...]:
        """Scaled so that the product's elements have unit variance, whatever k is."""
        m, n, k, dtype = problem.m, problem.n, problem.k, torch_dtype(problem.dtype)
        a = empty_matrix(m, k, dtype, torch_device, transposed=problem.a_transposed, aligned=problem.aligned)
        b = empty_matrix(k, n, dtype, torch_device, transposed=problem.b_transposed, aligned=problem.aligned)
        return filled_normally(a, k**-0.25), filled_normally(b, k**-0.25)

    def output(self, problem: MatmulProblem, torch_device: torch.device) -> torch.Tensor:
        return empty_matrix(problem.m, problem.n, torch_dtype(problem.dtype), torch_device, aligned=problem.aligned)

    def reference(self, problem: MatmulProblem, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        wide = torch.float32 if problem.element_bytes == 2 else torch.float64
        return a.to(wide) @ b.to(wide)

    def tolerance(self, problem: MatmulProblem) -> Tolerance:
        """One rounding of the output, and the error of summing k products of a unit-variance result in float32."""
        if problem.dtype == "float32":
            return Tolerance(relative=2**-20, absolute=2**-20 * math.sqrt(problem.k))
        # Matrix units truncate as they accumulate, so their error grows in line with k.
        summing = max(2**-12, problem.k * 2**-24)
        if problem.dtype == "tf32":
            return Tolerance(relative=2**-9, absolute=2**-8 + summing)
        return Tolerance(relative=torch.finfo(torch_dtype(problem.dtype)).eps, absolute=summing)

    def launch(
        self, problem: MatmulProblem, config: Config, out: torch.Tensor, a: torch.Tensor, b: torch.Tensor
    ) -> None:
        portable.launch(problem, config, out, a, b)

    def code(self, problem: MatmulProblem, config: Config) -> Sequence[object]:
        return (portable.launch,)

    def baselines(self, problem: MatmulProblem, a: torch.Tensor, b: torch.Tensor) -> dict[str, Callable[[], object]]:
        return vendor.baselines(problem, a, b)

    def cost(self, problem: MatmulProblem) -> Cost:
        m, n, k = problem.m, problem.n, problem.k
        return Cost(flops=2 * m * n * k, bytes_moved=(m * k + k * n + m * n) * problem.element_bytes)

    def suites(self) -> dict[str, list[dict[str, Scalar]]]:
        return SUITES

    def run_on_hardware(self, implementation: str, target: str) -> bool:
        return target == "sm_90"
