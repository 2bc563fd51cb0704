"""Other libraries' kernels as baselines. Stand-ins take the calls, as the libraries need a GPU."""

import sys
from pathlib import Path

import pytest
import torch

from warptune.kernels.attention import baselines as attention
from warptune.kernels.attention.tensors import Tensors as AttentionTensors
from warptune.kernels.core.baselines import rivals
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.registry import Registry
from warptune.kernels.matmul import baselines as matmul
from warptune.kernels.matmul.tensors import Tensors as MatmulTensors
from warptune.kernels.scaled.deep_gemm import deep_gemm
from warptune.kernels.scaled.tensors import Tensors as ScaledTensors

STAND_INS = Path(__file__).parents[2] / "support/kernels/stand_in_rivals"
HEADS = {"batch": 5, "heads": 4, "kv_heads": 2, "q_len": 1, "kv_len": 40, "head_dim": 32}
FLASH = ["FlashAttention-2", "FlashAttention-3"]


@pytest.fixture
def installed(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(STAND_INS)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    for module in "rival", *(file.stem for file in STAND_INS.glob("*.py")):
        sys.modules.pop(module, None)


def rivals_of(name, fields):
    kernel = Registry().get(name)
    problem = parse_problem(kernel, fields)
    inputs, out = kernel.inputs(problem, torch.device("cpu")), kernel.output(problem, torch.device("meta"))
    if name == "attention":
        found = attention.flash_attention(problem, AttentionTensors(out, None, *inputs))
    elif name == "matmul":
        found = matmul.deep_gemm(problem, MatmulTensors(out, *inputs))
    else:
        found = deep_gemm(problem, ScaledTensors(out, *inputs))
    return found, kernel.reference(problem, *inputs)


@pytest.mark.parametrize(
    ("name", "fields", "names"),
    [
        ("matmul", {"m": 7, "n": 24, "k": 40}, ["DeepGEMM"]),
        ("matmul", {"m": 8, "n": 24, "k": 40, "layout": "tn", "out_dtype": "float32"}, ["DeepGEMM"]),
        ("matmul", {"m": 7, "n": 24, "k": 40, "bias": True}, []),
        ("scaled_matmul", {"m": 7, "n": 136, "k": 384}, ["DeepGEMM"]),
        ("scaled_matmul", {"m": 7, "n": 256, "k": 256, "layout": "nn"}, ["DeepGEMM"]),
        ("scaled_matmul", {"m": 7, "n": 136, "k": 384, "format": "fp8_row"}, []),
        ("grouped_matmul", {"experts": 9, "m": 5, "n": 16, "k": 32}, ["DeepGEMM"]),
        ("grouped_matmul", {"experts": 3, "m": 500, "n": 136, "k": 256, "format": "fp8_block"}, ["DeepGEMM"]),
        ("attention", HEADS | {"q_len": 9, "causal": True, "window": 3}, FLASH),
        ("attention", HEADS | {"q_len": 50, "window": 4, "layout": "bshd"}, FLASH),
        ("attention", HEADS | {"page_size": 16}, FLASH),
        ("attention", HEADS | {"page_size": 16, "lengths": True}, FLASH),
    ],
)
def test_a_rival_solves_the_same_problem(installed, name, fields, names):
    found, expected = rivals_of(name, fields)
    assert list(found) == names
    kept = slice(3) if fields.get("lengths") else slice(None)  # The fourth sequence has no query.
    for call in found.values():
        torch.testing.assert_close(call()[kept].float(), expected[kept], atol=0.02, rtol=0.02)


def test_queries_of_different_lengths_are_refused_with_the_reason(installed):
    with pytest.raises(ValueError, match="packed end to end"):
        rivals_of("attention", HEADS | {"q_len": 2, "lengths": True})[0]["FlashAttention-3"]()


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("raise ImportError('undefined symbol')", "undefined symbol"),
        ("def run(): raise RuntimeError('only sm_100')", "only sm_100"),
        ("import torch\ndef run(): return torch.zeros(4)", "wrong output"),
        ("import torch\ndef run(): return torch.full([4], torch.nan)", "wrong output"),
    ],
)
def test_a_broken_rival_fails_only_once_it_is_called(installed, source, reason):
    (installed / "rival.py").write_text(source)
    found = rivals({"rival": "Rival"}, lambda library: library.run, lambda: torch.ones(4))
    with pytest.raises(Exception, match=reason):
        found["Rival"]()


def test_what_is_not_installed_is_no_rival(installed):
    (installed / "rival").mkdir()
    assert rivals({"rival": "A bare folder", "no_such_rival": "Absent"}, print, print) == {}
