"""matmul compiled for each target, with no GPU."""

import random
import re

import pytest
from support.cases.matmul_builds import built, drawn, space_of

from warptune.kernels.core.targets import TARGETS
from warptune.kernels.matmul.portable import configs as portable_space
from warptune.tuner.compile import assembly_of

pytestmark = pytest.mark.compiles


def assembly(target, config, **fields):
    return assembly_of(built(space_of(target, **fields), config))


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
@pytest.mark.matrix(keep="sm_80|sm_90|gfx942")
def test_the_portable_kernel_uses_the_matrix_units(target, instructions):
    code = assembly(target, {"implementation": "portable"})
    assert [instruction for instruction in instructions if instruction not in code] == []


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.matrix(keep="sm_90|gfx942")
def test_gemv_loads_sixteen_bytes_and_keeps_its_operands_out_of_shared_memory(target):
    binary = built(space_of(target, m=1), {})
    assert binary.name == "gemv_matmul"
    assert re.search(r"ld\.global\.v4|load_(dwordx4|b128)", assembly_of(binary))
    assert binary.metadata.shared <= 256


def test_precision_is_the_problems():
    assert "tf32" in assembly("sm_90", {}, dtype="tf32")
    assert "tf32" not in assembly("sm_90", {}, dtype="float32")


def test_sizes_that_are_multiples_of_eight_still_load_sixteen_bytes():
    assert "cp.async.cg" in assembly("sm_80", {}, n=4104, k=4104)


def test_an_unaligned_problem_assumes_no_alignment():
    code = assembly("sm_80", {}, m=64, n=64, aligned=False)
    assert "cp.async.cg" not in code
    assert "ld.global.v" not in code


@pytest.mark.parametrize("implementation", ["portable", "hopper"])
def test_problems_of_other_sizes_share_a_build(implementation):
    config = space_of("sm_90").complete({"implementation": implementation})
    assert built(space_of("sm_90", m=1024), config).hash == built(space_of("sm_90", m=777), config).hash


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.matrix(keep="sm_90")
def test_a_random_portable_config_takes_no_more_shared_memory_than_estimated(target):
    chance = random.Random(target)
    options = chance.choice([{}, {"residual": True}, {"epilogue": "swiglu"}, {"out_dtype": "float32"}])
    space = space_of(target, layout=chance.choice(["nt", "nn", "tn", "tt"]), **options)
    [part] = [part for part in space.parts if part["implementation"] == ["portable"]]
    config = drawn(space, part, chance)
    estimate = portable_space.shared_bytes(space.problem, config, TARGETS[target])
    assert built(space, config).metadata.shared <= estimate, (space.problem, config)


def test_the_estimate_covers_the_padded_stages_that_gfx950_copies_into():
    space = space_of("gfx950")
    tile = {"block_m": 64, "block_n": 64, "block_k": 32, "num_stages": 2, "persistent": False, "store_chunks": 1}
    config = space.complete({"implementation": "portable", "split_k": 1} | tile)
    assert built(space, config).metadata.shared <= portable_space.shared_bytes(space.problem, config, TARGETS["gfx950"])


@pytest.mark.parametrize("implementation", ["portable", "hopper"])
def test_no_descriptor_is_inside_a_tuple_argument(implementation):
    """Triton 3.6 compiles that, but cannot launch it."""
    space = space_of("sm_90", epilogue="swiglu", bias=True, scale=True, residual=True)
    wanted = {"loads": "tma"} if implementation == "portable" else {"store": "tma"}
    types = built(space, {"implementation": implementation} | wanted).src.signature
    assert [name for name, kind in types.items() if "tensordesc" in str(kind)] == ["a", "b", "partner", "out"]
    assert [name for name, kind in types.items() if isinstance(kind, tuple) and "tensordesc" in str(kind)] == []
