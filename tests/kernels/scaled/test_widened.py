"""The `widened` implementation: its conversion in the interpreter, its product on the emulator, and its builds."""

from functools import partial

import pytest
import torch
from support.cases.scaled import CASES, dense, grouped, large_space
from support.cases.scaled_widening import converted_and_decoded, converted_and_product
from support.emulator.fitted import FittedHopper
from support.emulator.launch import assert_within, emulating, small_device

from warptune.kernels.scaled.formats import FORMATS
from warptune.kernels.scaled.hopper import launch as hopper
from warptune.kernels.scaled.widened import launch as widened
from warptune.tuner.compile import dry_run

CONVERTED = {name: case for name, case in CASES.items() if FORMATS[case.fields["format"]].weights.is_microscaled} | {
    "k in whole tiles": dense("mxfp4", m=33, n=9, k=512),
    "k past a tile": grouped("nvfp4", "40 0 1", m=41, n=9, k=272),
    "odd k": dense("mxfp8", m=3, n=5, k=67),
}
MULTIPLIED = {
    "tensor scales and a bias": dense("nvfp4", m=40, n=72, bias=True),
    "each expert's tensor scale": grouped("nvfp4", "3 0 70 0", n=72, twist="with_a_tensor_scale_for_each_expert"),
    "layout nn": dense("mxfp8", m=40, n=72, layout="nn"),
}


space_of = partial(large_space, "sm_90")


@pytest.mark.parametrize("name", CONVERTED)
def test_the_conversion_is_exact_and_padded_with_zeros(interpreted, name):
    for got, wanted in interpreted(converted_and_decoded, CONVERTED[name]):
        k = wanted.shape[-1]
        # Under the scale byte 0, values fall among bfloat16's subnormals.
        torch.testing.assert_close(got[..., :k].float(), wanted, rtol=0, atol=2**-133, equal_nan=True)
        assert got.shape[-1] % 64 == 0
        assert not got[..., k:][~wanted[..., -1].isnan()].any()


@pytest.mark.parametrize("name", MULTIPLIED)
def test_the_product_is_right(interpreted, name):
    space = MULTIPLIED[name].space(small_device("sm_90", 2))
    config = space.complete({"implementation": "widened", "block_m": 64, "block_n": 64, "split_k": 2})
    tensors, wanted = interpreted(converted_and_product, MULTIPLIED[name])
    with emulating(hopper, "hopper_scaled_matmul", FittedHopper, [0, 1, 2, *FittedHopper.engines], space.device):
        hopper.launch(widened.in_bfloat16(space.problem), config, tensors)
    assert_within(tensors.out, wanted, space.kernel.tolerance(space.problem))


@pytest.mark.compiles
@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_the_converted_values_leave_in_whole_vectors(name):
    space = space_of(name)
    *conversions, product = dry_run(space.kernel, space.problem, space.complete({}), space.device)
    assert ["st.global.v4.b32" in binary.asm["ptx"] for binary in conversions] == [True, True]
    assert "m64n256k16.f32.bf16" in product.asm["ptx"]


@pytest.mark.parametrize(
    ("fields", "default"),
    [({}, "widened"), ({"m": 16}, "portable"), ({"experts": 8}, "widened"), ({"experts": 32}, "portable")],
    ids=str,
)
def test_it_is_the_default_where_an_expert_has_many_rows(fields, default):
    assert space_of("mxfp4", **fields).complete({})["implementation"] == default


@pytest.mark.parametrize(
    ("name", "fields", "reason"),
    [("fp8_block", {}, "only MX and NVFP4"), ("mxfp4", {"experts": 64, "m": 2**15}, "limit is 2,147,483,648")],
    ids=str,
)
def test_what_it_cannot_run_is_refused_with_the_reason(name, fields, reason):
    space = space_of(name, **fields)
    assert reason in space.rejects(space_of("mxfp4").complete({}))
    assert "widened" not in {config["implementation"] for config in space.starts}
