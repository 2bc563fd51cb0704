"""The stand-in for vLLM, installed for a test."""

import shutil
from pathlib import Path

import pytest

from warptune import Device
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.engines.vllm import installed, moe
from warptune.kernels.engines.vllm.config_files import FOLDER_VARIABLE, table_text

STAND_IN = Path(__file__).parents[1] / "kernels/stand_in_vllm"
H100 = Device(name="NVIDIA H100 80GB HBM3", target="sm_90", sm_count=132)
MIXTRAL = {"n": 7168, "k": 4096, "experts": 8, "top_k": 2}
MIXTRAL_FILE = "E=8,N=7168,device_name=NVIDIA_H100_80GB_HBM3.json"


def config(*values):
    names = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")
    return dict(zip(names, values, strict=True))


def mixtral(m, **changes):
    return parse_problem(moe.FusedMoe(), {"m": m, **MIXTRAL, **changes})


def write_table(folder, table, name=MIXTRAL_FILE):
    folder.mkdir(exist_ok=True)
    (folder / name).write_text(table_text(table))


def forget_vllm():
    for cached in (installed.amd_names, installed.definitions, installed.load_kernel, moe._default_rule):
        cached.cache_clear()


@pytest.fixture
def vllm(tmp_path, monkeypatch):
    """A copy that the test may change, which this process and its children find. Gives the package's folder."""
    site = shutil.copytree(STAND_IN, tmp_path / "site")
    monkeypatch.syspath_prepend(site)
    monkeypatch.setenv("PYTHONPATH", str(site), prepend=":")
    monkeypatch.delenv(FOLDER_VARIABLE, raising=False)
    forget_vllm()
    yield site / "vllm"
    forget_vllm()
