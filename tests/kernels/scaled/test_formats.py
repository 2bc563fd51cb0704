"""The formats' bits and layouts against PyTorch's own, `quantise`, the inputs, and what is refused."""

import importlib
import math
import sys
from unittest import mock

import pytest
import torch
from support.cases.scaled import registry
from torch.autograd import forward_ad

from warptune.errors import InvalidInput
from warptune.kernels import dequantise, quantise
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.space import Space
from warptune.kernels.core.targets import TARGETS, nominal_device
from warptune.kernels.scaled.formats import FORMATS, SCALED_FORMATS
from warptune.kernels.scaled.formats.elements import E2M1, E4M3, E8M0, bits_of

CPU = torch.device("cpu")
BYTES = torch.arange(256, dtype=torch.uint8)
OFFSETS = torch.tensor([129, 129, 130, 140], dtype=torch.int32)
ONES = torch.ones(4, 64)
FOR_BOTH = [name for name, each in FORMATS.items() if not each.is_weight_only]  # operands


@pytest.fixture(autouse=True)
def seeded_on_one_thread():
    """On a busy machine, torch's threads spend longer waiting for each other than these sizes take."""
    threads = torch.get_num_threads()
    torch.manual_seed(0)
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="module")
def torchs():
    """PyTorch keeps its reference for these formats among its test helpers. Their test runner needs other packages."""
    runner = {f"torch.testing._internal.{name}": mock.MagicMock() for name in ("common_utils", "common_cuda")}
    with pytest.MonkeyPatch.context() as patch:
        for name, stand_in in runner.items():
            patch.setitem(sys.modules, name, stand_in)
        return importlib.import_module("torch.testing._internal.common_quantized")


def problem_of(**fields):
    kernel = registry().get("grouped_matmul" if "experts" in fields else "scaled_matmul")
    return kernel, parse_problem(kernel, {"m": 140, "n": 136, "k": 266} | fields)


def relative_error(got, wanted, axis):
    return float(((got - wanted).norm(dim=axis) / wanted.norm(dim=axis)).max())


@pytest.mark.parametrize(("element", "dtype"), [(E4M3, torch.float8_e4m3fn), (E8M0, torch.float8_e8m0fnu)])
def test_every_byte_means_what_it_does_to_torch(element, dtype):
    torch.testing.assert_close(element.decode(BYTES), BYTES.view(dtype).float(), rtol=0, atol=0, equal_nan=True)


def test_four_bit_values_are_packed_and_rounded_as_torch_does(torchs):
    def packed(values):
        return torchs.pack_uint4(torchs._f32_to_floatx_unpacked(values, 2, 1))

    assert torch.equal(packed(E2M1.decode(BYTES)), BYTES)
    # Every tie, beside a 6 that makes the block's scale one.
    values = torch.stack([torch.arange(-48, 48) / 8, torch.full((96,), 6.0)], 1)
    assert torch.equal(bits_of(quantise(values, "mxfp4").data), packed(values))


@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_swizzled_scales_lie_as_torch_lays_them_out(torchs, name):
    def both(values, **options):
        return (bits_of(quantise(values, name, swizzled=swizzled, **options).scale) for swizzled in (True, False))

    rows = torch.randn(140, 266) * torch.rand(140, 266) ** 8
    tiled, plain = both(rows)
    assert torch.equal(tiled, torchs.to_blocked(plain))
    tiled, plain = both(rows, offsets=OFFSETS)
    each_experts = torch.cat([torchs.to_blocked(part) for part in plain.tensor_split(OFFSETS.tolist()) if len(part)])
    assert torch.equal(tiled.flatten()[: len(each_experts)], each_experts)
    tiled, plain = both(torch.stack([rows.T, rows.T.flip(0)]), weights=True)
    assert torch.equal(tiled, torch.stack([torchs.to_blocked(expert) for expert in plain]))


def test_float_scales_have_the_shapes_and_strides_that_torch_wants():
    def scales(**fields):
        kernel, problem = problem_of(**fields)
        return [(tuple(scale.shape), scale.stride()) for scale in kernel.inputs(problem, CPU)[2:4]]

    assert scales() == [((140, 3), (1, 140)), ((3, 2), (1, 3))]
    assert scales(format="fp8_block", experts=5) == [((140, 3), (1, 140)), ((5, 3, 2), (6, 1, 3))]
    assert scales(format="fp8_row") == [((140, 1), (1, 1)), ((1, 136), (136, 1))]
    assert scales(format="fp8_row", experts=5) == [((140,), (1,)), ((5, 136), (136, 1))]


def test_block_scales_may_be_padded_as_for_cublas():
    weights = quantise(torch.randn(266, 136), "fp8_block", weights=True)
    padded = torch.cat([weights.scale, torch.full((1, 2), torch.nan)])
    assert torch.equal(dequantise(weights._replace(scale=padded)), dequantise(weights))


def test_the_vendor_is_asked_with_its_padding_where_k_needs_it(monkeypatch):
    monkeypatch.setattr(torch, "_scaled_mm_v2", call := mock.Mock())  # it exists only for GPUs
    kernel, problem = problem_of()
    inputs = kernel.inputs(problem, CPU)
    assert list(kernel.baselines(problem, *inputs)) == ["torch._scaled_mm"]
    [scale_b] = call.call_args.args[5]
    assert (scale_b.shape, scale_b.stride()) == ((4, 2), (1, 4))
    assert torch.equal(scale_b[:3], inputs[3])


@pytest.mark.parametrize("role", ["activations", "routed", "weights", "experts"])
@pytest.mark.parametrize("name", FOR_BOTH)
def test_a_round_trip_loses_only_the_formats_precision(name, role):
    weights = role in ("weights", "experts")
    rows = torch.randn(*[3] * (role == "experts"), 150, 266) * torch.logspace(-1, 1, 150)[:, None]
    options = {"weights": weights, "offsets": OFFSETS if role == "routed" else None}
    values = rows.mT if weights else rows
    restored = dequantise(quantise(values, name, **options))
    if (name, role) == ("nvfp4", "routed"):  # Rows past the last offset are kept out of its tensor scale.
        assert not restored[OFFSETS[-1] :].any()
        restored, values = restored[: OFFSETS[-1]], values[: OFFSETS[-1]]
    most = {"bfloat16": 2**-8, "float16": 2**-11, "mxfp4": 0.18, "nvfp4": 0.13}.get(name, 0.035)
    assert relative_error(restored, values, -2 if weights else -1) < most
    torch.testing.assert_close(dequantise(quantise(restored, name, **options)), restored, rtol=1e-6, atol=0)


@pytest.mark.parametrize("name", SCALED_FORMATS)
def test_zeros_stay_zero_and_nan_is_not_hidden(name):
    values = torch.zeros(2, 64)
    assert torch.equal(dequantise(quantise(values, name)), values)
    values[1, 5] = torch.nan
    assert dequantise(quantise(values, name))[1, 5].isnan()


@pytest.mark.parametrize("name", FOR_BOTH)
def test_an_empty_matrix_stays_empty(name):
    for shape in [(0, 64), (4, 0), (0, 0)]:
        for weights in (False, True):
            assert dequantise(quantise(torch.ones(shape), name, weights=weights)).shape == shape
    for shape in [(0, 64, 8), (3, 0, 8), (3, 64, 0)]:
        assert dequantise(quantise(torch.ones(shape), name, weights=True)).shape == shape


@pytest.mark.parametrize("name", FOR_BOTH)
def test_a_gradient_is_refused_and_not_taken_for_zero(name):
    values = torch.randn(4, 64, requires_grad=True)
    rounded = dequantise(quantise(values, name))
    assert torch.equal(rounded, dequantise(quantise(values.detach(), name)))
    with pytest.raises(NotImplementedError, match="quantise has no gradient"):
        (values + rounded).sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode gradient"):
        quantise(forward_ad.make_dual(ONES, ONES), name)
    with torch.no_grad():
        assert not quantise(values, name).data.requires_grad


@pytest.mark.parametrize("experts", [{}, {"experts": 4}], ids=["dense", "grouped"])
@pytest.mark.parametrize("name", SCALED_FORMATS)
def test_the_reference_multiplies_what_was_quantised(name, experts):
    kernel, problem = problem_of(format=name, **experts)
    offsets = OFFSETS if experts else None
    a = quantise(torch.randn(140, 266), name, offsets=offsets)
    b = quantise(torch.randn(*experts.values(), 266, 136), name, weights=True)
    inputs = a.data, b.data, a.scale, b.scale, a.tensor_scale, b.tensor_scale, None, offsets
    for ours, drawn in zip(inputs, kernel.inputs(problem, CPU), strict=True):
        assert ours is drawn is None or (ours.dtype, ours.shape, ours.stride()) == (
            drawn.dtype, drawn.shape, drawn.stride(),
        )  # fmt: skip
    rows = dequantise(a).tensor_split(OFFSETS[:-1].tolist() if experts else [])
    wanted = torch.cat([own @ weights for own, weights in zip(rows, dequantise(b).reshape(-1, 266, 136), strict=True)])
    torch.testing.assert_close(kernel.reference(problem, *inputs), wanted, rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", FORMATS)
def test_the_inputs_product_has_about_unit_variance(name):
    kernel, problem = problem_of(format=name, experts=8, k=1024)
    assert 0.6 < float(kernel.reference(problem, *kernel.inputs(problem, CPU)).std()) < 1.4


def test_routing_is_uneven_and_the_same_whatever_the_seed():
    kernel, problem = problem_of(experts=16, m=4096, n=1, k=1)
    first, second = (kernel.inputs(problem, CPU)[-1] for _ in range(2))
    assert torch.equal(first, second)
    assert first[-1] == 4096
    assert first.diff().max() > 2 * first.diff().min()


@pytest.mark.parametrize(
    ("fields", "baseline"),
    [
        ({"experts": 4}, "torch._grouped_mm"),
        ({"format": "fp8_block", "bias": True, "k": 266}, "dequantise+matmul"),
        ({"format": "nvfp4", "experts": 4, "k": 266}, "dequantise+matmul"),
        ({"format": "mxfp8", "layout": "nn"}, "dequantise+matmul"),
    ],
    ids=str,
)
def test_a_baseline_computes_the_same_product(monkeypatch, fields, baseline):
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)  # for the CPU it takes many seconds
    monkeypatch.setattr(torch.compiler, "reset", lambda: None)
    kernel, problem = problem_of(**{"k": 256} | fields)
    inputs = kernel.inputs(problem, CPU)
    got = kernel.baselines(problem, *inputs)[baseline]()
    assert relative_error(got.float(), kernel.reference(problem, *inputs), -1) < 2**-7


@pytest.mark.parametrize("name", ["scaled_matmul", "grouped_matmul"])
def test_every_suites_problems_have_a_legal_default_on_every_target(name):
    kernel = registry().get(name)
    for fields in (fields for suite in kernel.suites().values() for fields in suite):
        problem = parse_problem(kernel, fields)
        assert kernel.cost(problem).flops == 2 * math.prod(fields[size] for size in "mnk")
        for device in map(nominal_device, TARGETS):
            assert Space(kernel, problem, device).rejects(kernel.default(problem, device)) is None, (fields, device)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"format": "mxfp4", "k": 33}, "k must be even for mxfp4"),
        ({"format": "nvfp4", "layout": "nn"}, "layout must be nt for nvfp4"),
        ({"swizzled": False}, "only to MX and NVFP4 scales"),
        ({"format": "bfloat16"}, "fp8_block"),
        ({"experts": 1025}, "1024"),
    ],
    ids=str,
)
def test_what_a_format_cannot_express_is_refused(fields, reason):
    with pytest.raises(InvalidInput, match=reason):
        problem_of(**fields)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: quantise(ONES, "mxpf4"), "Did you mean 'mxfp4'"),
        (lambda: quantise([[1.0]], "mxfp4"), "must be a tensor, not list"),
        (lambda: quantise(ONES, "mxfp8", offsets=[4]), "int32 vector"),
        (lambda: dequantise(ONES), "takes a Quantised"),
        (lambda: quantise(ONES.int(), "mxfp4"), "must be floats"),
        (lambda: quantise(ONES[:, :33], "nvfp4"), "k must be even"),
        (lambda: quantise(ONES[None], "fp8_row"), "weights=True"),
        (lambda: quantise(ONES, "fp8_row", swizzled=False), "only to MX and NVFP4"),
        (lambda: quantise(ONES, "mxfp8", offsets=OFFSETS.long()), "int32"),
        (lambda: quantise(ONES, "mxfp8", weights=True, offsets=OFFSETS), "axis of experts"),
        (lambda: dequantise(quantise(ONES, "mxfp4")._replace(format="mxfp8")), "data must be"),
        (lambda: dequantise(quantise(ONES, "mxfp4")._replace(swizzled=False)), r"shape \[4, 2\], not \[512\]"),
        (lambda: dequantise(quantise(ONES, "nvfp4")._replace(tensor_scale=None)), "tensor_scale must be"),
        (lambda: dequantise(quantise(ONES, "nvfp4")._replace(tensor_scale=ONES)), "one for each expert"),
    ],
)
def test_quantise_and_dequantise_say_what_is_wrong(call, reason):
    with pytest.raises(InvalidInput, match=reason):
        call()


@pytest.mark.parametrize(("experts", "m"), [(128, 256), (8, 1), (8, 4096)])
def test_the_cost_counts_the_weights_of_experts_that_get_a_row(experts, m):
    kernel = registry().get("grouped_matmul")
    problem = parse_problem(kernel, {"experts": experts, "m": m, "n": 8, "k": 8})
    busy = len({0, *kernel.inputs(problem, CPU)[-1].tolist()}) - 1
    assert kernel.cost(problem).bytes_moved == 2 * (8 * m + 64 * busy + 8 * m)


def test_dequantise_names_an_argument_of_the_wrong_type():
    operand = quantise(torch.ones(4, 32), "nvfp4")
    with pytest.raises(InvalidInput, match="tensor_scale must be a tensor, not float"):
        dequantise(operand._replace(tensor_scale=1.0))
    with pytest.raises(InvalidInput, match=r"dtype must be a torch\.dtype"):
        dequantise(operand, "bf16")
