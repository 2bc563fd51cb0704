"""Checks of the ops `quantise` and `rms_norm`. Each takes a device, and runs in the interpreter or on a GPU."""

import math
import random as chance
from itertools import product

import pytest
import torch
from support.cases.ops import close, compiled, random, thrice
from support.kernels.division import divided
from torch.nn import functional

from warptune import InvalidInput
from warptune.kernels import dequantise
from warptune.kernels.rowwise.problem import ACTIVATION_FORMATS as FORMATS
from warptune.kernels.scaled.formats.elements import bits_of
from warptune.kernels.scaled.quantising import quantise_in_pytorch
from warptune.runtime import quantise, rms_norm, scaled_matmul

BF16, FP16, FP32 = DTYPES = torch.bfloat16, torch.float16, torch.float32
STREAMING = {"block_m": 2, "block_k": 128, "chunks": 1, "num_warps": 1}


def same_bits(found, expected):
    """A CPU's NaN may have either sign, so there a block that is NaN throughout may hold any codes."""
    assert found[3:5] == expected[3:5]
    for ours, theirs in zip(found[:3], expected[:3], strict=True):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            assert ours.stride() == theirs.stride() or 1 in ours.shape
    values = dequantise(expected)
    torch.testing.assert_close(dequantise(found), values, rtol=0, atol=0, equal_nan=True)
    rows = slice(None) if values.is_cuda or found.weights else values.isfinite().all(1)
    assert torch.equal(bits_of(found.data)[rows], bits_of(expected.data)[rows])
    for ours, theirs in zip(found[1:3], expected[1:3], strict=True):
        if ours is not None:
            torch.testing.assert_close(bits_of(ours), bits_of(theirs), rtol=0, atol=0, equal_nan=True)


def as_in_pytorch(values, name, config=None, **options):
    found = quantise(values, name, config=config, **options)
    same_bits(found, quantise_in_pytorch(values, name, **options))
    return found


def any_size_gets_pytorchs_bits(device):
    """Most end inside a block."""
    sizes = chance.Random(0)
    for name, dtype in product(FORMATS, DTYPES):
        m, k = sizes.choice([1, 2, 7, 33]), 2 * sizes.randrange(1, 300)
        values = random(device, m, k, dtype=dtype) * random(device, m, k, dtype=dtype, deviation=2).exp()
        as_in_pytorch(values, name, **({"swizzled": False} if dtype == FP16 and "fp8_" not in name else {}))
    as_in_pytorch(random(device, 131, 48), "mxfp8")
    as_in_pytorch(random(device, 3, 1), "fp8_row")
    as_in_pytorch(random(device, 3, 301), "fp8_row", STREAMING)
    as_in_pytorch(random(device, 3, 129, dtype=torch.float64), "fp8_block")


def ties_round_to_even(device):
    """With a scale of 1: each of the format's values, each midpoint, and their neighbours in float32."""
    for name in FORMATS:
        largest, step = (448, 2**-10) if "fp8" in name else (6, 2**-2)
        points = torch.cat([torch.arange(32) * step * 2**binade for binade in range(15)]).clamp(max=largest)
        points = torch.cat([points, points.nextafter(points * 2), points.nextafter(points / 2)]).clamp(max=largest)
        blocks = functional.pad(torch.cat([points, -points]).view(-1, 15), (1, 0), value=largest)
        as_in_pytorch(blocks.view(-1, 256).to(device), name)


def _next(values, places):
    return (values.view(torch.int32) + places.to(values.device, torch.int32)).view(FP32)


def shortened_divisions_change_no_code(device):
    """FP8: every two mantissas of 16 bits. NVFP4: both sides of each tie, under the scales that come closest to one."""
    mantissas = torch.arange(1024, 2048, device=device) / 1024
    scales = (mantissas / 448)[:, None]
    found, expected = (
        each.to(torch.float8_e4m3fn) for each in (divided(mantissas / 2, scales), mantissas / 2 / scales)
    )
    assert torch.equal(bits_of(found), bits_of(expected))
    assert divided(-mantissas * 0, scales[::8]).signbit().all()

    binades = torch.tensor([2.0**-110, 0.5, 1, 2.0**115], device=device)
    tensor_scales = _next(binades[:, None, None] * mantissas[::32, None], torch.arange(-4, 5)).view(-1, 1, 1, 1)
    block_scales, ties = mantissas[::128, None, None], torch.tensor([0.25, 0.75, 1.25, 3.5], device=device)[:, None]
    values = _next(tensor_scales * (block_scales * ties), torch.arange(-2, 3))
    found, expected = divided(values, tensor_scales, block_scales), values / tensor_scales / block_scales
    assert torch.equal((found - ties).sign(), (expected - ties).sign())


def zero_and_subnormal_blocks_are_kept(device):
    for name, dtype in product(FORMATS, DTYPES):
        limits = torch.finfo(dtype)
        sizes = [0, limits.tiny * limits.eps * 3, limits.tiny / 4, limits.tiny, limits.tiny * 300, 2**-58, 2**-50]
        values = (torch.randn(len(sizes), 256).double() * torch.tensor(sizes).double()[:, None]).to(device, dtype)
        values[4:, :128] = 0
        assert not dequantise(as_in_pytorch(values, name))[0].any()
        as_in_pytorch(values[:3], name)  # NVFP4's tensor scale is then the smallest too
        values[1] = torch.linspace(-1, 1, 256) * limits.max
        as_in_pytorch(values, name)
    assert not dequantise(as_in_pytorch(torch.zeros(2, 32, device=device), "nvfp4")).any()


def nan_and_infinity_stay_in_their_rows(device):
    clean, weight = random(device, 6, 512), random(device, 512)
    clean[0] *= 8  # NVFP4's tensor scale follows this row
    spoilt = clean.clone()
    spoilt[1, 5], spoilt[3, 200], spoilt[4, 255] = math.nan, math.inf, -math.inf
    weight[7], clean[0, 7], spoilt[0, 7] = 30, 50, 50
    fusions = {}, {"fused": "swiglu"}, {"fused": "rms_norm", "norm_weight": weight}
    for name, fused in product(FORMATS, fusions):
        found, expected = (dequantise(quantise(each, name, **fused)) for each in (spoilt, clean))
        assert torch.equal(found[[0, 2, 5]], expected[[0, 2, 5]]), (name, fused)
        assert found[[1, 3, 4]].isnan().any(1).all()
    for name in FORMATS:
        as_in_pytorch(spoilt, name)
    as_in_pytorch(spoilt[:, :258], "mxfp4")  # Rows that end inside a word are spread over the threads in other ways.
    expected = functional.rms_norm(spoilt.cpu().double(), (512,), weight.cpu().double(), 1e-6).half()
    torch.testing.assert_close(rms_norm(spoilt, weight).cpu(), expected, equal_nan=True)


def a_product_keeps_odd_rows_to_themselves(device):
    """NaN, an infinity, zeros and subnormals, in a k that ends inside a block."""
    clean, weights = random(device, 6, 272, dtype=BF16), random(device, 272, 24)
    clean[0] *= 8  # NVFP4's tensor scale follows this row
    odd = clean.clone()
    odd[1, 271], odd[2, 0], odd[3], odd[4] = math.nan, -math.inf, 0, 2.0**-130
    for name in FORMATS:
        b = quantise(weights, name, weights=True)
        found, expected = (scaled_matmul(quantise(x, name), b, out_dtype=FP32) for x in (odd, clean))
        assert torch.equal(found[[0, 5]], expected[[0, 5]]), name
        assert not found[1:3].isfinite().any(), name
        assert not found[3].any(), name
        assert (found[4].abs() < 2.0**-120).all(), name


def experts_may_be_empty(device):
    values = random(device, 140, 64)
    for ends, name in zip(
        [[3, 3, 140], [0, 0, 129, 129, 130], [128, 128, 140], [0, 0], [100, 100, 140]],
        ["mxfp8", "mxfp4", "nvfp4", "mxfp8", "fp8_row"],
        strict=True,
    ):
        as_in_pytorch(values, name, offsets=torch.tensor(ends, dtype=torch.int32, device=device))
    spaced = torch.arange(0, 140, dtype=torch.int32, device=device)[::2]
    as_in_pytorch(values, "mxfp8", offsets=spaced)


def rows_past_the_last_offset_set_no_tensor_scale(device):
    values = torch.randn(20, 48, device=device).bfloat16()
    offsets = torch.tensor([5, 13], dtype=torch.int32, device=device)
    values[13:] = 1e30
    for swizzled in True, False:
        as_in_pytorch(values, "nvfp4", offsets=offsets, swizzled=swizzled)
        found = quantise(values, "nvfp4", offsets=offsets, swizzled=swizzled)
        assert torch.equal(dequantise(found)[:13], dequantise(quantise(values[:13], "nvfp4")))


def inputs_may_have_any_strides(device):
    pool = random(device, 288, 291, dtype=BF16)
    views = [
        pool[:4, 1:145],
        pool[:8:2, :288:2],
        pool[:144, :4].T,
        pool[:1, :144].expand(4, -1),
        pool[:4, :1].expand(4, 144),
    ]
    weight = pool[:144, 7]
    for view, residual, name in zip(views, reversed(views), FORMATS, strict=True):
        as_in_pytorch(view, name)
        dense = view.contiguous(), weight.contiguous()
        found = thrice(lambda view=view, residual=residual: rms_norm(view, weight, residual=residual))
        close(found[0], rms_norm(*dense, residual=residual.contiguous())[0], BF16, 2**-7)
        assert torch.equal(found[1], view + residual)
        same_bits(quantise(view, name, fused="swiglu"), quantise(dense[0], name, fused="swiglu"))
    heads = random(device, 2, 5, 3, 16).transpose(1, 2)
    found = thrice(lambda: rms_norm(heads))
    assert found.stride() == heads.stride()
    close(found, functional.rms_norm(heads.double(), (16,), eps=1e-6))
    close(rms_norm(heads[:, :2, 1:]), functional.rms_norm(heads[:, :2, 1:].double(), (16,), eps=1e-6))


def fusing_changes_no_more_than_rounding(device):
    for (name, dtype), config in zip(
        product(FORMATS, [BF16, FP32]), [None, None, STREAMING, None, STREAMING] * 2, strict=True
    ):
        x, residual, weight = (random(device, *shape, dtype=dtype) for shape in [(5, 336), (5, 336), (336,)])
        norm = {"eps": 0.1, "weight_offset": 1, "residual": residual}
        found, summed = quantise(x, name, fused="rms_norm", norm_weight=weight, config=config, **norm)
        assert torch.equal(summed, x + residual)
        gated = (functional.silu(x[:, :168].double()) * x[:, 168:]).to(dtype)
        for ours, values in (found, rms_norm(x, weight, **norm)[0]), (quantise(x, name, fused="swiglu"), gated):
            expected = dequantise(quantise_in_pytorch(values, name))
            assert (dequantise(ours).isclose(expected, 1e-5)).float().mean() > 0.97, (name, dtype)


def the_norm_is_llamas_and_gemmas(device):
    for dtype, n in zip(DTYPES, (1100, 128, 67), strict=True):
        x, weight = random(device, 2, 3, n, dtype=dtype, deviation=0.01), random(device, n, dtype=dtype)
        unit = x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + 1e-5)
        within = {"rtol": max(2 * torch.finfo(dtype).eps, 1e-6), "atol": 1e-7}
        torch.testing.assert_close(
            thrice(lambda x=x, w=weight: rms_norm(x, w, 1e-5)), weight * unit.to(dtype), **within
        )
        for config in None, STREAMING:
            found = rms_norm(x, weight.float(), 1e-5, weight_offset=1.0, config=config)
            torch.testing.assert_close(found, (unit * (1 + weight.float())).to(dtype), **within)
    close(rms_norm(x[0, 0], eps=0), functional.rms_norm(x[0, 0].double(), (n,), eps=0), FP32, 1e-6)


def _gradients(norm, x, weight, residual, directions):
    leaves = [None if each is None else each.detach().requires_grad_() for each in (x, weight, residual)]
    outputs = norm(*leaves)
    loss = sum((out * direction).sum() for out, direction in zip(outputs, directions, strict=False))
    return torch.autograd.grad(loss, [each for each in leaves if each is not None])


def _our_norm(x, weight, residual):
    found = rms_norm(x, weight, 0.01, residual=residual, weight_offset=0.0 if weight is None else 1.0)
    return (found,) if residual is None else found


def _their_norm(x, weight, residual):
    summed = x if residual is None else x + residual
    found = functional.rms_norm(summed, x.shape[-1:], None if weight is None else 1 + weight, 0.01)
    return (found,) if residual is None else (found, summed)


def the_norm_has_a_gradient(device):
    cases = [((2, 9, 72), FP32, 1, 1), ((40,), FP32, 1, 0), ((3, 200), FP32, 0, 1), ((2, 3, 5, 16), BF16, 1, 0)]
    for shape, dtype, weighted, added in cases:
        x, residual, *directions = (random(device, *shape, dtype=dtype) for _ in range(4))
        if len(shape) == 4:
            x = x.transpose(1, 2).contiguous().transpose(1, 2)
        given = x, random(device, shape[-1], dtype=dtype) if weighted else None, residual if added else None
        expected = _gradients(_their_norm, *(each if each is None else each.double() for each in given), directions)
        for norm in [_our_norm] + [compiled(device, _our_norm)] * (len(shape) > 2):
            for pair in zip(_gradients(norm, *given, directions), expected, strict=True):
                close(*pair, dtype, 2**-7 if dtype == BF16 else 2**-17)
    x = random(device, 4, 32).requires_grad_()  # Only the sum is used, and its gradient is a broadcast.
    rms_norm(x, residual=x)[1].sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 2))


def a_frozen_weight_a_long_row_and_a_second_order_have_gradients(device):
    def derivatives(norm, x, weight, order):
        value, x = None, x.detach().requires_grad_()
        for step in range(order):
            value = norm(x, weight, None)[0].sin() if value is None else value.square()
            (value,) = torch.autograd.grad(value.sum(), x, create_graph=step + 1 < order)
        return value

    for shape, order in ((40, 48), 1), ((1, 8200), 1), ((3, 48), 2), ((0, 48), 1):
        x, weight = random(device, *shape, dtype=FP32), random(device, shape[1], dtype=FP32)
        expected = derivatives(_their_norm, x.double(), weight.double(), order)
        close(derivatives(_our_norm, x, weight, order), expected, FP32, 2**-14)


def quantise_refuses_a_gradient(device):
    x = random(device, 4, 64).requires_grad_()
    for name in FORMATS:
        found = quantise(x, name)
        assert not found.scale.requires_grad
        with pytest.raises(NotImplementedError, match="quantise has no gradient"):
            dequantise(found).sum().backward()
    with pytest.raises(NotImplementedError, match="quantise has no gradient"):
        quantise(x, "fp8_row", fused="rms_norm", residual=x)[1].sum().backward()


def layer(x, residual, norm_weight, up, down):
    a, residual = quantise(x, up.format, fused="rms_norm", norm_weight=norm_weight, eps=1e-5, residual=residual)
    hidden = scaled_matmul(a, up, out_dtype=x.dtype)
    out = scaled_matmul(quantise(hidden, down.format, fused="swiglu"), down, out_dtype=x.dtype)
    return rms_norm(out, norm_weight, residual=residual)


def inputs_of_layer(device, m, formats=("fp8_block", "nvfp4")):
    up, down = (random(device, n, 128, deviation=0.1).T for n in (256, 128))
    weights = (quantise(each, name, weights=True) for each, name in zip((up, down), formats, strict=True))
    return random(device, m, 128), random(device, m, 128), random(device, 128), *weights


def a_layer_compiles_into_one_graph(device):
    function = compiled(device, layer, dynamic=True)
    for m, stance in [(5, "default"), (9, "fail_on_recompile")]:
        inputs = inputs_of_layer(device, m)
        with torch.compiler.set_stance(stance):
            found = function(*inputs)
        torch.testing.assert_close(found, layer(*inputs), rtol=0, atol=0)


def what_has_no_kernel_is_left_to_pytorch(device):
    x = random(device, 4, 64)
    assert quantise(x[:0], "fp8_block", fused="rms_norm", residual=x[:0])[0].data.shape == (0, 64)
    assert quantise(x[:, :0], "nvfp4", fused="swiglu").data.shape == (4, 0)
    assert rms_norm(x[:0]).shape == (0, 64)
    assert torch.equal(quantise(x, "float16", fused="rms_norm").data, rms_norm(x))
    as_in_pytorch(x.T, "mxfp4", weights=True)
    grouped = {"weights": True, "group_size": 32, "zero_points": True}
    assert torch.equal(*(dequantise(each(x.T, "int4", **grouped)) for each in (quantise, quantise_in_pytorch)))
    as_in_pytorch(x, "mxfp8", offsets=torch.full((1025,), 4, dtype=torch.int32, device=device))


def bad_input_is_explained(device):
    x, weight = random(device, 4, 64), random(device, 64)
    for call, message in [
        (lambda: quantise(x, "fp8_blok"), "Did you mean 'fp8_block'"),
        (lambda: quantise(x, "fp8_row", fused="rmsnorm"), "Did you mean 'rms_norm'"),
        (lambda: quantise(x, "fp8_row", residual=x), 'only with fused="rms_norm"'),
        (lambda: quantise(x, "fp8_row", weight_offset=1.0), 'only with fused="rms_norm"'),
        (lambda: quantise(x.to(torch.float8_e4m3fn), "fp8_row", fused="swiglu"), "floats of 16 bits or more"),
        (lambda: quantise(x, "fp8_row", fused="swiglu", weights=True), "only with activations"),
        (lambda: quantise(x[:, :5], "fp8_row", fused="swiglu"), "even number of columns"),
        (lambda: quantise(x[:, :6], "mxfp4", fused="swiglu"), "k must be even"),
        (lambda: quantise(x[None], "fp8_row"), "activations are"),
        (lambda: quantise(x, "int4"), "for weights alone"),
        (lambda: quantise(x, "fp8_row", group_size=32), "for int4 weights alone"),
        (lambda: quantise(x.int(), "fp8_row"), "must be floats"),
        (lambda: quantise(x, "fp8_row", swizzled=False), "only to MX and NVFP4"),
        (lambda: quantise(x, "mxfp8", offsets=torch.tensor([4], device=device)), "int32 vector"),
        (lambda: quantise(x, "fp8_row", fused="rms_norm", norm_weight=weight[:8]), r"weight must be \[64\]"),
        (lambda: quantise(x, "fp8_row", fused="rms_norm", norm_weight=[1.0]), "norm_weight must be a tensor"),
        (lambda: quantise(x, "fp8_row", config={"chunks": 9}), "chunks cannot be"),
        (lambda: rms_norm([1.0]), "x must be a tensor"),
        (lambda: rms_norm(x, (64,)), "weight must be a tensor"),
        (lambda: rms_norm(x.double()), "bfloat16, float16 or float32"),
        (lambda: rms_norm(x, residual=x[:1]), r"shape \[4, 64\]"),
        (lambda: rms_norm(x, residual=x.float()), "residual must be torch.float16"),
        (lambda: rms_norm(x, weight, None), "must be Python numbers"),
        (lambda: rms_norm(x, weight, -1.0), "not negative"),
        (lambda: rms_norm(x, weight_offset=1), "there is none"),
    ]:
        with pytest.raises(InvalidInput, match=message):
            call()


CASES = [
    any_size_gets_pytorchs_bits,
    ties_round_to_even,
    shortened_divisions_change_no_code,
    zero_and_subnormal_blocks_are_kept,
    nan_and_infinity_stay_in_their_rows,
    a_product_keeps_odd_rows_to_themselves,
    experts_may_be_empty,
    rows_past_the_last_offset_set_no_tensor_scale,
    inputs_may_have_any_strides,
    fusing_changes_no_more_than_rounding,
    the_norm_is_llamas_and_gemmas,
    the_norm_has_a_gradient,
    a_frozen_weight_a_long_row_and_a_second_order_have_gradients,
    quantise_refuses_a_gradient,
    a_layer_compiles_into_one_graph,
    what_has_no_kernel_is_left_to_pytorch,
    bad_input_is_explained,
]
