"""The portable attention's launcher. Which kernels it builds does not depend on the number of keys."""

import math
from typing import Any

import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from warptune.kernels.attention.common.sequences import Tables, packed_slots
from warptune.kernels.attention.common.strided import Strided, strided
from warptune.kernels.attention.portable.caches import Reading, e4m3_widening
from warptune.kernels.attention.portable.device import Plan, portable_attention
from warptune.kernels.attention.portable.rows import Heads, Merging, Results, merge_attention
from warptune.kernels.attention.portable.tiling import (
    MERGED_BY_A_THREAD,
    lane_count,
    reuses_keys,
    split_count,
    strips_of,
    tile_count,
    value_strips,
)
from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.attention.tensors import Tensors, aligned_strides
from warptune.kernels.common import split_k
from warptune.kernels.common.dependent_launch import overlapping
from warptune.kernels.common.sizes import LARGEST_SIZE, ceil_div, next_power_of_two
from warptune.kernels.core.launching import device_of
from warptune.kernels.core.targets import Target, target_of

_COMPILER_OPTIONS = ("num_warps", "num_stages")
_MERGING_WARPS = 8
_FEW_SPLITS = 8


def launch(problem: AttentionProblem, config: dict[str, Any], tensors: Tensors) -> None:
    device, (entries, _, q_len, _) = device_of(tensors.q), tensors.q.shape
    target, units, rows = target_of(device), entries * problem.kv_heads, q_len * problem.group
    tiles = ceil_div(rows, config["block_m"])
    busy = units * tiles
    if problem.packed:  # the problem's lengths are only a guess
        tiles = packed_slots(problem.batch, rows, config["block_m"])
        busy = min(max(busy, tile_count(problem, config)), units * tiles)
        if max(rows, units * tiles, tensors.k.shape[2]) > LARGEST_SIZE:
            raise ValueError("the packed tokens, with the heads of a group, are too many to count in 32 bits")
    if stream_k := config["merge"] == "stream_k":
        splits, by_last, by_kernel = lane_count(problem, config, device), True, False
        programs = counters = splits * problem.kv_heads * tiles
        slots = problem.heads * q_len * (entries + splits)
    else:
        splits = split_count(problem, config, device, busy)
        by_last, by_kernel = (config["programs_per_sm"] > 0 and config["merge"] == way for way in ("last", "kernel"))
        programs = units * tiles * splits
        counters, slots = (units * tiles, units * rows * splits) if splits > 1 else (1, 1)
    k, v = cache_arguments(problem, config, tensors.k, tensors.v)
    k_reading, v_reading = _readings(problem, config, target, tma := not isinstance(k, Strided))
    heads = Heads(problem.kv_heads, problem.group, problem.v_head_dim)
    results = _results(tensors, slots if by_last or by_kernel else 0)
    plan = Plan(
        heads=heads,
        k=k_reading,
        v=v_reading,
        latent=v is None,
        block_m=config["block_m"],
        key_axis=0 if config["swap"] else 1,
        hold_q=config["hold_q"],
        chains=_chains(problem, config),
        causal=problem.causal and (problem.q_len > 1 or problem.packed),
        window=problem.window,
        cuts_start=problem.window > 0 or problem.left_padding or tma,
        capped=problem.softcap > 0,
        merging=_merging_by_last(problem, config, target) if by_last else None,
        stream_k=stream_k,
    )
    arrivals = split_k.zeroed_counters(counters, tensors.q.device) if by_last else None
    tables = Tables(*(getattr(tensors, name) for name in Tables._fields))
    pages = (0, 0) if tensors.pages is None else (tensors.pages.stride(0), len(tensors.k) - 1)
    sizes = problem.batch, q_len, problem.kv_len if problem.page_size else tensors.k.shape[2], tiles, splits
    factors = 1.0, tensors.log2_scale
    if problem.softcap:
        factors = tensors.scale / problem.softcap, problem.softcap * math.log2(math.e)
    options = {name: config[name] for name in _COMPILER_OPTIONS} | overlapping(device)
    portable_attention[(programs,)](
        strided(tensors.q), k, v, results, arrivals, tables, tensors.sinks, _cache_scale(tensors.k_scale),
        _cache_scale(tensors.v_scale), *pages, *sizes, *factors, plan, **options,
    )  # fmt: skip
    if by_kernel:
        merged, merging = _merging_by_kernel(problem, 2 * device.sm_count // busy, target)
        # With no programs it is still built, so a sequence that grows into splits never waits for that.
        programs = units * ceil_div(rows, merged) if splits > 1 else 0
        options = {"num_warps": _MERGING_WARPS} | overlapping(device)
        merge_attention[(programs,)](results, q_len, splits, heads, merging, **options)


def _chains(problem: AttentionProblem, config: dict[str, Any]) -> int:
    """In a short tile of a wide head a warp has one block of scores, whose products would each wait for the last."""
    is_serial = config["block_m"] == 16 and problem.head_dim > 256
    return min(3, strips_of(problem, problem.head_dim, config)[1]) if is_serial else 1


def _cache_scale(scale: torch.Tensor | None) -> tuple[object, ...] | None:
    """Its strides are multiplied by 16, so that Triton makes one build for any of them."""
    return None if scale is None else (scale, 16 * scale.stride(0), 16 * scale.stride(1))


def cache_arguments(
    problem: AttentionProblem, config: dict[str, Any], k: torch.Tensor, v: torch.Tensor
) -> tuple[object, object]:
    """The kernel's `k` and `v`. The latter is None where the kernel takes it from the strips of K.

    With `kv_len` they are all that differs between contiguous caches whose lengths round alike.
    """
    caches = [k] if reuses_keys(problem, config) else [k, v]
    if problem.fp8:
        caches = [cache.view(torch.int16) for cache in caches]
    strides = [aligned_strides(cache) for cache in caches]
    found: list[object]
    if config["loads"] == "tma" and 0 not in strides[0] + strides[-1]:  # it cannot broadcast
        widths = strips_of(problem, problem.head_dim, config)[0], value_strips(problem, config)[0]
        found = [
            TensorDescriptor(
                cache, list(cache.shape), [*steps, 1], [1, 1, config["block_n"], width // _planes(problem)]
            )
            for cache, steps, width in zip(caches, strides, widths, strict=False)
        ]
    else:
        found = [strided(cache) for cache in caches]
    return found[0], found[1] if len(found) > 1 else None


def _planes(problem: AttentionProblem) -> int:
    return 2 if problem.fp8 else 1


def _readings(problem: AttentionProblem, config: dict[str, Any], target: Target, tma: bool) -> list[Reading]:
    """Of K and V."""
    encoding = _planes(problem), problem.kv_dtype == "float8_e4m3fn", e4m3_widening(target)
    k = problem.head_dim, *strips_of(problem, problem.head_dim, config)
    v = problem.v_head_dim, *value_strips(problem, config)
    upcast = target.backend == "cpu"
    return [Reading(config["block_n"], *cut, *encoding, problem.page_size, tma, upcast) for cut in (k, v)]


def _results(tensors: Tensors, slots: int) -> Results:
    """With room for so many rows of partial results."""
    out = tensors.out
    if slots == 0:
        return Results(strided(out), tensors.lse, None, None, None)
    partial = (out.new_empty(size, dtype=torch.float32) for size in (slots * out.shape[3], slots, slots))
    return Results(strided(out), tensors.lse, *partial)


def _merging_by_last(problem: AttentionProblem, config: dict[str, Any], target: Target) -> Merging:
    """The same for any number of splits, so that those configs share one build."""
    columns = next_power_of_two(problem.v_head_dim)
    room = max(1, MERGED_BY_A_THREAD * config["num_warps"] * target.warp_size // columns)
    rows = min(config["block_m"], max(1, room // 2))
    if problem.q_len == 1:
        rows = min(rows, next_power_of_two(problem.group))
    return Merging(rows, room // rows, columns)


def _merging_by_kernel(problem: AttentionProblem, splits: int, target: Target) -> tuple[int, Merging]:
    """A program takes one row, or several that are likely to have few splits."""
    columns = next_power_of_two(problem.v_head_dim)
    room = MERGED_BY_A_THREAD * _MERGING_WARPS * target.warp_size // columns
    at_once = _FEW_SPLITS if splits <= _FEW_SPLITS else min(room, 8 * _FEW_SPLITS)
    rows = max(1, room // (4 * at_once))
    return rows, Merging(rows, at_once, columns)
