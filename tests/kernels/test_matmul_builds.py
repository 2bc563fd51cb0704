"""matmul compiled for each target, with no GPU."""

import random

import pytest

from warptune.kernels.matmul import Matmul
from warptune.kernels.problems import parse_problem
from warptune.kernels.space import Space
from warptune.kernels.targets import TARGETS, nominal_device
from warptune.tuner.building import dry_run
from warptune.tuner.resources import assembly_of

KERNEL = Matmul()
LARGE = {"m": 4096, "n": 4096, "k": 4096}


def space_of(target, **fields):
    return Space(KERNEL, parse_problem(KERNEL, LARGE | fields), nominal_device(target))


def assembly(target, config, **fields):
    space = space_of(target, **fields)
    [binary] = dry_run(KERNEL, space.problem, space.complete(config), space.device)
    return assembly_of(binary)


@pytest.mark.parametrize(
    ("target", "instructions"),
    [
        ("sm_80", ["mma.sync", "cp.async.cg"]),
        ("sm_90", ["wgmma.mma_async", "cp.async.bulk.tensor"]),
        ("sm_100", ["tcgen05.mma", "cp.async.bulk.tensor"]),
        ("gfx942", ["v_mfma", "load_dwordx4"]),
        ("gfx950", ["v_mfma", "load_dwordx4"]),
        ("gfx1100", ["v_wmma"]),
        ("gfx1201", ["v_wmma"]),
    ],
)
def test_the_portable_kernel_uses_the_matrix_units(target, instructions):
    built = assembly(target, {"implementation": "portable"})
    assert [instruction for instruction in instructions if instruction not in built] == []


def test_precision_is_the_problems():
    assert "tf32" in assembly("sm_90", {}, dtype="tf32")
    assert "tf32" not in assembly("sm_90", {}, dtype="float32")


def test_sizes_that_are_multiples_of_eight_still_load_sixteen_bytes():
    assert "cp.async.cg" in assembly("sm_80", {}, n=4104, k=4104)


def test_problems_of_other_sizes_share_a_build():
    config = space_of("sm_90").complete({"implementation": "portable"})
    builds = [dry_run(KERNEL, space_of("sm_90", m=m).problem, config, nominal_device("sm_90"))[0] for m in (1024, 777)]
    assert builds[0].hash == builds[1].hash


@pytest.mark.parametrize("target", TARGETS)
def test_a_legal_config_builds_within_the_targets_limits(target):
    chance = random.Random(target)
    space = space_of(target, layout=chance.choice(["nt", "nn", "tn", "tt"]))
    for part in space.parts:
        drawn = ({name: chance.choice(values) for name, values in part.items()} for _ in range(100_000))
        config = next(config for config in drawn if not space.rejects(config) and not space.skips(config))
        [binary] = dry_run(KERNEL, space.problem, config, space.device)
        assert binary.metadata.shared <= TARGETS[target].shared_bytes
