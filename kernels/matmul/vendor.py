"""The fastest that PyTorch offers for a matmul problem, as baselines."""

from collections.abc import Callable
from functools import partial

import torch

from warptune.kernels.matmul.problem import MatmulProblem
from warptune.kernels.matmul.reference import activated, finished
from warptune.kernels.matmul.tensors import Tensors

Call = Callable[[], object]
_FUSED_BY_VENDOR = {"relu": False, "gelu": True, "gelu_tanh": True}  # whether it is GELU; the vendor's is the tanh form


def baselines(problem: MatmulProblem, tensors: Tensors) -> dict[str, Call]:
    blas, blas_lt = ("hipblas", "hipblaslt") if torch.version.hip else ("cublas", "cublaslt")
    a, b, bias = tensors.a, tensors.b, tensors.bias
    simple = not (problem.scale or problem.out_dtype)
    one_call: Call | None = None
    if simple and not problem.residual and bias is not None and problem.epilogue in _FUSED_BY_VENDOR:
        one_call = partial(torch._addmm_activation, bias, a, b, use_gelu=_FUSED_BY_VENDOR[problem.epilogue])
    elif simple and problem.fused is None and not (problem.bias and problem.residual):
        added = bias if problem.bias else tensors.residual
        one_call = partial(torch.mm, a, b) if added is None else partial(torch.addmm, added, a, b)
    if one_call is not None:
        # Neither library is always the faster.
        return {library: _with_settings(problem, library, one_call) for library in (blas, blas_lt)}

    def product() -> torch.Tensor:
        if bias is not None and not problem.scale:
            return torch.addmm(bias, a, b)
        return torch.mm(a, b, out_dtype=torch.float32) if problem.out_dtype == "float32" else torch.mm(a, b)

    def rest(values: torch.Tensor) -> object:
        result = (finished if problem.scale else activated)(problem, values, tensors)
        return result.to(problem.output_dtype) if problem.out_dtype else result

    # `torch.compile` also leaves the product to the vendor's library, and fuses the rest into one kernel.
    torch.compiler.reset()
    compiled = torch.compile(rest, dynamic=False, options={"compile_threads": 1})
    return {
        "eager": _with_settings(problem, blas, lambda: rest(product())),
        "torch.compile": _with_settings(problem, blas, lambda: compiled(product())),
    }


def _with_settings(problem: MatmulProblem, library: str, call: Call) -> Call:
    def run() -> None:
        settings = torch.backends.cuda
        library_before, tf32_before = settings.preferred_blas_library(), settings.matmul.allow_tf32
        settings.preferred_blas_library(library)
        settings.matmul.allow_tf32 = problem.dtype == "tf32"
        try:
            call()
        finally:
            settings.preferred_blas_library(library_before)
            settings.matmul.allow_tf32 = tf32_before

    return run
