"""Humming as a baseline for `int4`. The weights are transformed once, and it chooses its own config."""

import importlib
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from warptune.kernels.core.baselines import Baseline, rivals
from warptune.kernels.scaled import reference
from warptune.kernels.scaled.problem import BaseProblem
from warptune.kernels.scaled.tensors import Tensors, packed_weights


def humming(problem: BaseProblem, tensors: Tensors) -> dict[str, Baseline]:
    if problem.format != "int4" or problem.grouped or problem.out_dtype != problem.a_dtype:
        return {}
    expected = partial(reference.product, problem, tensors)
    return rivals({"humming": "Humming"}, partial(_prepared, problem, tensors), expected)


def _prepared(problem: BaseProblem, tensors: Tensors, library: Any) -> Callable[[], torch.Tensor]:
    layers, tuning = (importlib.import_module(f"{library.__name__}.{name}") for name in ("layer", "tune"))
    codes, scales, zero_points = problem.packed.unpack(packed_weights(tensors))
    weights = {"dtype": "int4", "group_size": problem.group_size, "has_zero_point": problem.zero_points}
    layer = layers.HummingLayer(
        problem.n, problem.k, weights, has_bias=tensors.bias is not None, torch_dtype=tensors.a.dtype
    ).to(tensors.a.device)
    state = {"weight": _words(codes), "weight_scale": scales, "bias": tensors.bias}
    state["zero_point"] = None if zero_points is None else _words(zero_points.T).T
    layer.load_from_tensors({name: tensor for name, tensor in state.items() if tensor is not None})
    layer.transform()
    # What it would take for this m. Without it, the first call builds its kernels for every m.
    config = json.dumps(tuning.get_heuristics_config(layer.humming_config, shape_m=problem.m))
    return partial(layer, tensors.a, tuning_config=config)


def _words(codes: torch.Tensor) -> torch.Tensor:
    return (codes[:, 0::2] | codes[:, 1::2] << 4).contiguous().view(torch.int32)
