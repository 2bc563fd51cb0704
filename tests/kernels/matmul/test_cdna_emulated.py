"""The CDNA matmul's launcher and source, on the emulator."""

import mmap

import pytest
import torch
from support.emulator.cdna import Cdna
from support.emulator.launch import CPU, assert_within, emulating, small_device

from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.space import Space
from warptune.kernels.matmul import Matmul
from warptune.kernels.matmul.cdna import launch as cdna

pytestmark = pytest.mark.compiles

SMALL = {"block_m": 32, "block_n": 32, "block_k": 32, "warp_m": 32, "warp_n": 32, "split_k": 1, "group_m": 1}
RAGGED = {"m": 40, "n": 48, "k": 72}
RINGS = [("registers", 1), ("registers", 2), ("registers", 3), ("direct", 2), ("direct", 3), ("direct", 4)]


def _case(fields, loads="registers", stages=2, **config):
    return fields, SMALL | {"loads": loads, "num_stages": stages} | config


CASES = {
    # Fewer steps than stages, whole laps, and the longest rest of a lap.
    **{
        f"{loads}-{stages}-stages-{steps}-steps": _case({"m": 8, "n": 8, "k": 32 * steps - 8}, loads, stages)
        for loads, stages in RINGS
        for steps in (1, 2 * stages - 1, 2 * stages)
    },
    **{
        f"{loads}-{layout}": _case(RAGGED | {"layout": layout, "dtype": "float16"}, loads, persistent=True, group_m=4)
        for loads, layout in (("registers", "nt"), ("direct", "nn"), ("registers", "tn"), ("direct", "tt"))
    },
    **{
        f"unaligned-{layout}": _case({"m": 33, "n": 35, "k": 67, "layout": layout, "aligned": False})
        for layout in ("nt", "tn")
    },
    "short-vectors": _case({"m": 34, "n": 36, "k": 70, "layout": "nn"}),
    "one-element": _case({"m": 1, "n": 1, "k": 1}),
    "split": _case(RAGGED, "direct", 3, split_k=2, persistent=True),
    "empty-splits": _case({"m": 8, "n": 8, "k": 136}, split_k=4),
    "gated": _case(RAGGED | {"n": 80, "epilogue": "swiglu", "bias": True}, "direct", split_k=2, store_chunks=2),
    "gated-nn": _case(RAGGED | {"n": 74, "epilogue": "swiglu", "layout": "nn"}, stages=1),
    "fused": _case(RAGGED | {"epilogue": "gelu", "scale": True, "residual": True, "out_dtype": "float32"}),
    "past-32-bits": _case({"m": 40, "n": 8, "k": 40, "row_stride": 2**26}, block_m=16, warp_m=16),
}


@pytest.mark.parametrize("case", CASES)
def test_the_product_is_right_and_no_access_races_or_strays(case, monkeypatch):
    monkeypatch.setattr(cdna, "programs_per_cu", lambda *_: 1)  # so that a persistent program has several tiles
    kernel, device, (fields, changes) = Matmul(), small_device("gfx950", 1), map(dict, CASES[case])
    row_stride = fields.pop("row_stride", None)
    problem = parse_problem(kernel, fields)
    config = Space(kernel, problem, device).complete({"implementation": "cdna", "persistent": False} | changes)
    torch.manual_seed(0)
    a, *others = kernel.inputs(problem, CPU)
    if row_stride:  # only the pages that are touched take memory
        memory = torch.frombuffer(mmap.mmap(-1, 2 * row_stride * problem.m), dtype=a.dtype)
        a = memory.as_strided(a.shape, (row_stride, 1)).copy_(a)
    framed = torch.full((problem.m + 64, problem.width + 64), torch.nan, dtype=problem.output_dtype)
    out = framed[32:-32, 32:-32]
    with emulating(cdna, "cdna_matmul", Cdna, (), device):
        kernel.launch(problem, config, out, a, *others)
    assert_within(out, kernel.reference(problem, a, *others), kernel.tolerance(problem))
    assert (~framed.isnan()).sum() == out.numel(), "a store strays from the output"
