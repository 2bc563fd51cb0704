"""The launcher for 4-bit weights on Hopper."""

from functools import partial
from typing import Any

import torch

from warptune.kernels.common import stream_k
from warptune.kernels.common.constants import plain
from warptune.kernels.common.dependent_launch import overlapping
from warptune.kernels.common.tma import atom_descriptor, clipping_descriptor
from warptune.kernels.core.launching import device_of
from warptune.kernels.scaled.formats.elements import bits_of
from warptune.kernels.scaled.problem import BaseProblem
from warptune.kernels.scaled.tensors import Tensors, most_tiles, output_args, packed_weights, routing_of, tma_operand
from warptune.kernels.scaled.weight_only.configs import SWIZZLE, tile_of
from warptune.kernels.scaled.weight_only.decode import Decoding
from warptune.kernels.scaled.weight_only.device import Plan, weight_only_matmul

_TYPES = {torch.bfloat16: "bf16", torch.float16: "f16", torch.float8_e8m0fnu: "e8m0"}
_PREFETCHED_STEPS = 2  # more would hold up the first loads, where no kernel is waited for


def launch(problem: BaseProblem, config: dict[str, Any], tensors: Tensors) -> None:
    tile, weights, dtype = tile_of(problem, config), packed_weights(tensors), tensors.a.dtype
    a = tma_operand(problem.activations, tensors.a, True, (), partial(atom_descriptor, SWIZZLE))
    describe_out = clipping_descriptor if config["store"] == "tma" else None
    out, epi_args, epilogue = output_args(problem, tile.config, tensors, tile.chunk, describe_out, tile)
    if plain(epilogue.out).transposed:  # its vectors would lie along m, and a tile may end at any row
        raise ValueError("the output must be row-major")
    routing, lanes = routing_of(problem, tensors)
    splits, groups = config["split_k"], weights.scale.shape[-1]
    programs = tile.programs(most_tiles(problem, config) * splits, device := device_of(tensors.a))
    partials, arrivals = stream_k.workspace(programs, splits, tile.height * tile.padded, tile.slabs, tensors.a.device)
    decoding = Decoding(_TYPES[dtype], _TYPES[weights.scale.dtype], groups, problem.zero_points, tile.height)
    plan = Plan(
        **tile.plan(dtype),
        mma=tile.mma(dtype, tile.widest),
        epilogue=epilogue,
        decoding=decoding,
        lanes=lanes,
        parts_at_once=tile.parts_at_once,
        prefetched=_PREFETCHED_STEPS,
    )
    loads, boxes = tile.loads(problem.m, problem.n)
    weight_only_matmul[(programs,)](
        a, out, tuple(bits_of(each) for each in weights if each is not None), routing,
        epi_args._replace(partials=partials, arrivals=arrivals),
        problem.m, problem.n, problem.packed.k_tiles, config["group_m"], splits, *loads,
        plan, boxes[:1], num_warps=4, maxnreg=tile.registers_at_launch, **overlapping(device),
    )  # fmt: skip
