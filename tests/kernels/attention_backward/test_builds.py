"""The backward pass, compiled only."""

import re

import pytest
from support.cases.attention_backward import case
from support.cases.matmul_builds import PINNED, serialises_products

from warptune.kernels.attention_backward.hopper import configs as hopper
from warptune.kernels.attention_backward.portable import configs as portable
from warptune.kernels.core.targets import TARGETS, nominal_device, target_of
from warptune.tuner.compile import dry_run, resources_of

pytestmark = pytest.mark.compiles
LARGE = {"batch": 4, "heads": 32, "kv_heads": 8, "q_len": 4096, "kv_len": 4096, "causal": True}


def built(implementation, target, fields):
    """The problem, the implementation's default, and its kernels that have products."""
    space = case(**LARGE | fields).space(nominal_device(target))
    config = space.kernel.implementations[implementation].configs.starts(space.problem, space.device)[0]
    assert space.rejects(config) is None
    binaries = dry_run(space.kernel, space.problem, config, space.device)
    return space.problem, config, [binary for binary in binaries if binary.name.startswith(implementation)]


@pytest.mark.parametrize(
    "fields",
    [
        {"head_dim": 128},
        {"head_dim": 64, "left_padding": True, "lengths": True, "softcap": 9.0, "batch": 1, "kv_heads": 1},
        {"head_dim": 96, "packed": True, "deterministic": True, "sinks": True, "dtype": "float16"},
        {"head_dim": 256, "softcap": 50.0},
    ],
    ids=str,
)
@pytest.mark.matrix(keep="256")
def test_hopper_overlaps_its_products_within_its_budget(fields):
    problem, config, binaries = built("hopper", "sm_90", fields)
    assert resources_of(binaries[:1]).shared_bytes <= hopper.shared_bytes(problem, config)
    assert ["cp.reduce.async.bulk" in binary.asm["ptx"] for binary in binaries] in ([True], [False, False])
    # Each role's loop over tiles carries its ring's position. A role that lost it would hang, but not on the emulator.
    for binary in binaries:
        roles = re.split(r"\n +(?:default \{|partition\d\()", binary.asm["ttgir"])[1:]
        assert len(roles) == 3 + (config["dq"] == "fused")
        assert all("iter_args" in re.search(r"scf\.for .*", role)[0] for role in roles)
    assert not PINNED or not any(map(serialises_products, binaries))


@pytest.mark.parametrize("head_dim", [64, 128, 256])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.matrix(keep="gfx942-64")
def test_the_portable_default_stays_within_its_bound(target, head_dim):
    problem, config, binaries = built("portable", target, {"head_dim": head_dim})
    for tiling, binary in zip(portable.tilings(config), binaries, strict=True):
        assert binary.metadata.shared <= portable.shared_bytes(problem, tiling, target_of(nominal_device(target)))
