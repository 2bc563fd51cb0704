"""The Hopper attention's launcher. No size, and no number of heads, changes which kernel it builds."""

import math
from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from warptune.kernels.attention.common.sequences import packed_slots
from warptune.kernels.attention.common.strided import strided
from warptune.kernels.attention.common.tile_scheduler import Schedule
from warptune.kernels.attention.hopper import tiling
from warptune.kernels.attention.hopper.device import hopper_attention
from warptune.kernels.attention.hopper.plan import FIRST_BARRIER, RING_BYTES, Plan, Ring
from warptune.kernels.attention.portable.rows import Heads, Merging, Results, merge_attention
from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.attention.tensors import Tensors, aligned_strides
from warptune.kernels.common.dependent_launch import overlapping
from warptune.kernels.common.sizes import ceil_div, next_power_of_two
from warptune.kernels.common.split_k import zeroed_counters
from warptune.kernels.common.wgmma import SHARED_BASE
from warptune.kernels.core.launching import device_of

# Every thread starts with so many, by the number of consumers. The producer's warpgroup then hands most of its own on.
_REGISTERS_AT_LAUNCH = {1: 160, 2: 168, 3: 128}
_ELEMENTS = {"bfloat16": "bf16", "float16": "f16"}
# The kernel's parameters that are the descriptors of Q, K and V. Each is followed by its shape and its strides.
_DESCRIPTORS = 0, 9, 20
_TWO_ONES = {"bfloat16": 0x3F803F80, "float16": 0x3C003C00}
_MOST_COUNTED = 2**31 - 2**16  # an index may pass its end by a wave or a tile
# By one program at once. A second round costs a microsecond, and so do absent splits where there are many rows.
_MERGED_ELEMENTS, _FEW_SPLITS, _MANY_SPLITS = 512, 4, 16


def launch(problem: AttentionProblem, config: dict[str, Any], tensors: Tensors) -> None:
    device, (entries, _, q_len, _) = device_of(tensors.q), tensors.q.shape
    pack, queries = tiling.pack_of(problem, config), tiling.tile_queries(problem, config)
    splits, strip = config["splits"], config["swizzle"] // 2
    rows = ceil_div(q_len, queries)
    if problem.packed:  # the problem's lengths are only a guess
        rows = packed_slots(problem.batch, q_len, queries)
    heads = entries * problem.heads // pack * splits
    # In whole 16 bytes, as Triton would build the merging kernel anew for other alignments.
    slots = ceil_div(entries * problem.heads * q_len * splits, 4) * 4 if splits > 1 else 0
    if max(heads * rows, slots, q_len, tensors.k.shape[2]) >= _MOST_COUNTED:
        raise ValueError("the packed tokens are too many to count in 32 bits")
    programs = ceil_div(heads * rows, 2 if config["order"] == "paired" else 1)
    if config["persistent"]:
        programs = min(programs, device.sm_count)
    of_batch, of_head, of_query = (stride // 8 for stride in aligned_strides(tensors.out))
    partials = tensors.out.new_empty(slots * (problem.v_head_dim + 2), dtype=torch.float32) if slots else tensors.out
    of_block = 1, 1, 1, config["block_n"]
    gain, scale = None, tensors.log2_scale
    if problem.softcap:
        gain, scale = tensors.scale / problem.softcap, problem.softcap * math.log2(math.e)
    hopper_attention[(programs,)](
        _of_queries(tensors.q, strip), _of_keys(tensors.k, strip), _of_keys(tensors.v, strip),
        tensors.out, tensors.lse, tensors.sinks, partials.view(tensors.out.dtype),
        tensors.q_lengths, tensors.kv_lengths, tensors.kv_starts, tensors.q_offsets, tensors.kv_offsets,
        zeroed_counters(1, tensors.q.device) if config["order"] == "longest_first" else None,
        gain, scale,
        problem.batch, problem.heads // pack, problem.group // pack, rows, splits, min(config["band"] * splits, heads),
        queries, pack, ceil_div(2**16, pack), q_len, tensors.k.shape[2], problem.window,
        of_query if problem.packed else of_batch, of_head, of_query, slots,
        _plan(problem, config, tensors), ((1, queries, pack), of_block, of_block),
        num_warps=4, maxnreg=_REGISTERS_AT_LAUNCH[config["consumers"]], **overlapping(device),
    )  # fmt: skip
    if slots:
        _merge(problem, tensors, partials, splits)


def _plan(problem: AttentionProblem, config: dict[str, Any], tensors: Tensors) -> Plan:
    rings, offset = [], tiling.HEADER_BYTES
    for index, (stages, strips, size, rows) in enumerate(tiling.rings(problem, config)):
        descriptor, barriers = f"hopper_attention_param_{_DESCRIPTORS[index]}", FIRST_BARRIER + index * RING_BYTES
        rings.append(
            Ring(descriptor, barriers, SHARED_BASE.value + offset, stages, strips, size, rows, config["swizzle"])
        )
        offset += stages * size
    paired = config["order"] == "paired"
    return Plan(
        Schedule(tiling.tile_rows(config), config["block_n"], problem.causal, problem.window > 0, paired),
        q=rings[0],
        k=rings[1],
        v=rings[2],
        shared_bytes=offset,
        element=_ELEMENTS[problem.dtype],
        depth=ceil_div(problem.head_dim, 16),
        width=problem.v_head_dim,
        consumers=config["consumers"],
        registers=tiling.consumer_registers(config),
        scores_first=config["overlap"],
        ping_pong=config["take_turns"] and config["consumers"] > 1,
        hold_q=config["hold_q"],
        ones=_TWO_ONES[problem.dtype] * config["sum_by_mma"],
        lse=problem.lse,
        packed=problem.packed,
        padded=tensors.q_lengths is not None or problem.packed,
    )


def _descriptor(tensor: torch.Tensor, shape: list[int], strides: list[int], strip: int) -> object:
    """To the compiler its box is one swizzle atom."""
    layout = gl.NVMMASharedLayout(2 * strip, 16, len(shape))
    return TensorDescriptor(tensor, shape, [*strides, 1], [*[1] * (len(shape) - 2), 8, strip], layout)


def _of_queries(q: torch.Tensor, strip: int) -> object:
    """The heads lie inside the queries, as they do in a tile's rows."""
    (batch, heads, length, dim), (of_batch, of_head, of_row) = q.shape, aligned_strides(q)
    return _descriptor(q, [batch, length, heads, dim], [of_batch, of_row, of_head], strip)


def _of_keys(cache: torch.Tensor, strip: int) -> object:
    """The keys have two axes: where the sequence starts, and the key in it. So TMA reads zeros before the first."""
    (batch, heads, length, dim), strides = cache.shape, aligned_strides(cache)
    return _descriptor(cache, [batch, heads, length, length, dim], [*strides, strides[2]], strip)


def _merge(problem: AttentionProblem, tensors: Tensors, partials: torch.Tensor, splits: int) -> None:
    (entries, _, q_len, width), columns = tensors.out.shape, next_power_of_two(problem.v_head_dim)
    at_once = _FEW_SPLITS if splits <= _FEW_SPLITS else _MANY_SPLITS
    slots, merging = len(partials) // (width + 2), Merging(_MERGED_ELEMENTS // columns, at_once, columns)
    results = Results(strided(tensors.out), tensors.lse, *torch.split(partials, [slots * width, slots, slots]))
    programs = entries * problem.kv_heads * ceil_div(q_len * problem.group, _MERGED_ELEMENTS // columns)
    heads = Heads(problem.kv_heads, problem.group, width)
    merge_attention[(programs,)](
        results, q_len, splits, heads, merging, num_warps=4, **overlapping(device_of(tensors.q))
    )
