"""The default tolerance, on outputs of mixed magnitude: honest rounding passes, and a planted error does not."""

import math

import pytest
import torch
from torch.nn import functional

from warptune.tuner.measure.jitter import jitter
from warptune.tuner.measure.verify import Expectation

DTYPES = [torch.bfloat16, torch.float32]
SHAPES = [(4000,), (96, 200), (3, 700), (500, 4), (2, 3, 40, 32)]


def mismatch(out, expected, again=None):
    return Expectation("out", out, expected, None, again or (lambda seed: expected)).mismatch(out)


def some(shape, share, large):
    return torch.where(torch.rand(shape) < share, large, 1.0).double()


def decades(shape, count):
    return 10 ** (count * (torch.rand(shape).double() - 0.5))


def rows(shape):
    return (*shape[:-1], 1)


def wide(shape):
    return len(shape) > 1 and shape[-1] >= 16


def tall(shape):
    return len(shape) > 1 and shape[-2] >= 16


# The size of each element's terms, and the shapes in which the elements around it show that size.
SCALES = {
    "even": (lambda shape: decades((), 12), len),
    "few large rows": (lambda shape: some(rows(shape), 0.05, 1e6), wide),
    "half the rows large": (lambda shape: some(rows(shape), 0.5, 1e3), wide),
    "rows of every size": (lambda shape: decades(rows(shape), 8), wide),
    "few large columns": (lambda shape: some(shape[-1], 0.05, 1e6), tall),
    "columns of every size": (lambda shape: decades(shape[-1], 8), tall),
    "large rows and columns": (
        lambda shape: some(rows(shape), 0.1, 1e4) * some(shape[-1], 0.1, 1e4),
        lambda shape: wide(shape) and tall(shape),
    ),
    "a large first part": (lambda shape: torch.where(torch.arange(shape[0]) < 1024, 1e5, 1.0), lambda s: len(s) == 1),
}
# Each replaces some of the sums, exactly.
OVERLAYS = {
    "nothing": lambda shape: (torch.zeros(shape, dtype=torch.bool), 0.0),
    "some masked": lambda shape: (torch.rand(shape) < 0.125, -1e9),
    "nearly all masked": lambda shape: (torch.rand(shape) < 0.95, -1e9),
    "causal": lambda shape: (torch.ones(shape).cumsum(-1) > torch.randint(shape[-1], rows(shape)) + 1, -1e4),
    "lowest float": lambda shape: (torch.rand(shape) < 0.5, torch.finfo(torch.bfloat16).min),
    "infinite": lambda shape: (torch.rand(shape) < 0.5, -math.inf),
    "two masks": lambda shape: (torch.rand(shape) < 0.7, -1e9 * torch.randint(1, 3, shape).double()),
    "outliers": lambda shape: (torch.rand(shape) < 0.02, 1e6 * decades(shape, 6)),
    "many outliers": lambda shape: (torch.rand(shape) < 0.3, 1e5 * torch.randn(shape).double()),
    "mostly zero": lambda shape: (torch.rand(shape) < 0.98, 0.0),
}
MIXES = [(scale, "nothing", shape) for scale, (_, shows) in SCALES.items() for shape in SHAPES if shows(shape)]
MIXES += [("unit", overlay, shape) for overlay in OVERLAYS for shape in SHAPES]
MIXES += [("few large rows", overlay, (96, 200)) for overlay in ("lowest float", "infinite")]


@pytest.mark.parametrize(("scale", "overlay", "shape"), MIXES, ids=str)
def test_rounding_passes_and_a_planted_error_is_caught_whatever_else_the_output_holds(scale, overlay, shape):
    for seed, dtype in enumerate(DTYPES):
        torch.manual_seed(seed)
        size = (SCALES[scale][0](shape) if scale in SCALES else torch.ones(())).expand(shape)
        terms = (torch.randn(*shape, 32) * size[..., None] / math.sqrt(32)).float()
        replaced, value = OVERLAYS[overlay](shape)
        expected = torch.where(replaced, value, terms.double().sum(-1))
        out = torch.where(replaced, value, terms.cumsum(-1)[..., -1]).to(dtype)
        assert mismatch(out, expected) is None

        # The smallest eighth of the lines is allowed what the next are.
        planted = ~replaced & (torch.rand(shape) < 0.5) & (size >= size.flatten().quantile(0.2))
        error = (0.5 if dtype == torch.bfloat16 else 0.005) * size * planted
        assert mismatch((out + error).to(dtype), expected).wrong_elements == int(planted.sum())


@pytest.mark.parametrize("shape", [(96, 200), (600, 32), (2, 3, 40, 32), (64, 64)], ids=str)
@pytest.mark.parametrize(("count", "ratio"), [(1, 1e5), (2, 1e9), (3, 1e3), (6, 40)])
def test_an_error_is_caught_in_a_few_small_rows_or_columns_among_huge_ones(shape, count, ratio):
    for seed, dtype in enumerate(DTYPES):
        torch.manual_seed(seed)
        for lines in [rows(shape), shape[-1:]]:
            is_small = (torch.randperm(math.prod(lines)) < count).view(lines).expand(shape)
            terms = torch.randn(*shape, 32) * torch.where(is_small, 1, ratio)[..., None] / math.sqrt(32)
            expected, out = terms.double().sum(-1), terms.cumsum(-1)[..., -1].to(dtype)
            assert mismatch(out, expected) is None
            error = (0.5 if dtype == torch.bfloat16 else 0.003) * is_small
            assert mismatch((out + error).to(dtype), expected).wrong_elements == int(is_small.sum())


@pytest.mark.parametrize("count", [1, 8, 40])
def test_an_error_is_caught_in_the_small_end_of_a_vector_unless_that_is_rounding_error(count):
    torch.manual_seed(0)
    is_small = torch.arange(512 + count) >= 512
    expected = torch.randn(len(is_small)) * torch.where(is_small, 1, 1e6)
    assert mismatch(expected * (1 + 5e-5), expected) is None
    assert mismatch(expected + 0.01 * is_small, expected).wrong_elements == count
    assert mismatch(expected + 0.01 * is_small, expected, lambda seed: expected + 9 * is_small) is None


def attention(q, k, v, rounded):
    scores = (q @ k.mT / 8).masked_fill(torch.ones(128, 128).triu(1).bool(), -math.inf)
    return rounded(scores.softmax(-1)) @ v


def gradient(function, x, *others):
    x = x.clone().requires_grad_()
    y = function(x, *others)
    return torch.autograd.grad(y, x, torch.randn(y.shape, generator=torch.Generator().manual_seed(1)).to(y.dtype))[0]


def causal_dq(q, k, v, rounded):
    """As FlashAttention has it, so that the first row is rounding error alone."""
    weights, upstream = attention(q, k, torch.eye(128, dtype=q.dtype), lambda p: p), v.flip(1)
    delta = ((weights @ v) * upstream).sum(-1, keepdim=True)
    return (weights * (upstream @ v.mT - delta)) @ k


RIGHT = {
    "matmul": lambda a, b, c, rounded: a @ b.mT,
    "relu": lambda a, b, c, rounded: (a @ b.mT - 16).relu(),
    "gelu": lambda a, b, c, rounded: functional.gelu(a @ b.mT),
    "silu": lambda a, b, c, rounded: functional.silu(a @ b.mT),
    "swiglu": lambda a, b, c, rounded: functional.silu(a @ b.mT) * (a @ c.mT),
    "tanh": lambda a, b, c, rounded: (a @ b.mT).tanh(),
    "softmax": lambda a, b, c, rounded: (a @ b.mT).softmax(-1),
    "log softmax": lambda a, b, c, rounded: (a @ b.mT).log_softmax(-1),
    "softmax gradient": lambda a, b, c, rounded: gradient(lambda x: x.softmax(-1), a @ b.mT / 3),
    "layer norm gradient": lambda a, b, c, rounded: gradient(functional.layer_norm, a, (64,)),
    "prefix sums": lambda a, b, c, rounded: a.flatten().cumsum(0),
    "decayed products": lambda a, b, c, rounded: (a @ b.mT * (-c[..., :1].abs().cumsum(1) / 8).exp()).tril(),
    "gram": lambda a, b, c, rounded: a @ a.mT,
    "attention": attention,
    "attention gradient": causal_dq,
}


@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16], ids=str)
def test_right_kernels_pass(name, dtype):
    torch.manual_seed(0)
    inputs = torch.randn(3, 4, 128, 64).to(dtype)
    out = RIGHT[name](*inputs.float(), lambda x: x.to(dtype).float()).to(dtype)
    for precision in torch.float64, torch.float32:

        def reference(seed, precision=precision):
            return RIGHT[name](*(inputs if seed is None else jitter(inputs, seed)).to(precision), lambda x: x)

        assert mismatch(out, reference(None), reference) is None


@pytest.mark.parametrize(
    "values", [[], 3.0, [0.0, -1e9] * 50, [0.0, -1e9, -2e9] * 30, [1.0, 1e9], [0.0] * 100, [1.0] * 99 + [1e9]]
)
def test_an_output_with_few_distinct_values_hides_nothing(values):
    expected = torch.tensor(values)
    assert mismatch(expected, expected) is None
    if small := int((expected.abs() < 10).sum()):
        assert mismatch(expected + 0.01, expected).wrong_elements == small


def test_one_of_very_few_sums_may_cancel():
    expected = torch.tensor([30.0, 0.1, -50.0])
    assert mismatch(expected + 1e-3, expected) is None


def test_lines_too_long_to_sort_are_sampled():
    torch.manual_seed(0)
    size = some((2100, 1), 0.05, 1e6).float()
    expected = (torch.randn(2100, 2100) * size).masked_fill_(torch.arange(2100) % 2 == 0, -1e14)
    assert mismatch(expected + 2e-5 * size, expected) is None
    assert mismatch(expected + 2e-3 * size, expected).wrong_elements == expected.numel() // 2


def test_no_row_among_very_many_is_held_to_a_few_values_that_are_small_by_chance():
    torch.manual_seed(0)
    sizes = decades((2**17, 1), 4).float()
    expected = sizes * torch.randn(len(sizes), 32)
    noise = sizes * torch.randn_like(expected).sign() * torch.finfo(torch.bfloat16).eps / 4
    assert mismatch((expected + noise).bfloat16(), expected) is None
