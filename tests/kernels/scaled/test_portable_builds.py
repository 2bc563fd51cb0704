"""The portable scaled and grouped matmul compiled for each target, with no GPU."""

import re

import pytest
from support.cases.matmul_builds import built
from support.cases.scaled import large_space

from warptune.kernels.core.targets import TARGETS
from warptune.kernels.scaled.portable import configs
from warptune.tuner.compile import assembly_of

pytestmark = pytest.mark.compiles

SMALL = {"block_m": 32, "block_n": 32, "block_k": 64, "num_warps": 4}  # quick to build
WGMMA = SMALL | {"block_m": 64}
# The target, the format, other fields, the tile, and what the code must hold.
BUILDS = [
    ("sm_80", "fp8_block", {"layout": "nn"}, SMALL | {"split_k": 2}, [r"mma\.sync.*bf16", r"cp\.async\.cg"]),
    ("sm_80", "int4", {"zero_points": True}, SMALL | {"block_k": 128}, [r"mma\.sync.*bf16", r"cp\.async\.cg"]),
    ("sm_86", "float16", {"experts": 1}, SMALL, [r"mma\.sync.*\.f16"]),
    ("sm_89", "mxfp8", {"swizzled": False}, SMALL, [r"cvt\.rn\.f16x2\.e4m3x2", r"mma\.sync.*bf16"]),
    ("sm_90", "fp8_block", {"experts": 8}, WGMMA | {"block_k": 256}, [r"wgmma.*e4m3", r"cp\.async\.cg"]),
    ("sm_90", "nvfp4", {"experts": 8, "k": 4000}, WGMMA, [r"wgmma.*bf16", r"cp\.async\.cg"]),
    ("sm_100", "mxfp8", {"experts": 8}, {}, [r"tcgen05\.mma.*mxf8f6f4\.block_scale"]),
    ("sm_100", "nvfp4", {}, {}, [r"tcgen05\.mma.*mxf4nvf4\.block_scale"]),
    ("sm_103", "mxfp4", {}, {}, [r"tcgen05\.mma.*mxf4\S*\.block_scale"]),
    ("sm_120", "fp8_row", {"bias": True}, SMALL, [r"mma\.sync.*e4m3"]),
    ("gfx90a", "mxfp4", {}, SMALL, [r"v_mfma.*bf16"]),
    ("gfx942", "fp8_row", {"experts": 8}, SMALL, [r"v_mfma.*bf16"]),
    ("gfx942", "mxfp4_weights", {"a_dtype": "float16"}, SMALL | {"block_k": 128}, [r"v_mfma.*_f16"]),
    ("gfx950", "mxfp4", {"experts": 8}, SMALL | {"block_k": 256}, ["v_mfma_scale", "load_dwordx4"]),
    ("gfx950", "mxfp8", {"swizzled": False}, SMALL | {"block_m": 16, "block_k": 128}, ["v_mfma_scale"]),
    ("gfx1100", "nvfp4", {}, SMALL, [r"v_wmma.*bf16"]),
    ("gfx1201", "fp8_block", {}, SMALL, [r"v_wmma.*fp8_fp8"]),
]


def test_every_target_is_built():
    assert {target for target, *_ in BUILDS} == set(TARGETS)


@pytest.mark.parametrize(
    ("target", "name", "fields", "tile", "instructions"), BUILDS, ids=[" ".join(build[:2]) for build in BUILDS]
)
@pytest.mark.matrix(keep="sm_90|gfx950 mxfp4")
def test_it_uses_the_intended_instructions_within_its_shared_memory(target, name, fields, tile, instructions):
    space = large_space(target, name, **fields)
    config = space.complete({"implementation": "portable"} | tile)
    binary = built(space, config)
    assert [pattern for pattern in instructions if not re.search(pattern, assembly_of(binary))] == []
    assert binary.metadata.shared <= configs.shared_bytes(space.problem, config, TARGETS[target])


@pytest.mark.parametrize(("m", "n", "splits"), [(16, 4096, 8), (16, 16384, 2), (16, 65536, 1), (128, 4096, 1)])
def test_the_default_splits_k_where_few_programs_would_decode(m, n, splits):
    assert large_space("sm_90", "mxfp4", m=m, n=n).complete({})["split_k"] == splits


def test_the_address_of_an_output_past_two_to_the_31_elements_has_64_bits():
    space = large_space("sm_90", "bfloat16", experts=2, m=2**16 + 8, n=2**15, k=64)
    code = built(space, {"implementation": "portable"} | SMALL).asm["ttir"]
    *_, row_offsets, column_offsets = re.findall(r"tt\.addptr.*x(i\d+)>", code.partition("tt.store")[0])
    assert row_offsets == column_offsets == "i64"
