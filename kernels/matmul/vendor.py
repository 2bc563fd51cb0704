"""The vendor's libraries, through PyTorch, as baselines."""

from collections.abc import Callable
from functools import partial

import torch

from warptune.kernels.matmul.problem import MatmulProblem


def baselines(problem: MatmulProblem, a: torch.Tensor, b: torch.Tensor) -> dict[str, Callable[[], object]]:
    """Both of PyTorch's BLAS back ends, since neither is always the faster."""
    out = torch.empty((problem.m, problem.n), dtype=a.dtype, device=a.device)

    def product(library: str) -> None:
        settings = torch.backends.cuda
        library_before, tf32_before = settings.preferred_blas_library(), settings.matmul.allow_tf32
        settings.preferred_blas_library(library)
        settings.matmul.allow_tf32 = problem.dtype == "tf32"
        try:
            torch.mm(a, b, out=out)
        finally:
            settings.preferred_blas_library(library_before)
            settings.matmul.allow_tf32 = tf32_before

    libraries = ("hipblas", "hipblaslt") if torch.version.hip else ("cublas", "cublaslt")
    return {library: partial(product, library) for library in libraries}
