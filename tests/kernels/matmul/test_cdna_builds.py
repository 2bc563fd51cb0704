"""The CDNA matmul compiled for gfx942 and gfx950, with no GPU."""

import random
import re

import pytest
import torch
from support.cases.matmul_builds import built, drawn, space_of

from warptune.kernels.core.launching import standing_in_for
from warptune.kernels.matmul.cdna import configs as cdna_budget
from warptune.tuner.compile import assembly_of, resources_of

pytestmark = pytest.mark.compiles

TARGETS = ["gfx942", "gfx950"]
CDNA = {"implementation": "cdna"}
SMALL = CDNA | {"block_m": 64, "block_n": 64, "block_k": 32, "warp_m": 32, "warp_n": 32, "num_stages": 2, "split_k": 1}


def checked(space, config):
    """The build, whose LDS the estimate must bound."""
    config = space.complete(config)
    binary = built(space, config)
    assert binary.metadata.shared <= cdna_budget.shared_bytes(space.problem, config), config
    return binary


def instructions(binary, *prefixes):
    return set(re.findall(rf"^\s+((?:{'|'.join(prefixes)})\w*)", assembly_of(binary), re.MULTILINE))


def main_loop(binary):
    """The instructions of the first block that multiplies and branches back to its own start."""
    for label, block in re.findall(r"^(\.LBB\w+):(.*?)(?=^\.LBB|\Z)", assembly_of(binary), re.MULTILINE | re.DOTALL):
        body = re.match(rf"(.*?)s_cbranch_\w+ {re.escape(label)}\n", block, re.DOTALL)
        if body and "v_mfma" in body[1]:
            return [line.split(";")[0].strip() for line in body[1].splitlines()]
    raise AssertionError("there is no main loop")


def barriers(loop):
    """For each barrier of the second lap: how many global loads, and how many LDS accesses, may be under way."""
    found, loads, accesses = [], 0, 0
    for line in loop * 2:
        loads += line.startswith("buffer_load")
        accesses += line.startswith(("ds_read", "ds_write"))
        loads = min([loads, *map(int, re.findall(r"vmcnt\((\d+)\)", line))])
        accesses = min([accesses, *map(int, re.findall(r"lgkmcnt\((\d+)\)", line))])
        if line == "s_barrier":
            found.append((loads, accesses))
    return found[len(found) // 2 :]


@pytest.mark.parametrize("stages", [2, 4])
def test_direct_loads_wait_for_the_oldest_stage_alone(stages):
    binary = checked(space_of("gfx950"), SMALL | {"loads": "direct", "num_stages": stages})
    loop = main_loop(binary)
    loads = [line for line in loop if line.startswith("buffer_load")]
    assert len(loads) == 2 * stages
    assert all(line.startswith("buffer_load_dwordx4") and line.endswith(" lds") for line in loads)
    assert barriers(loop) == [(2 * (stages - 2), 0)] * stages
    assert instructions(binary, "ds_read", "ds_write", "v_mfma") == {"ds_read_b128", "v_mfma_f32_16x16x32_bf16"}


@pytest.mark.parametrize(("stages", "barriers_in_a_step"), [(1, 2), (2, 1)])
def test_loads_through_registers_stay_in_flight_across_a_barrier(stages, barriers_in_a_step):
    binary = checked(space_of("gfx942"), SMALL | {"num_stages": stages})
    loop = main_loop(binary)
    laps = sum(line.startswith("buffer_load") for line in loop) // (2 * stages)  # the compiler may unroll it
    found = barriers(loop)
    assert [accesses for _, accesses in found] == [0] * laps * stages * barriers_in_a_step
    assert max(loads for loads, _ in found) >= 2
    used = instructions(binary, "buffer_load", "ds_", "v_mfma")
    assert used == {"buffer_load_dwordx4", "ds_write_b128", "ds_read_b128", "v_mfma_f32_16x16x16_bf16"}


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("gfx942", {"buffer_load_dwordx4", "ds_read_b128", "v_mfma_f32_32x32x8_f16"}),
        ("gfx950", {"buffer_load_dwordx4", "ds_read_b64_tr_b16", "v_mfma_f32_32x32x16_f16"}),
    ],
)
def test_transposed_operands_are_read_in_wide_pieces(target, expected):
    binary = checked(space_of(target, layout="tn", dtype="float16"), SMALL | {"matrix_instr_nonkdim": 32})
    assert instructions(binary, "buffer_load", "ds_read", "v_mfma") == expected


@pytest.mark.parametrize(
    ("fields", "load_bytes", "expected"),
    [
        ({}, 8, {"buffer_load_dwordx2"}),
        ({"layout": "nn", "k": 4098}, 16, {"buffer_load_dword", "buffer_load_dwordx4"}),
        ({"m": 64, "n": 64, "aligned": False}, 16, {"buffer_load_ushort"}),
    ],
)
def test_a_load_is_as_wide_as_asked_for_and_as_its_operand_allows(fields, load_bytes, expected):
    binary = checked(space_of("gfx942", **fields), SMALL | {"load_bytes": load_bytes, "num_stages": 1})
    assert instructions(binary, "buffer_load") == expected


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("fields", [{}, {"m": 16, "epilogue": "swiglu"}])
@pytest.mark.matrix(keep="fields1-gfx950")
def test_the_first_start_does_not_spill(target, fields):
    space = space_of(target, **fields)
    start = next(config for config in space.starts if config["implementation"] == "cdna")
    assert resources_of([checked(space, start)]).spills == 0


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.matrix
def test_a_random_config_builds(target):
    space = space_of(target, m=200, n=1000, layout="tt", residual=True, bias=True, epilogue="gelu")
    [part] = [part for part in space.parts if part["implementation"] == ["cdna"]]
    small = part | {"warp_m": [16, 32], "warp_n": [16, 32], "block_k": [32, 64]}  # large ones take long to build
    assert instructions(checked(space, drawn(space, small, random.Random(target))), "v_mfma")


@pytest.mark.parametrize("target", TARGETS)
def test_it_is_never_the_default_but_every_suite_problem_has_starts(target):
    kernel = space_of(target).kernel
    assert kernel.run_on_hardware("cdna", target) is False
    for fields in kernel.suites()["irregular"] + kernel.suites()["selftest"]:
        space = space_of(target, **fields)
        assert space.default()["implementation"] != "cdna"
        starts = [config for config in space.starts if config["implementation"] == "cdna"]
        assert bool(starts) == (space.problem.element_bytes == 2), fields
        assert not any(map(space.rejects, starts))


@pytest.mark.parametrize(
    ("fields", "changes", "reason"),
    [
        ({"dtype": "float32"}, {}, "bfloat16 and float16"),
        ({"k": 4100}, {}, "multiples of 16 bytes"),
        ({"aligned": False}, {}, "aligned rows"),
        ({"k": 2**24}, {}, "2 GiB"),
        ({}, {"num_stages": 1}, "one stage to fill"),
        ({}, {"warp_m": 16}, "16 bytes for every lane"),
        ({}, {"warp_m": 128}, "warp tiles"),
        ({}, {"store_chunks": 4}, "store chunk"),
        ({}, {"block_k": 256, "num_stages": 3}, "shared memory"),
    ],
)
def test_an_illegal_config_is_given_its_reason(fields, changes, reason):
    legal = space_of("gfx950").complete(SMALL | {"loads": "direct"})
    assert reason in space_of("gfx950", **fields).rejects(legal | changes)


def test_a_view_whose_tile_is_out_of_a_buffers_reach_is_refused():
    space, meta = space_of("gfx942"), torch.device("meta")
    a, *others = space.kernel.inputs(space.problem, meta)
    far = torch.empty_strided(a.shape, (2**25, 1), dtype=a.dtype, device=meta)
    with standing_in_for(space.device), pytest.raises(ValueError, match="a tile of A spans over 2 GiB"):
        space.kernel.launch(
            space.problem, space.complete(SMALL), space.kernel.output(space.problem, meta), far, *others
        )
