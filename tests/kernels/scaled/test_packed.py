"""The weight-only formats: their packing, `quantise`, their problems and their baselines."""

import pytest
import torch
from support.cases.scaled import registry
from support.cases.weight_only import VARIANTS

from warptune.errors import InvalidInput
from warptune.kernels import Quantised, dequantise, quantise
from warptune.kernels.core.problems import parse_problem, problem_key
from warptune.kernels.scaled.formats.packed import Int4, Plain
from warptune.kernels.scaled.tensors import Tensors

CPU, ONES = torch.device("cpu"), torch.ones(64, 4)
variants = pytest.mark.parametrize("options", VARIANTS.values(), ids=VARIANTS)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def problem_of(**fields):
    kernel = registry().get("grouped_matmul" if "experts" in fields else "scaled_matmul")
    return kernel, parse_problem(kernel, {"m": 20, "n": 24, "k": 200, "format": "int4"} | fields)


def test_a_value_lies_where_the_layout_says():
    codes = torch.randint(16, (3, 256), dtype=torch.uint8)
    words = Int4(3, 256, True).pack(Plain(codes, torch.ones(3, 8))).data.view(torch.int32)
    for k in range(256):
        tile, word, pair, thread, half = k // 128, k // 32 % 4, k // 8 % 4, k // 2 % 4, k % 2
        assert torch.equal(words[tile, :, 4 * thread + word] >> 4 * (pair + 4 * half) & 15, codes[:, k].int())


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_int4_is_within_half_a_step_at_any_magnitude(dtype, zero_points):
    """From the subnormals up, in groups that are centred or lie to one side, and in a k that ends inside one."""
    info = torch.finfo(dtype)
    magnitudes = torch.logspace(
        *torch.tensor([info.tiny / 64, info.max / 16]).double().log2(), 40, 2, dtype=torch.float64
    )
    values = ((torch.randn(2, 75, 40).clamp(-4, 4) + torch.randint(-4, 5, (2, 1, 40))) * magnitudes).to(dtype)
    weights = quantise(values, "int4", weights=True, group_size=32, zero_points=zero_points)
    steps = weights.scale[:, 0, :40].double().mT.repeat_interleave(32, 1)[:, :75]
    assert ((dequantise(weights).double() - values.double()).abs() <= 0.5001 * steps).all()
    least = torch.finfo(weights.scale.dtype).tiny * torch.finfo(weights.scale.dtype).eps
    assert (steps <= values.double().abs().amax(1, keepdim=True) / 6.9 + least).all()


@pytest.mark.parametrize("zero_points", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_largest_numbers_stay_finite(dtype, zero_points):
    values = torch.tensor([[1, -1, 1], [1, -1, -1]], dtype=dtype) * torch.finfo(dtype).max
    restored = dequantise(quantise(values, "int4", weights=True, zero_points=zero_points), dtype)
    torch.testing.assert_close(restored, values, rtol=0.15, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_the_largest_numbers_stay_finite_in_mxfp4_and_infinities_do_not(dtype):
    largest = torch.finfo(dtype).max
    values = torch.tensor([[largest, -0.9 * largest, torch.inf, torch.nan]], dtype=dtype)
    restored = dequantise(quantise(values, "mxfp4_weights", weights=True), dtype)[0]
    wanted = 1.5 * 2.0 ** (15 if dtype == torch.float16 else 127)
    assert restored[:2].tolist() == [wanted, -wanted]
    assert not restored[2:].isfinite().any()


@pytest.mark.parametrize("k", [266, 33])
def test_mxfp4_weights_hold_the_values_of_mxfp4(k):
    values = torch.randn(3, k + k % 2, 20) * torch.logspace(-40, 30, 20)
    values[:, k:] = 0
    wanted = dequantise(quantise(values, "mxfp4", weights=True))[:, :k]
    assert torch.equal(dequantise(quantise(values[:, :k], "mxfp4_weights", weights=True)), wanted)


@variants
def test_an_empty_matrix_stays_empty(options):
    for shape in [(0, 64), (4, 0), (0, 0), (0, 64, 8), (3, 0, 8), (3, 64, 0)]:
        assert dequantise(quantise(torch.ones(shape), weights=True, **options)).shape == shape


@variants
def test_packed_weights_are_saved_as_a_dictionary(options, tmp_path):
    weights = quantise(torch.randn(40, 3), weights=True, **options)
    torch.save(weights._asdict(), tmp_path / "weights.pt")
    assert torch.equal(dequantise(Quantised(**torch.load(tmp_path / "weights.pt"))), dequantise(weights))


def test_a_gradient_is_refused_and_not_taken_for_zero():
    values = torch.randn(64, 4, requires_grad=True)
    for name in "int4", "mxfp4_weights":
        with pytest.raises(NotImplementedError, match="quantise has no gradient"):
            (values + dequantise(quantise(values, name, weights=True))).sum().backward()


@pytest.mark.parametrize("experts", [{}, {"experts": 3}], ids=["dense", "grouped"])
@variants
def test_the_inputs_are_what_quantise_makes_and_the_baseline_multiplies_them(options, experts):
    kernel, problem = problem_of(**options, **experts)
    inputs = kernel.inputs(problem, CPU)
    drawn, made = Tensors(None, *inputs), quantise(torch.randn(*experts.values(), 200, 24), weights=True, **options)
    for ours, theirs in (made.data, drawn.b), (made.scale, drawn.scale_b), (made.zero_points, drawn.zero_points):
        assert ours is theirs is None or (ours.dtype, ours.shape, ours.stride()) == (
            theirs.dtype, theirs.shape, theirs.stride(),
        )  # fmt: skip
    weights = dequantise(
        made._replace(data=drawn.b, scale=drawn.scale_b, zero_points=drawn.zero_points), torch.bfloat16
    )
    rows = drawn.a.tensor_split(drawn.offsets[:-1].tolist() if experts else [])
    wanted = torch.cat(
        [own.float() @ each.float() for own, each in zip(rows, weights.reshape(-1, 200, 24), strict=True)]
    )
    torch.testing.assert_close(kernel.reference(problem, *inputs), wanted, rtol=0, atol=1e-5)
    [baseline] = kernel.baselines(problem, *inputs).values()
    torch.testing.assert_close(baseline().float(), wanted, rtol=2**-7, atol=2**-12)


def test_the_cost_counts_codes_scales_and_zero_points():
    kernel, problem = problem_of(n=32, k=256, group_size=32, zero_points=True)
    held = sum(each.nbytes for each in kernel.inputs(problem, CPU) if each is not None)
    assert kernel.cost(problem).bytes_moved == held + 2 * 20 * 32


def test_the_new_fields_are_in_no_key_that_does_without_them():
    assert problem_key(problem_of(format="fp8_row")[1]) == '{"format":"fp8_row","k":200,"m":20,"n":24}'
    assert problem_key(problem_of(group_size="128", a_dtype="bf16")[1]) == '{"format":"int4","k":200,"m":20,"n":24}'
    assert problem_of(a_dtype="float16")[1].out_dtype == "float16"


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda: problem_of(group_size=16), "32, 64 or 128"),
        (lambda: problem_of(format="mxfp4_weights", zero_points=True), "no other format"),
        (lambda: problem_of(format="fp8_block", group_size=128), "no other format"),
        (lambda: problem_of(format="fp8_block", a_dtype="float16"), "have an a_dtype"),
        (lambda: problem_of(layout="nn"), "layout must be nt"),
        (lambda: quantise(ONES, "int4"), "weights=True"),
        (lambda: quantise(ONES, "int4", weights=True, group_size=48), "32, 64 or 128, not 48"),
        (lambda: quantise(ONES, "mxfp4_weights", weights=True, zero_points=True), "for int4 weights alone"),
        (lambda: dequantise(quantise(ONES, "int4", weights=True)._replace(k=129)), r"shape \[2, 4, 64\]"),
        (lambda: dequantise(quantise(ONES, "int4", weights=True)._replace(data=ONES)), "are packed"),
        (lambda: dequantise(quantise(ONES, "int4", weights=True)._replace(format="mxfp4_weights")), "e8m0"),
    ],
)
def test_what_is_wrong_is_named(call, reason):
    with pytest.raises(InvalidInput, match=reason):
        call()
