"""`quantise` and `rms_norm` compiled for each target, with no GPU, and their defaults."""

import random
import re

import pytest
from support.cases.matmul_builds import PINNED, built
from support.cases.matmul_gpu import registry

from warptune import InvalidInput
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.space import Space, config_key
from warptune.kernels.core.targets import TARGETS, nominal_device
from warptune.kernels.rowwise.problem import ACTIVATION_FORMATS
from warptune.tuner.compile import assembly_of, resources_of

NORM = {"fused": "rms_norm", "residual": True}
BUILDS = [
    ("sm_80", "quantise", {"format": "fp8_block", "fused": "swiglu"}),
    ("sm_86", "rms_norm", {"n": 5120, "dtype": "float16"}),
    ("sm_89", "quantise", {"format": "fp8_row"}),
    ("sm_90", "quantise", {"format": "fp8_block", **NORM}),
    ("sm_90", "quantise", {"format": "mxfp4", "fused": "swiglu", "k": 2888}),
    ("sm_90", "rms_norm", {"n": 70000, "residual": True}),
    ("sm_100", "quantise", {"format": "mxfp8"}),
    ("sm_103", "quantise", {"format": "mxfp4", "dtype": "float32"}),
    ("sm_120", "quantise", {"format": "fp8_row", **NORM}),
    ("gfx90a", "rms_norm", {"n": 128}),
    ("gfx942", "quantise", {"format": "fp8_block"}),
    ("gfx950", "quantise", {"format": "mxfp4", "swizzled": False, **NORM}),
    ("gfx1100", "quantise", {"format": "mxfp8", "fused": "swiglu"}),
    ("gfx1201", "quantise", {"format": "fp8_row", "k": 70000}),
]


def space_of(target, name, **fields):
    kernel, sizes = registry().get(name), {"m": 8192} | ({"k": 7168} if name == "quantise" else {})
    return Space(kernel, parse_problem(kernel, sizes | fields), nominal_device(target))


def test_every_target_is_built():
    assert {target for target, *_ in BUILDS} == set(TARGETS)


@pytest.mark.compiles
@pytest.mark.matrix(keep="sm_90|gfx950")
@pytest.mark.parametrize(("target", "name", "fields"), BUILDS, ids=[" ".join(build[:2]) for build in BUILDS])
def test_the_default_loads_16_bytes_at_a_time_and_does_not_spill(target, name, fields):
    binary = built(space_of(target, name, **fields), {})
    assert re.search(r"ld\.global\.v4\.b32|_load_(dwordx4|b128)", assembly_of(binary))
    assert not PINNED or not resources_of([binary]).spills


@pytest.mark.parametrize("target", ["sm_90", "gfx942"])
def test_a_row_length_has_two_defaults_at_most_and_they_are_legal(target):
    chance = random.Random(0)
    for _ in range(60):
        k, fused = 2 * round(2 ** chance.uniform(0, 17)), chance.choice(["none", "rms_norm", "swiglu"])
        quantised = {"k": k, "fused": fused, "format": chance.choice(ACTIVATION_FORMATS)}
        for name, fields in ("quantise", quantised), ("rms_norm", {"n": k}):
            spaces = [space_of(target, name, m=m, **fields) for m in (1, 7, 64, 300, 4096, 10**6)]
            defaults = [space.kernel.default(space.problem, space.device) for space in spaces]
            assert [space.rejects(config) for space, config in zip(spaces, defaults, strict=True)] == [None] * 6
            assert len(set(map(config_key, defaults))) <= 2


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"format": "nvfp4", "k": 33}, "k must be even"),
        ({"swizzled": False}, "only to MX and NVFP4"),
        ({"experts": 8}, "no others depend on the routing"),
        ({"residual": True}, "only with fused=rms_norm"),
        ({"fused": "swiglu", "dtype": "fp32"}, "only for bfloat16 and float16"),
    ],
)
def test_a_problem_that_cannot_be_is_refused(fields, message):
    with pytest.raises(InvalidInput, match=message):
        space_of("sm_90", "quantise", **fields)
