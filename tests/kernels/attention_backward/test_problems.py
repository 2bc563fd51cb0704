"""The backward pass's problems, defaults, tolerance and baselines."""

import random

import pytest
import torch
from support.cases.attention_backward import case

from warptune import InvalidInput
from warptune.kernels.attention_backward.common.configs import key_tiles, split_count
from warptune.kernels.core.targets import INTERPRETER_DEVICE, TARGETS, nominal_device
from warptune.tuner.measure.verify import Expectation

HOPPER = nominal_device("sm_90")


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"page_size": 16}, "paged cache has no gradient"),
        ({"kv_dtype": "float8_e4m3fn"}, "FP8 cache has no gradient"),
        ({"head_dim": 264}, "at most 256"),
        ({"kv_len": 2**29 + 1}, "lengths of at most"),
    ],
    ids=str,
)
def test_what_has_no_gradient_is_refused(fields, reason):
    with pytest.raises(InvalidInput, match=reason):
        case(**fields).space(HOPPER)


@pytest.mark.parametrize("target", TARGETS)
def test_every_problem_has_legal_starts(target):
    chance = random.Random(target)
    for _ in range(20):
        sizes = {
            name: round(2 ** chance.uniform(0, most)) for name, most in [("batch", 8), ("q_len", 14), ("kv_len", 14)]
        }
        flags = {name: chance.random() < 0.5 for name in ("causal", "packed", "deterministic")}
        heads = {"heads": 24, "kv_heads": chance.choice([1, 3, 8, 24]), "head_dim": chance.randrange(32, 257, 8)}
        space = case(**sizes, **flags, **heads, window=chance.choice([0, 1, 500])).space(nominal_device(target))
        starts = space.kernel.starts(space.problem, space.device)
        assert {space.rejects(config) for config in starts} == {None}, space.problem


def test_a_deterministic_problem_takes_no_unordered_sums():
    loose, strict = (case(deterministic=flag).space(HOPPER) for flag in (False, True))
    assert "no fixed order" in strict.rejects(loose.complete({"implementation": "hopper", "dq": "fused"}))


@pytest.mark.parametrize("implementation", ["hopper", "portable"])
@pytest.mark.parametrize(("batch", "is_split"), [(1, True), (32, False)])
def test_groups_are_split_only_where_keys_do_not_fill_the_gpu(implementation, batch, is_split):
    space = case(batch=batch, heads=32, kv_heads=1, q_len=4096, kv_len=4096, head_dim=128, causal=True).space(HOPPER)
    splits = split_count(
        space.problem, space.kernel.implementations[implementation].configs.starts(space.problem, HOPPER)[0]
    )
    assert (splits > 1) == is_split
    assert key_tiles(space.problem, 128) * splits >= HOPPER.sm_count


def loaded(**fields):
    space = case(**fields).space(INTERPRETER_DEVICE)
    torch.manual_seed(0)
    return space.kernel, space.problem, space.kernel.inputs(space.problem, "cpu")


@pytest.mark.parametrize("mistake", [{"window": 299}, {"softcap": 45.0}], ids=str)
def test_the_tolerance_shows_a_small_mistake_in_each_gradient(mistake):
    kernel, problem, inputs = loaded(q_len=200, kv_len=600, causal=True, window=300, softcap=50.0)
    right, wrong = (kernel.reference(each, *inputs) for each in (problem, problem.model_copy(update=mistake)))
    for wanted, got, tolerance in zip(right, wrong, kernel.tolerance(problem), strict=True):
        expected = Expectation("out", wanted.bfloat16(), wanted, tolerance)
        assert expected.mismatch(wanted.bfloat16()) is None
        assert expected.mismatch(got.bfloat16()) is not None


@pytest.mark.parametrize(
    "fields", [{"causal": True, "heads": 2, "kv_heads": 1, "kv_len": 40}, {"softcap": 9.0}], ids=str
)
def test_a_baseline_computes_all_three_gradients(fields):
    kernel, problem, inputs = loaded(**fields)
    [baseline] = kernel.baselines(problem, *inputs).values()
    for got, wanted in zip(baseline()[:3], kernel.reference(problem, *inputs), strict=True):
        assert (got - wanted).norm() < 0.1 * wanted.norm()
