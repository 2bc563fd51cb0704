"""Attention for Hopper, compiled only."""

import re

import pytest
from support.cases.matmul_builds import PINNED, built, serialises_products

from warptune.kernels.attention.hopper import configs as hopper_space
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.registry import Registry
from warptune.kernels.core.space import Space
from warptune.kernels.core.targets import nominal_device
from warptune.tuner.compile import resources_of

pytestmark = pytest.mark.compiles
PASSES = 2  # the second is for huge scores
DEVICE = nominal_device("sm_90")


@pytest.fixture(scope="module")
def space_of():
    kernel, sizes = Registry().get("attention"), {"batch": 4, "heads": 32, "q_len": 4096, "kv_len": 4096}
    return lambda **fields: Space(kernel, parse_problem(kernel, sizes | fields), DEVICE)


@pytest.mark.parametrize(
    ("fields", "changes"),
    [
        ({"head_dim": 128, "causal": True, "kv_heads": 8}, {"hold_q": True}),
        ({"head_dim": 64}, {"consumers": 3}),
        ({"head_dim": 192, "v_head_dim": 128, "lengths": True, "lse": True, "window": 99}, {"overlap": True}),
        ({"head_dim": 80, "layout": "bshd", "dtype": "float16"}, {"consumers": 1, "overlap": True}),
    ],
    ids=str,
)
@pytest.mark.matrix(keep="causal")
def test_it_overlaps_its_products_within_its_budget(space_of, fields, changes):
    space = space_of(**fields)
    config = hopper_space.starts(space.problem, DEVICE)[0] | changes
    binary = built(space, config)
    code, resources = binary.asm["ptx"], resources_of([binary])
    assert resources.shared_bytes <= hopper_space.shared_bytes(space.problem, config)
    assert not PINNED or (resources.spills == 0 and not serialises_products(binary))
    assert set(re.findall(r"wgmma\.wait_group\S*\s+(\d+)", code)) >= {"0", "1"}
    if "window" not in fields:  # in whole blocks only a causal tile's first needs a mask, and that on one side
        assert not re.search(r"cvt\.rn\.b?f16\.f32", code)  # ptxas would not always join two of these into one
        masked = len(re.findall(r"selp\.f32.*0fFF800000", code))
        assert masked == PASSES * config["consumers"] * config["block_n"] // 2 * fields.get("causal", False)
    assert "cp.async.bulk.tensor.4d" in code
    # The scores take no more steps of 16 than the head has. They come first, and in the loop.
    from_shared = re.findall(r"wgmma\.mma_async\S+ \{[^}]*\}, %rd", code)
    strip = hopper_space.strip_columns(space.problem, config)
    places = 1 + (not config["hold_q"])
    assert len(from_shared) == PASSES * config["consumers"] * places * -(-fields["head_dim"] // strip) * strip // 16


@pytest.mark.parametrize(
    ("fields", "reason"), [({"page_size": 16}, "paged"), ({"head_dim": 512}, "registers")], ids=str
)
def test_what_it_cannot_run_is_refused_with_the_reason(space_of, fields, reason):
    config = hopper_space.starts(space_of(head_dim=128).problem, DEVICE)[0]
    assert reason in space_of(**{"head_dim": 128} | fields).rejects(config)


@pytest.mark.parametrize(
    ("fields", "default"),
    [
        ({}, "hopper"),
        ({"q_len": 1}, "portable"),
        ({"page_size": 64}, "portable"),
        ({"q_len": 24, "kv_heads": 8}, "portable"),
        ({"batch": 1, "q_len": 64}, "portable"),
        ({"batch": 1, "q_len": 64, "window": 128}, "hopper"),
    ],
    ids=str,
)
def test_it_is_the_default_only_where_it_suits(space_of, fields, default):
    assert space_of(head_dim=128, **fields).default()["implementation"] == default


def test_a_default_with_long_keys_fills_most_sms(space_of):
    space = space_of(batch=1, heads=8, q_len=576, kv_len=131072, head_dim=64)
    assert hopper_space.tile_count(space.problem, space.default()) > DEVICE.sm_count / 2
