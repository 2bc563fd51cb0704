"""The adapters for vLLM's kernels, on a stand-in for vLLM."""

import sys
from contextlib import closing

import pytest
import torch
from support.cases.vllm import H100, config, forget_vllm, mixtral, vllm, write_table  # noqa: F401

from warptune import InvalidInput
from warptune.kernels.core.coverage import covering_configs
from warptune.kernels.core.describe import describe
from warptune.kernels.core.fingerprint import code_digest, fingerprint
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.space import Space
from warptune.kernels.core.targets import INTERPRETER_DEVICE, nominal_device
from warptune.kernels.engines.vllm import installed
from warptune.kernels.engines.vllm.config_files import BATCH_SIZES, FOLDER_VARIABLE
from warptune.kernels.engines.vllm.dense import BlockFp8Matmul
from warptune.kernels.engines.vllm.moe import FusedMoe
from warptune.kernels.engines.vllm.moe_launch import assign, random_routing
from warptune.tuner.compile import dry_run
from warptune.tuner.process.worker import Worker
from warptune.tuner.selftest import verified
from warptune.tuner.task import Task

pytestmark = pytest.mark.usefixtures("vllm")
MOE, DENSE = FusedMoe(), BlockFp8Matmul()


def edit(file, old, new):
    path = installed.package_folder() / file
    path.write_text(path.read_text().replace(old, new))


def selftest_tasks(**options):
    return [Task(kernel=k.name, problem=problem, **options) for k in (MOE, DENSE) for problem in k.suites()["selftest"]]


def test_both_kernels_verify_in_a_worker():
    tasks = selftest_tasks(mode="bench", configs=[config(16, 128, 64, 1, 4, 2)])
    with closing(Worker()) as worker:
        trials = [trial for task in tasks for trial in verified(worker, task)]
    assert [(trial.status, trial.detail) for trial in trials] == [("ok", None)] * len(tasks)


@pytest.mark.gpu
def test_on_a_gpu_the_winners_race_vllms_config():
    with closing(Worker()) as worker:
        for task in selftest_tasks(trials=3):
            *trials, result = worker.run(task)
            assert [trial.detail for trial in trials if trial.status != "ok"] == []
            assert list(result.baselines) == ["vllm_default"]


@pytest.mark.compiles
def test_a_dry_run_builds_both_products_as_the_gpu_would_launch_them():
    small = config(16, 64, 64, 1, 4, 2)
    gate_up, down = dry_run(MOE, mixtral(256, format="fp8_block"), small, H100)
    assert gate_up.hash != down.hash
    assert all("cp.async.bulk.tensor" in binary.asm["ptx"] for binary in (gate_up, down))
    assert dry_run(MOE, mixtral(4096, format="fp8_block"), small, H100) == [gate_up, down]
    [dense] = dry_run(DENSE, parse_problem(DENSE, {"m": 16, "n": 256, "k": 256}), small, H100)
    assert "mma" in dense.asm["ptx"]


@pytest.mark.parametrize(("tokens", "experts", "top_k", "block"), [(50, 4, 2, 16), (3, 16, 2, 32), (16, 2, 2, 16)])
def test_each_slot_lies_once_in_a_block_of_its_expert(tokens, experts, top_k, block):
    chosen, _ = random_routing(tokens, experts, top_k, torch.device("cpu"))
    assert all(len(set(row)) == top_k for row in chosen.tolist())
    slots, expert_of_block, padded_rows = assign(chosen, experts, block)
    places = (slots < chosen.numel()).nonzero()[:, 0]
    assert sorted(slots[places].tolist()) == list(range(chosen.numel()))
    assert torch.equal(expert_of_block[places // block], chosen.view(-1)[slots[places]])
    assert padded_rows.item() == block * len((places // block).unique()) <= len(slots)


def test_the_default_is_what_vllm_would_use_now(tmp_path, monkeypatch):
    assert MOE.default(mixtral(24), H100) == config(32, 64, 32, 1, 4, 3)
    assert MOE.default(mixtral(24), nominal_device("gfx942")) == config(32, 64, 32, 1, 4, 2)
    first, second, own = config(16, 32, 64, 1, 4, 4), config(64, 32, 64, 1, 4, 4), config(32, 32, 32, 8, 2, 2)
    write_table(MOE.shipped_folder(), {16: first, 32: second})
    assert [MOE.default(mixtral(m), H100) for m in (1, 24, 25)] == [first, first, second]
    write_table(tmp_path, {1: own})
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    assert list(MOE.vllm_configs(mixtral(24), H100)) == ["vllm_folder", "vllm_shipped", "vllm_default"]
    assert MOE.default(mixtral(24), H100) == own


def test_a_config_of_vllms_outside_the_space_is_raced_as_it_is_and_searched_from_the_nearest():
    odd = config(8, 64, 256, 128, 4, 3) | {"num_ctas": 1}
    problem = mixtral(1, format="fp8_block")
    write_table(MOE.shipped_folder(), {1: odd}, MOE.file_name(problem, H100))
    assert MOE.vllm_configs(problem, H100)["vllm_shipped"] == odd
    assert MOE.default(problem, H100) == config(16, 64, 128, 64, 4, 3)


@pytest.mark.parametrize("number_format", ["bf16", "fp8_block"])
def test_every_batch_size_has_starts_that_the_search_would_not_pass_over(number_format):
    for m in BATCH_SIZES:
        space = Space(MOE, mixtral(m, format=number_format), H100)
        assert sum(not space.rejects(start) and not space.skips(start) for start in space.starts) >= 3


@pytest.mark.parametrize(("n", "block"), [(768, 128), (192, 64), (96, 32)])
def test_experts_cut_through_their_fp8_blocks_take_vllms_smaller_ones(n, block):
    problem = mixtral(1, n=n, format="fp8_block")
    assert MOE.file_name(problem, H100).endswith(f",block_shape=[{block},{block}].json")
    assert MOE.default(problem, H100)["BLOCK_SIZE_K"] == max(MOE.space(problem, H100)["BLOCK_SIZE_K"]) == block
    assert MOE.inputs(problem, torch.device("meta"))[-1].shape == (8, 4096 // block, n // block)


def test_no_build_is_spent_on_grouping_where_each_expert_has_one_block():
    plain, grouped = (config(16, 64, 128, group, 4, 4) for group in (1, 16))
    assert [MOE.skips(mixtral(16), each, H100) for each in (plain, grouped)] == [False, True]
    assert not MOE.skips(mixtral(64), grouped, H100)


@pytest.mark.parametrize(
    ("number_format", "device", "tried", "reason"),
    [
        ("bf16", H100, config(256, 256, 256, 1, 8, 2), "shared memory"),
        ("bf16", INTERPRETER_DEVICE, config(16, 32, 32, 1, 4, 2), "float16"),
        ("fp8_block", nominal_device("sm_80"), config(16, 32, 32, 1, 4, 2), "no matrix units"),
        ("fp8_block", H100, config(16, 32, 256, 1, 4, 2), "BLOCK_SIZE_K cannot be"),
    ],
)
def test_an_illegal_config_has_a_reason(number_format, device, tried, reason):
    assert reason in Space(MOE, mixtral(1, format=number_format), device).rejects(tried)


@pytest.mark.parametrize("kernel", [MOE, DENSE])
def test_results_stay_fresh_under_another_python_executable(kernel, monkeypatch):
    code = tuple(kernel.code(None, {}))
    before = code_digest(kernel, code)
    monkeypatch.setattr(sys, "executable", "/elsewhere/bin/python3")
    assert code_digest(kernel, code) == before


def test_results_go_stale_with_vllms_kernel():
    before = fingerprint(MOE, mixtral(1), {})
    edit(MOE.file, "index * SIZE +", "SIZE * index +")
    forget_vllm()
    assert fingerprint(MOE, mixtral(1), {}) != before


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("a_desc,", "bias_scale,", r"other arguments \(bias_scale is new, a_desc is missing\)"),
        ("N, K, EM", "K, N, EM", "their order differs"),
        ("def fused_moe_kernel", "def moe_kernel", "has no fused_moe_kernel"),
        ("current_platform.is_rocm()", "current_platform.is_new()", "get_default_config failed"),
    ],
)
def test_another_vllm_is_refused_with_the_versions_tried(old, new, message):
    edit(MOE.file, old, new)
    with pytest.raises(InvalidInput, match=rf"{message}.*tried with vLLM 0\.35"):
        Space(MOE, mixtral(1), H100).default()


def test_without_vllm_the_kernels_are_described_and_selftest_passes_them_over(monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    space = Space(MOE, mixtral(1), H100)
    assert describe(MOE, detail=True).spaces
    assert covering_configs(space, every_value=True) == []
    with pytest.raises(InvalidInput, match=r"vLLM is not installed.*tried with vLLM 0\.35"):
        space.default()


@pytest.mark.parametrize("text", ['{"one": 1}', '{"1": {}}', '{"1": {"BLOCK_SIZE_M": "16"}}'])
def test_a_broken_config_file_is_named(text):
    MOE.shipped_folder().mkdir()
    (MOE.shipped_folder() / MOE.file_name(mixtral(1), H100)).write_text(text)
    with pytest.raises(InvalidInput, match=r"E=8,N=7168.* is no config file"):
        MOE.default(mixtral(1), H100)
