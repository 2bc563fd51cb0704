"""The portable attention compiled for each target, with no GPU."""

import re

import pytest
from support.cases.attention import case

from warptune.kernels.attention.portable import configs as portable_starts
from warptune.kernels.attention.portable import tiling
from warptune.kernels.core.targets import TARGETS, nominal_device
from warptune.tuner.compile import assembly_of, dry_run, resources_of

pytestmark = pytest.mark.compiles

DECODE = {"heads": 32, "kv_heads": 8, "q_len": 1, "kv_len": 4096}
PREFILL = {"batch": 4, "heads": 32, "q_len": 4096, "kv_len": 4096, "causal": True}
WIDE = PREFILL | {"head_dim": 512}
LATENT = DECODE | {"heads": 16, "kv_heads": 1, "head_dim": 576, "v_head_dim": 512, "latent": True}
FP8, RAGGED = {"kv_dtype": "float8_e4m3fn"}, {"batch": 64, "lengths": True, "left_padding": True}
SMALL = {"block_m": 32, "block_n": 32, "num_warps": 2}  # quick to build
LAST, SWAP = {"merge": "last"}, {"swap": True}
# The target, the problem, how the config differs from the default, and what the code must hold.
BUILDS = [
    ("sm_80", PREFILL | {"window": 512}, SMALL, [r"mma\.sync.*bf16", r"cp\.async\.cg"]),
    ("sm_86", WIDE, {}, [r"mma\.sync.*bf16", r"cp\.async\.cg"]),
    ("sm_89", DECODE | {"dtype": "float16"}, LAST, [r"mma\.sync.*\.f16", r"atom.*acq_rel"]),
    ("sm_90", DECODE | {"page_size": 16, "lengths": True}, {"merge": "kernel"}, [r"cp\.async\.cg", "griddepcontrol"]),
    ("sm_90", DECODE | {"page_size": 64}, LAST | SWAP | {"loads": "tma"}, ["wgmma", r"cp\.async\.bulk\.tensor\.4d"]),
    ("sm_100", PREFILL, {"block_m": 64, "num_warps": 4}, [r"tcgen05\.mma", r"cp\.async\.bulk\.tensor\.4d"]),
    ("sm_103", DECODE, LAST | SWAP, [r"tcgen05\.mma"]),
    (
        "sm_120",
        PREFILL | {"head_dim": 80},
        SMALL | {"num_warps": 4},
        [r"mma\.sync.*bf16", r"cp\.async\.bulk\.tensor\.4d"],
    ),
    ("gfx90a", PREFILL, SMALL, [r"v_mfma.*bf16", "load_dwordx4"]),
    ("gfx942", WIDE, {}, [r"v_mfma.*bf16", "load_dwordx4"]),
    ("gfx950", DECODE | {"page_size": 16}, LAST, [r"v_mfma.*bf16", "dwordx4"]),
    ("gfx1100", WIDE, {}, [r"v_wmma_f32_16x16x16_bf16", "load_b128"]),
    ("sm_80", DECODE | FP8 | RAGGED, {}, [r"mma\.sync.*\.f16", "lop3", r"atom.*acq_rel"]),
    ("sm_90", DECODE | FP8, {}, [r"cvt\.rn\.f16x2\.e4m3x2", r"ldmatrix.*trans"]),
    ("sm_86", LATENT, {}, [r"mma\.sync.*bf16"]),
    ("gfx942", LATENT | FP8 | {"packed": True, "softcap": 30.0, "sinks": True}, {}, [r"v_mfma.*f16"]),
    ("gfx1201", WIDE | {"dtype": "float16"}, SWAP, [r"v_wmma_f32_16x16x16_f16", "load_b128"]),
    # Many narrow strips, which nearly fill tensor memory.
    ("sm_100", PREFILL | {"head_dim": 224}, {}, [r"tcgen05\.mma"]),
    ("sm_103", PREFILL | FP8 | {"head_dim": 160}, {}, [r"tcgen05\.mma"]),
]


def built(target, fields, changes):
    space = case(**fields).space(nominal_device(target))
    config = space.complete(next(portable_starts.starts(space.problem, space.device)) | changes)
    return space.problem, config, dry_run(space.kernel, space.problem, config, space.device)


def test_every_target_is_built():
    assert {target for target, *_ in BUILDS} == set(TARGETS)


@pytest.mark.parametrize(("target", "fields", "changes", "instructions"), BUILDS, ids=[build[0] for build in BUILDS])
@pytest.mark.matrix(keep="sm_90|gfx90a")
def test_it_uses_the_intended_instructions_within_its_memory(target, fields, changes, instructions):
    problem, config, binaries = built(target, fields, changes)
    assert [pattern for pattern in instructions if not re.search(pattern, assembly_of(binaries[0]))] == []
    assert binaries[0].metadata.shared <= tiling.shared_bytes(problem, config, TARGETS[target])
    if problem.head_dim == 512:  # where registers are short. Elsewhere ptxas may trade a few bytes for occupancy
        assert resources_of(binaries).spills == 0


def test_a_latent_cache_is_copied_once():
    _, config, [attention, _] = built("sm_86", LATENT, {})
    copies = attention.asm["ttgir"].count("async_copy_global_to_local")
    assert copies == config["num_stages"] * 576 // config["block_d"]  # those before the loop, and its own


def test_a_paged_cache_is_pipelined_as_deeply_as_a_contiguous_one():
    _, config, [attention, merge] = built(*BUILDS[3][:3])
    assert "ld.global.v4" not in assembly_of(attention)  # Q is copied with K, so nothing waits for it alone
    buffers = re.findall(r"local_alloc : \(\) -> !ttg.memdesc<(\d+)x128x64xbf16", attention.asm["ttgir"])
    assert buffers == [str(config["num_stages"] - 1)] * 2
    assert "griddepcontrol.wait" in assembly_of(merge)
