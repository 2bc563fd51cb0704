"""The fastest that PyTorch offers for a matmul problem, and DeepGEMM where it is installed, as baselines."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from warptune.kernels.core.baselines import Baseline, rivals
from warptune.kernels.core.tensors import as_tuple
from warptune.kernels.matmul.problem import MatmulProblem
from warptune.kernels.matmul.reference import activated, finished
from warptune.kernels.matmul.tensors import Tensors

_FUSED_BY_VENDOR = {"relu": False, "gelu": True, "gelu_tanh": True}  # whether it is GELU; the vendor's is the tanh form


def baselines(problem: MatmulProblem, tensors: Tensors, like: Any) -> dict[str, Baseline]:
    """Each leaves its result in memory, with the dtypes of `like`: the output, or the tuple of outputs."""
    blas, blas_lt = ("hipblas", "hipblaslt") if torch.version.hip else ("cublas", "cublaslt")
    if (one_call := _one_call(problem, tensors)) is not None:
        # Neither library is always the faster.
        vendors = {library: _with_settings(problem, library, one_call) for library in (blas, blas_lt)}
        return vendors | (deep_gemm(problem, tensors) if tensors.a.is_cuda else {})

    dtypes = [out.dtype for out in as_tuple(like)]
    product = _product(problem, tensors)
    remainder: Callable[[MatmulProblem, torch.Tensor, Tensors], Any] = finished
    if tensors.bias is not None and not problem.scale and not _widens(problem):
        product, remainder = partial(torch.addmm, tensors.bias, tensors.a, tensors.b), activated

    def rest(values: torch.Tensor) -> list[torch.Tensor]:
        results = as_tuple(remainder(problem, values, tensors))
        # A user's reference may return a view or a wider type, which would leave the real work undone.
        dense = torch.contiguous_format
        return [each.to(dtype, memory_format=dense).contiguous() for each, dtype in zip(results, dtypes, strict=True)]

    # `torch.compile` also leaves the product to the vendor's library, and fuses the rest into one kernel.
    torch.compiler.reset()
    compiled = torch.compile(rest, dynamic=False, options={"compile_threads": 1})
    return {
        "eager": _with_settings(problem, blas, lambda: rest(product())),
        "torch.compile": _with_settings(problem, blas, lambda: compiled(product())),
    }


def deep_gemm(problem: MatmulProblem, tensors: Tensors) -> dict[str, Baseline]:
    """It has plain products of bfloat16."""
    if problem.dtype != "bfloat16" or problem.fused or problem.bias or problem.scale or problem.residual:
        return {}
    a, b = tensors.a, tensors.b

    def run(library: Any) -> torch.Tensor:
        out = a.new_empty(problem.m, problem.n, dtype=problem.output_dtype)
        library.bf16_gemm_nt(a, b.T, out, compiled_dims="nk")
        return out

    return rivals({"deep_gemm": "DeepGEMM"}, lambda library: partial(run, library), lambda: a.float() @ b.float())


def _one_call(problem: MatmulProblem, tensors: Tensors) -> Baseline | None:
    """The vendor's own kernel for the whole problem, where it has one."""
    a, b = tensors.a, tensors.b
    added = [tensor for tensor in (tensors.bias, tensors.residual) if tensor is not None]
    if problem.scale or len(added) > 1:
        return None
    if problem.fused is None and not added and (_widens(problem) or not problem.out_dtype):
        return _product(problem, tensors)
    if problem.out_dtype:
        return None
    if problem.fused is None:
        return partial(torch.addmm, added[0], a, b)
    if problem.bias and problem.epilogue in _FUSED_BY_VENDOR:
        return partial(torch._addmm_activation, added[0], a, b, use_gelu=_FUSED_BY_VENDOR[problem.epilogue])
    return None


def _widens(problem: MatmulProblem) -> bool:
    """Whether the product must come out in float32: rounded to 16 bits on the way, it would solve an easier problem."""
    return problem.out_dtype == "float32"


def _product(problem: MatmulProblem, tensors: Tensors) -> Callable[[], torch.Tensor]:
    if _widens(problem):
        return partial(torch.mm, tensors.a, tensors.b, out_dtype=torch.float32)
    return partial(torch.mm, tensors.a, tensors.b)


def _with_settings(problem: MatmulProblem, library: str, call: Baseline) -> Baseline:
    def run() -> object:
        settings = torch.backends.cuda
        library_before, tf32_before = settings.preferred_blas_library(), settings.matmul.allow_tf32
        settings.preferred_blas_library(library)
        settings.matmul.allow_tf32 = problem.dtype == "tf32"
        try:
            return call()
        finally:
            settings.preferred_blas_library(library_before)
            settings.matmul.allow_tf32 = tf32_before

    return run
