"""What the ops do with 4-bit weights, in the interpreter and on a GPU alike."""

import math

import pytest
import torch
from support.cases.ops import HALF, close, compiled, random, thrice

from warptune import InvalidInput
from warptune.kernels import dequantise, quantise
from warptune.runtime import grouped_matmul, scaled_matmul

BRAIN = torch.bfloat16
VARIANTS = {
    "int4": {"format": "int4"},
    "int4 in 32 with zero points": {"format": "int4", "group_size": 32, "zero_points": True},
    "mxfp4": {"format": "mxfp4_weights"},
}


def implementations(device):
    """The default, and on a GPU the portable kernel too."""
    return [None] if device == "cpu" else [None, {"implementation": "portable"}]


def each_variant(device, values):
    for options in VARIANTS.values():
        weights = quantise(values, weights=True, **options)
        for config in implementations(device):
            yield weights, config


def product(x, weights):
    return x.double() @ dequantise(weights, x.dtype).double()


def a_layer_takes_plain_activations_and_a_bias(device):
    x, bias = random(device, 5, 200), random(device, 24)
    for weights, config in each_variant(device, random(device, 24, 200).T):
        close(thrice(lambda: scaled_matmul(x, weights, bias=bias, config=config)), product(x, weights) + bias)  # noqa: B023


def scales_of_the_other_type_are_converted(device):
    for dtype, other in (HALF, BRAIN), (BRAIN, HALF):
        x = random(device, 5, 128, dtype=dtype)
        weights = quantise(random(device, 128, 24, dtype=other), "int4", weights=True, group_size=64)
        wanted = product(x, weights._replace(scale=weights.scale.to(dtype)))
        close(scaled_matmul(x, weights, out_dtype=torch.float32), wanted, torch.float32, 2**-14)


def sizes_may_end_inside_a_group(device):
    for k, n in (1, 1), (131, 17), (168, 3):
        x = random(device, 3, k)
        for weights, config in each_variant(device, random(device, k, n)):
            close(scaled_matmul(x, weights, config=config), product(x, weights))
    # What fills such a group meets zeros, so it must not overflow under the largest scales.
    x, values = random(device, 3, 40, deviation=2**-6), random(device, 40, 2)
    values[39, 0], values[39, 1] = 60000, -65504
    for weights, config in each_variant(device, values):
        if weights.format == "int4":
            close(scaled_matmul(x, weights, config=config), product(x, weights))


def zero_and_denormal_blocks_keep_their_values(device):
    """Each output is one weight, times a power of two that makes a subnormal one normal."""
    for dtype, tiny, gain in (BRAIN, 2.0**-127, 2.0**100), (HALF, 2.0**-17, 2.0**10):
        values = random(device, 128, 16, dtype=torch.float32, deviation=4 * tiny).to(dtype)
        values[:, 3] = values[32:64] = 0
        x = torch.eye(128, dtype=dtype, device=device)[::8] * gain
        for weights, config in each_variant(device, values):
            found = scaled_matmul(x, weights, out_dtype=torch.float32, config=config)
            assert torch.equal(found.double(), product(x, weights))
            assert (found.double() / gain - values[::8].double()).norm() < 0.2 * values[::8].double().norm()
            assert not found[:, 3].any()
            assert not found[4:8].any()


def nan_and_infinity_stay_in_their_own_row_and_column(device):
    x, values = random(device, 6, 200, dtype=BRAIN), random(device, 200, 24, dtype=BRAIN)
    x[1, 199], x[4, 0], values[7, 2], values[199, 20] = math.nan, math.inf, math.nan, -math.inf
    spoilt = torch.zeros(6, 24, dtype=torch.bool, device=device)
    spoilt[[1, 4]] = spoilt[:, [2, 20]] = True
    for weights, config in each_variant(device, values):
        found = scaled_matmul(x, weights, out_dtype=torch.float32, config=config)
        assert torch.equal(~found.isfinite(), spoilt)
        close(found[~spoilt], product(x, weights)[~spoilt], torch.float32, 2**-14)


def experts_may_be_empty(device):
    x, ends = random(device, 21, 136), [0, 1, 1, 21, 21]
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    values = random(device, 5, 136, 24)
    values[[0, 2, 4]] = math.nan
    for weights, config in each_variant(device, values):
        matrices = dequantise(weights, HALF).double()
        wanted = torch.cat([x[:1].double() @ matrices[1], x[1:].double() @ matrices[3]])
        close(thrice(lambda: grouped_matmul(x, weights, offsets, config=config)), wanted)  # noqa: B023


def inputs_may_have_any_strides(device):
    weights = quantise(random(device, 272, 72)[::2, ::3], "int4", weights=True, zero_points=True)
    spaced = {name: getattr(weights, name).repeat_interleave(2, 1)[:, ::2] for name in ("data", "scale", "zero_points")}
    wide = torch.full((10, 400), math.nan, dtype=HALF, device=device)
    wide[:, 8:144] = random(device, 10, 136)
    views = random(device, 136, 5).T, wide[::2, 8:144], random(device, 5, 273)[:, 1::2], wide[:1, 8:144].expand(5, -1)
    for x in *views, random(device, 5 * 136 + 1)[1:].view(5, 136):
        close(thrice(lambda: scaled_matmul(x, weights)), product(x, weights))  # noqa: B023
    close(thrice(lambda: scaled_matmul(x, weights._replace(**spaced))), product(x, weights))


def empty_tensors_give_what_pytorch_gives(device):
    for m, k, n in (0, 64, 8), (3, 0, 8), (3, 64, 0):
        x, values = random(device, m, k), random(device, k, n)
        assert torch.equal(scaled_matmul(x, quantise(values, "int4", weights=True)), x.new_zeros(m, n))


def a_layer_compiles_into_one_graph(device):
    weights = quantise(torch.nn.Parameter(random(device, 24, 136)).T, "int4", weights=True, zero_points=True)
    function = compiled(device, scaled_matmul, dynamic=True)
    for m, stance in [(5, "default"), (9, "fail_on_recompile")]:
        with torch.no_grad(), torch.compiler.set_stance(stance):
            assert torch.equal(function(x := random(device, m, 136), weights), scaled_matmul(x, weights))


def what_is_wrong_is_named(device):
    x, weights = random(device, 4, 120), quantise(random(device, 120, 8), "int4", weights=True)
    offsets = torch.tensor([4], dtype=torch.int32, device=device)
    for call, reason in [
        (lambda: scaled_matmul(x[:, :112], weights), "the same k, not 112 and 120"),
        (lambda: scaled_matmul(x.float(), weights), "not torch.float32"),
        (lambda: scaled_matmul(x[None], weights), r"a must be \[m, k\], not \[1, 4, 120\]"),
        (lambda: scaled_matmul(x, weights._replace(k=None)), "needs its k"),
        (lambda: dequantise(weights._replace(k=None)), "needs its k"),
        (lambda: scaled_matmul(quantise(x, "fp8_row"), weights), "a tensor of 16 bits"),
        (lambda: scaled_matmul(x, weights, format="mxfp4_weights"), "no other format"),
        (lambda: scaled_matmul(x, x.T, format="int4"), "are packed"),
        (lambda: grouped_matmul(x, weights, offsets), r"b \[experts, k, n\], not \[4, 120\] and \[120, 8\]"),
    ]:
        with pytest.raises(InvalidInput, match=reason):
            call()


CASES = [
    a_layer_takes_plain_activations_and_a_bias,
    scales_of_the_other_type_are_converted,
    sizes_may_end_inside_a_group,
    zero_and_denormal_blocks_keep_their_values,
    nan_and_infinity_stay_in_their_own_row_and_column,
    experts_may_be_empty,
    inputs_may_have_any_strides,
    empty_tensors_give_what_pytorch_gives,
    a_layer_compiles_into_one_graph,
    what_is_wrong_is_named,
]
