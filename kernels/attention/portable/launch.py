"""The portable attention's launcher."""

from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from warptune.kernels.attention.portable.configs import split_count, strips_of, tile_count
from warptune.kernels.attention.portable.device import (
    Heads,
    Merging,
    Plan,
    Reading,
    Results,
    Strided,
    merge_attention,
    portable_attention,
)
from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.attention.tensors import Tensors, aligned_strides
from warptune.kernels.common.addressing import VECTOR_BYTES
from warptune.kernels.common.compat import FP_FUSION
from warptune.kernels.common.sizes import ceil_div, next_power_of_two
from warptune.kernels.common.split_k import zeroed_counters
from warptune.kernels.core.launching import device_of
from warptune.kernels.core.targets import Target, target_of

_COMPILER_OPTIONS = ("num_warps", "num_stages")
_MERGED_BY_A_THREAD = 64  # partial sums that it has in flight
_MERGING_WARPS = 8


def launch(problem: AttentionProblem, config: dict[str, Any], tensors: Tensors) -> None:
    device = device_of(tensors.q)
    target, tiles, splits = target_of(device), tile_count(problem, config), split_count(problem, config, device)
    by_last, by_kernel = (splits > 1 and config["merge"] == way for way in ("last", "kernel"))
    (k, k_reading), (v, v_reading) = _caches(problem, config, tensors, target)
    heads, results = Heads(problem.kv_heads, problem.group, problem.v_head_dim), _results(tensors, splits)
    early = by_kernel and target.backend == "cuda" and "tma" in target.features  # both came with sm_90
    plan = Plan(
        heads=heads,
        k=k_reading,
        v=v_reading,
        block_m=config["block_m"],
        key_axis=0 if config["swap"] else 1,
        hold_q=config["hold_q"],
        causal=problem.causal and problem.q_len > 1,
        window=problem.window,
        merging=_merging_by_last(problem, config, target) if by_last else None,
        early_merge=early,
    )
    arrivals = zeroed_counters(tiles, tensors.q.device) if by_last else None
    lengths = tensors.q_lengths, tensors.kv_lengths
    pages = tensors.pages, 0 if tensors.pages is None else tensors.pages.stride(0)
    sizes = problem.q_len, problem.kv_len, splits
    options = {name: config[name] for name in _COMPILER_OPTIONS} | FP_FUSION
    portable_attention[(tiles * splits,)](
        _strided(tensors.q), k, v, results, arrivals, *lengths, *pages, *sizes, tensors.log2_scale, plan, **options
    )
    if by_kernel:
        rows, merging = _merging_by_kernel(problem, splits, target)
        programs = problem.batch * problem.kv_heads * ceil_div(problem.q_len * problem.group, rows)
        options = {"num_warps": _MERGING_WARPS} | ({"launch_pdl": True} if early else {})
        merge_attention[(programs,)](results, problem.q_len, splits, heads, merging, early, **options, **FP_FUSION)


def _strided(tensor: torch.Tensor) -> Strided:
    return Strided(tensor, *(stride * tensor.element_size() // VECTOR_BYTES for stride in aligned_strides(tensor)))


def _described(tensor: torch.Tensor, rows: int, columns: int) -> object:
    return TensorDescriptor(tensor, list(tensor.shape), [*aligned_strides(tensor), 1], [1, 1, rows, columns])


def _caches(
    problem: AttentionProblem, config: dict[str, Any], tensors: Tensors, target: Target
) -> list[tuple[object, Reading]]:
    block_n, caches, found = config["block_n"], (tensors.k, tensors.v), []
    tma = config["loads"] == "tma" and all(0 not in aligned_strides(cache) for cache in caches)  # it cannot broadcast
    ragged = tensors.kv_lengths is not None or problem.kv_len % block_n != 0
    for cache in caches:
        dim = cache.shape[-1]
        strip, strips = strips_of(dim, config)
        argument = _described(cache, block_n, strip) if tma else _strided(cache)
        reading = Reading(block_n, dim, strip, strips, problem.page_size, tma, ragged, target.backend == "cpu")
        found.append((argument, reading))
    return found


def _results(tensors: Tensors, splits: int) -> Results:
    out = tensors.out
    if splits == 1:
        return Results(_strided(out), tensors.lse, None, None, None)
    slots = out.shape[:3].numel() * splits
    partial = (out.new_empty(size, dtype=torch.float32) for size in (slots * out.shape[3], slots, slots))
    return Results(_strided(out), tensors.lse, *partial)


def _merging_by_last(problem: AttentionProblem, config: dict[str, Any], target: Target) -> Merging:
    """The same for any number of splits, so that those configs share one build."""
    columns = next_power_of_two(problem.v_head_dim)
    room = _MERGED_BY_A_THREAD * config["num_warps"] * target.warp_size // columns
    rows = min(config["block_m"], next_power_of_two(problem.q_len * problem.group), max(1, room // 4))
    return Merging(rows, room // rows, columns)


def _merging_by_kernel(problem: AttentionProblem, splits: int, target: Target) -> tuple[int, Merging]:
    """A program takes one row, or several that have few splits."""
    columns = next_power_of_two(problem.v_head_dim)
    room = _MERGED_BY_A_THREAD * _MERGING_WARPS * target.warp_size // columns
    at_once = min(room, max(4, next_power_of_two(splits)))
    rows = max(1, room // (4 * at_once))
    return rows, Merging(rows, at_once, columns)
