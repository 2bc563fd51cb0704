"""DeepGEMM as a baseline. The weights are laid out once; padding the experts' rows is in the timed call."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.core.baselines import Baseline, rivals
from warptune.kernels.scaled import reference
from warptune.kernels.scaled.formats.elements import bits_of
from warptune.kernels.scaled.problem import BaseProblem
from warptune.kernels.scaled.tensors import Tensors

# Built for each n and k, as engines run it. Scales rounded to powers of two would be another problem.
_FP8_OPTIONS = {"compiled_dims": "nk", "disable_ue8m0_cast": True}


def deep_gemm(problem: BaseProblem, tensors: Tensors) -> dict[str, Baseline]:
    if problem.format not in ("fp8_block", "bfloat16") or tensors.bias is not None:
        return {}
    expected = partial(reference.product, problem, tensors)
    return rivals({"deep_gemm": "DeepGEMM"}, partial(_prepared, problem, tensors), expected)


def _prepared(problem: BaseProblem, tensors: Tensors, library: Any) -> Callable[[], torch.Tensor]:
    weights: Any = bits_of(tensors.b).mT.contiguous().view(tensors.b.dtype)
    if tensors.scale_b is not None:
        weights = weights, problem.weights.to_plain(tensors.scale_b).contiguous()
    if tensors.offsets is not None:
        return partial(_grouped, problem, tensors, library, weights, tensors.offsets)

    # An engine's quantiser writes them so.
    scales = library.get_mn_major_tma_aligned_tensor(tensors.scale_a)

    def dense() -> torch.Tensor:
        out = tensors.a.new_empty(problem.m, problem.n, dtype=problem.output_dtype)
        library.fp8_gemm_nt((tensors.a, scales), weights, out, **_FP8_OPTIONS)
        return out

    return dense


def _grouped(problem: BaseProblem, tensors: Tensors, library: Any, weights: Any, ends: torch.Tensor) -> torch.Tensor:
    """In its contiguous layout each expert starts a new tile, and each row names its expert, or -1 for padding."""
    tile, device = library.get_mk_alignment_for_contiguous_layout(), ends.device
    counts = ends.diff(prepend=ends.new_zeros(1))
    padding = -counts % tile
    rows = torch.arange(problem.m, dtype=ends.dtype, device=device)
    experts = torch.bucketize(rows, ends, right=True, out_int32=True)
    places = rows + (padding.cumsum(0) - padding)[experts]
    # Enough for any routing, as the host does not read it.
    height = tile * (ceil_div(problem.m, tile) + min(problem.groups, problem.m) - 1)
    layout = ends.new_full([height], -1).index_copy_(0, places, experts)

    def spread(matrix: torch.Tensor) -> torch.Tensor:
        bits = bits_of(matrix)
        return bits.new_empty(height, bits.shape[1]).index_copy_(0, places, bits).view(matrix.dtype)

    out = tensors.a.new_empty(height, problem.n, dtype=problem.output_dtype)
    if tensors.scale_a is None:
        library.m_grouped_bf16_gemm_nt_contiguous(spread(tensors.a), weights, out, layout, compiled_dims="nk")
    else:
        activations = spread(tensors.a), spread(tensors.scale_a)
        library.m_grouped_fp8_gemm_nt_contiguous(activations, weights, out, layout, **_FP8_OPTIONS)
    return out.index_select(0, places)
