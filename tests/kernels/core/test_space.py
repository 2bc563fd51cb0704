"""A kernel's space and the one check of legality."""

import pytest
from support.kernels.tiny import Tiny

from warptune import InvalidInput
from warptune.kernels.core.coverage import covering_configs
from warptune.kernels.core.space import Space
from warptune.kernels.core.targets import nominal_device


class Union(Tiny):
    added_parameters = {"prefetch": False}  # noqa: RUF012

    def space(self, problem, device):
        return [
            {"implementation": ["plain"], "block": [1, 2, 4, 8], "unroll": [1, 2]},
            {"implementation": ["fast"], "block": [2, 4, 8, 16], "prefetch": [True, False]},
        ]

    def default(self, problem, device):
        return {"implementation": "fast", "block": 8, "prefetch": True}


def space_of(kernel, n=16, **only):
    return Space(kernel, Tiny.Problem(n=n), nominal_device("sm_90"), only)


def fast(block, prefetch=True):
    return {"implementation": "fast", "block": block, "prefetch": prefetch}


def test_the_default_is_the_declared_one_or_the_nearest_legal_one_or_the_first():
    assert space_of(Union()).default() == fast(8)
    assert space_of(Union(), n=12).default() == fast(4)
    assert space_of(Union(), n=7).default() == {"implementation": "plain", "block": 1, "unroll": 1}
    assert space_of(Tiny()).default() == {"block": 1, "unroll": 1}


def test_only_takes_text_and_narrows_the_search_but_not_legality():
    space = space_of(Union(), block=["4", "4"], prefetch=["FALSE"])
    assert space.only == {"block": [4], "prefetch": [False]}
    assert space.default() == fast(4, False)
    assert not space.searches(fast(8))
    assert space.rejects(fast(8)) is None


def test_only_keeps_the_defaults_implementation_where_it_can():
    assert space_of(Union(), block=[2]).default() == fast(2)


@pytest.mark.parametrize(
    ("only", "message"),
    [
        ({"blok": [1]}, "Did you mean 'block'"),
        ({"block": [3]}, "block cannot be '3'. Its values: 1, 2, 4, 8, 16"),
        ({"block": []}, "an empty list"),
        ({"unroll": [1], "prefetch": [True]}, "no implementation"),
    ],
)
def test_a_bad_restriction_is_refused(only, message):
    with pytest.raises(InvalidInput, match=message) as refusal:
        space_of(Union(), **only)
    assert refusal.value.field == "only"


def test_complete_fills_in_the_rest_and_never_changes_what_was_given():
    space = space_of(Union(), n=12)
    assert space.complete({"prefetch": "false"}) == fast(4, False)
    assert space.complete({"unroll": 2}) == {"implementation": "plain", "block": 4, "unroll": 2}
    with pytest.raises(InvalidInput, match=r"not legal.*multiple of the block"):
        space.complete({"block": 8})


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (fast(8), "multiple of the block"),
        (fast(3), "block cannot be '3'"),
        (fast(1), "takes these values together"),
        (fast(2) | {"gone": 1}, "unknown parameter 'gone'"),
        ({"implementation": "plain", "block": 2}, "lacks unroll"),
    ],
)
def test_rejects_gives_the_reason(config, reason):
    assert reason in space_of(Union(), n=12).rejects(config)


def test_an_old_config_takes_the_declared_value_of_an_added_parameter():
    space, plain = space_of(Union()), {"implementation": "plain", "block": 2, "unroll": 1}
    assert space.upgraded({"implementation": "fast", "block": 2}) == fast(2, False)
    assert space.rejects({"implementation": "fast", "block": 2}) is None
    assert space.upgraded(plain) == plain


@pytest.mark.parametrize("declared", [None, [], {"block": []}, {"block": [(1, 2)]}, {"block": [float("nan")]}])
def test_a_malformed_space_blames_the_kernel(declared):
    kernel = type("Malformed", (Tiny,), {"space": lambda *_: declared})()
    with pytest.raises(InvalidInput, match=r"tiny\.space failed"):
        space_of(kernel)


def test_covering_configs_hold_every_legal_value_of_every_implementation():
    configs = covering_configs(space_of(Union(), n=8), every_value=True)
    assert {(c["implementation"], c["block"]) for c in configs} == {
        *(("plain", block) for block in (1, 2, 4, 8)),
        *(("fast", block) for block in (2, 4, 8)),
    }
    assert len(covering_configs(space_of(Union()), every_value=False)) == 2
