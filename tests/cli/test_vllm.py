"""`tune --engine vllm` and `export --format vllm`, on a stand-in for vLLM."""

import json
import sys
from pathlib import Path

import pytest
from support.cases.stored import result_for
from support.cases.vllm import H100, MIXTRAL_FILE, config, mixtral, vllm, write_table  # noqa: F401
from triton import __version__ as triton_version

from warptune import InvalidInput, WarptuneError
from warptune.cli._engines import ENGINES
from warptune.cli._problems.model import plan_model
from warptune.cli.export import export
from warptune.cli.tune import tune
from warptune.kernels.core.fingerprint import fingerprint
from warptune.kernels.core.problems import parse_problem, problem_fields
from warptune.kernels.core.targets import INTERPRETER_DEVICE
from warptune.kernels.engines.engine import Engine, Export, ExportedFile
from warptune.kernels.engines.vllm.config_files import BATCH_SIZES, FOLDER_VARIABLE, read_table
from warptune.kernels.engines.vllm.export import ADAPTERS, config_files
from warptune.kernels.models.workload import LayerPlan
from warptune.service.operations import Operations

pytestmark = pytest.mark.usefixtures("vllm")
EXAMPLES = Path(__file__).parents[2] / "examples"
MOE, DENSE = ADAPTERS.values()
OURS, THEIRS = config(64, 128, 64, 16, 4, 4), config(16, 32, 64, 1, 4, 5)
H200 = H100.model_copy(update={"name": "NVIDIA H200 NVL"})
FP8 = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}


def won(problem, kernel=MOE, device=H100, **changes):
    """Ours took 10 µs."""
    fields = {"triton": triton_version, "baselines": {"vllm_default": 12.0}, "source": "tuned"} | changes
    digest = fingerprint(kernel, problem, OURS)
    return result_for(problem_fields(problem), OURS, kernel=kernel.name, device=device, fingerprint=digest, **fields)


def model_file(folder, example, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads((EXAMPLES / f"{example}.json").read_text()) | changes))
    return path


def plan_of(path, tp=1, ep=1):
    return plan_model(path, tp, ep, None, None, "vllm")


def test_a_model_is_tuned_at_vllms_batch_sizes():
    [(kernel, problems)] = plan_of(EXAMPLES / "mixtral-8x7b.json", tp=2).problems.items()
    assert (kernel, len(problems)) == (MOE.name, 18)
    assert [parse_problem(MOE, problem) for problem in problems] == [mixtral(m) for m in BATCH_SIZES]


def test_a_model_in_block_fp8_also_has_its_linear_layers_tuned(tmp_path):
    problems = plan_of(model_file(tmp_path, "qwen3-30b-a3b", **FP8)).problems
    assert {(each["experts"], each["n"], each["format"]) for each in problems[MOE.name]} == {(128, 768, "fp8_block")}
    assert {(each["n"], each["k"]) for each in problems[DENSE.name]} == {(5120, 2048), (2048, 4096)}


@pytest.mark.parametrize(
    ("changes", "ep", "reason"),
    [
        ({}, 2, "expert parallelism"),
        ({"quantization_config": {"quant_method": "awq", "bits": 4}}, 1, "int4"),
        ({"quantization_config": FP8["quantization_config"] | {"ignore": ["w2"]}}, 1, "quantised differently"),
        ({"intermediate_size": 48, **FP8}, 1, "no whole number of FP8 blocks"),
    ],
)
def test_experts_that_no_adapter_covers_are_skipped_with_the_reason(tmp_path, changes, ep, reason):
    plan = plan_of(model_file(tmp_path, "mixtral-8x7b", **changes), ep=ep)
    assert MOE.name not in plan.problems
    assert reason in next(entry.skipped for entry in plan.entries if entry.layer.endswith("experts"))


WEIGHTS = {"num_bits": 8, "type": "float", "block_structure": [128, 128]}
GROUP = {"targets": ["Linear"], "weights": WEIGHTS, "input_activations": {"num_bits": 8, "type": "float"}}
COMPRESSED = {
    "quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"0": GROUP}, "ignore": ["lm_head"]}
}


@pytest.mark.parametrize(
    ("example", "changes", "layer"),
    [
        ("qwen3-30b-a3b", COMPRESSED, "mlp.experts has a share of 192"),
        ("llama-3-8b", COMPRESSED | {"intermediate_size": 768}, "mlp.gate_up_proj has a share of 192"),
        ("llama-3-8b", FP8 | {"intermediate_size": 768}, "mlp.down_proj has a share of 192"),
        ("llama-3-8b", COMPRESSED | {"head_dim": 64, "num_key_value_heads": 4}, "qkv_proj has a share of 64"),
    ],
)
def test_a_checkpoint_that_vllm_would_not_load_is_refused(tmp_path, example, changes, layer):
    model = model_file(tmp_path, example, **changes)
    assert DENSE.name in plan_of(model, tp=2).problems
    with pytest.raises(InvalidInput, match=f"vLLM refuses to load .*--tp 4: .*{layer}"):
        plan_of(model, tp=4)


def test_the_experts_of_an_fp8_checkpoint_may_be_cut(tmp_path):
    assert plan_of(model_file(tmp_path, "qwen3-30b-a3b", **FP8), tp=4).problems[MOE.name][0]["n"] == 192


@pytest.mark.parametrize(
    ("name", "pci_id", "label"),
    [
        ("AMD Instinct MI300X VF", 0x74B5, "AMD_Instinct_MI300X"),
        ("AMD Instinct MI300X VF", None, "AMD_Instinct_MI300X"),
        ("AMD Radeon Graphics", 0x74B5, "AMD_Instinct_MI300X"),
        ("Radeon RX 7900 XT", 0x744C, "AMD_Radeon_RX7900XTX"),
        ("AMD Instinct MI355X VF", 0x75B3, "AMD_Instinct_MI355X_VF"),
    ],
)
def test_an_amd_cards_files_have_the_name_that_vllm_gives_it(name, pci_id, label):
    device = H100.model_copy(update={"name": name, "target": "gfx942", "pci_id": pci_id})
    [file] = config_files([won(mixtral(16), device=device)])
    assert file.name == f"E=8,N=7168,device_name={label}.json"
    assert f"device_name={label}," in DENSE.file_name(parse_problem(DENSE, {"m": 1, "n": 128, "k": 128}), device)


def test_a_model_from_transformers_has_its_experts_and_linear_layers(tmp_path):
    text = {"model_type": "llama4_text", "num_hidden_layers": 1}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama4", "text_config": text} | FP8))
    problems = plan_of(tmp_path, tp=2).problems
    assert problems[MOE.name][0] == {"m": 1, "n": 4096, "k": 5120, "experts": 16, "top_k": 1, "format": "fp8_block"}
    expected = {(3584, 5120), (5120, 2560), (8192, 5120), (5120, 4096)}
    assert {(each["n"], each["k"]) for each in problems[DENSE.name]} == expected


def test_a_missing_vllm_is_named_before_any_other_fault(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "vllm", None)
    monkeypatch.delenv("WARPTUNE_SERVER", raising=False)
    with pytest.raises(InvalidInput, match="vLLM is not installed"):
        tune(model="./nowhere", engine="vllm", tokens="0", context=5)
    tune(model=str(EXAMPLES / "mixtral-8x7b.json"), engine="vllm", dry_run=True)
    said = capsys.readouterr()
    assert "vLLM is not installed" in said.err
    assert MOE.name in said.out


def test_an_engine_needs_a_model():
    with pytest.raises(InvalidInput, match="--engine needs --model"):
        tune("matmul", engine="vllm")


def test_tune_runs_the_engines_kernel(tmp_path):
    model = model_file(tmp_path, "mixtral-8x7b", dtype="float16", hidden_size=32, intermediate_size=32)
    tune(model=model, engine="vllm", tokens="1", trials=1, db=(db := f"sqlite:///{tmp_path}/own.db"))
    with Operations(db) as stored:
        assert [(result.kernel, result.problem["m"]) for result in stored.results()] == [(MOE.name, 1)]


def test_export_writes_the_files_that_vllm_looks_for_and_says_where_they_go(tmp_path, capsys):
    dense = parse_problem(DENSE, {"m": 16, "n": 1536, "k": 7168})
    results = [won(mixtral(16)), won(mixtral(16, format="fp8_block"), device=H200), won(dense, DENSE, H200)]
    with Operations(db := f"sqlite:///{tmp_path}/own.db") as stored:
        for result in results:
            stored.publish(result)
    export("vllm", folder=tmp_path / "out", db=db)
    said = capsys.readouterr().out
    files = sorted((tmp_path / "out").iterdir())
    assert [file.name for file in files] == [
        MIXTRAL_FILE,
        "E=8,N=7168,device_name=NVIDIA_H200,dtype=fp8_w8a8,block_shape=[128,128].json",
        "N=1536,K=7168,device_name=NVIDIA_H200_NVL,dtype=fp8_w8a8,block_shape=[128,128].json",
    ]
    for table in (json.loads(file.read_text()) for file in files):
        assert list(table) == list(map(str, BATCH_SIZES))
        assert [size for size, entry in table.items() if entry == OURS] == ["16"]
        assert all(entry.keys() == OURS.keys() for entry in table.values())
    assert f"{FOLDER_VARIABLE}={tmp_path}/out vllm serve" in said
    assert f"N=*.json {DENSE.shipped_folder()}" in said


class OtherEngine(Engine):
    def plan(self, model, tokens):
        return [LayerPlan(model.model_type, 1, "matmul", [{"m": m, "n": 8, "k": 8} for m in tokens])]

    def export(self, results, folder):
        return Export([ExportedFile("other.txt", str(len(results)), "none")], [f"Serve with {folder.name}"])


def test_another_engine_needs_only_its_row_in_the_table(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(ENGINES, "other", f"{__name__}:OtherEngine")
    tune(model=EXAMPLES / "mixtral-8x7b.json", engine="other", tokens="3,5", dry_run=True)
    assert "m=3,5 n=8 k=8" in capsys.readouterr().out
    export("other", folder=tmp_path / "out", db=f"sqlite:///{tmp_path}/own.db")
    assert (tmp_path / "out/other.txt").read_text() == "0"
    assert "Serve with out" in capsys.readouterr().out


def test_an_unknown_engine_or_format_is_refused_with_the_closest():
    with pytest.raises(InvalidInput, match="Did you mean 'vllm'"):
        tune(model=EXAMPLES / "mixtral-8x7b.json", engine="vlm", dry_run=True)
    with pytest.raises(InvalidInput, match="Did you mean 'jsonl'"):
        export("json")


def test_export_needs_a_folder():
    with pytest.raises(InvalidInput, match="needs --dir"):
        export("vllm")


@pytest.mark.parametrize(
    ("changes", "kept"),
    [
        ({"baselines": {"vllm_shipped": 10.3}, "spread": 0.02}, OURS),
        ({"baselines": {"vllm_shipped": 10.1}, "spread": 0.02}, THEIRS),
        ({"baselines": {"vllm_shipped": 10.04}}, THEIRS),
        ({"baselines": {"vllm_shipped": 9.0, "vllm_default": 20.0}}, THEIRS),
        ({"baselines": {"vllm_shipped": 20.0}, "triton": "3.0.0"}, THEIRS),
        ({"failed_baselines": ["vllm_shipped"]}, OURS),
        ({"failed_baselines": ["vllm_default"], "baselines": {}}, THEIRS),
    ],
)
def test_a_batch_size_keeps_vllms_config_unless_ours_clearly_beat_it(changes, kept):
    untuned = THEIRS | {"num_ctas": 1}
    write_table(MOE.shipped_folder(), {16: THEIRS, 8192: untuned})
    [file] = config_files([won(mixtral(20), **changes)])
    assert file.table == {16: THEIRS, 20: kept, 8192: untuned}


def test_exporting_into_the_folder_that_vllm_reads_changes_nothing_the_second_time(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    [file] = config_files(results := [won(mixtral(16))])
    (tmp_path / file.name).write_text(file.text)
    [again] = config_files(results)
    assert again.table == read_table(tmp_path / file.name) == file.table
    assert f"1 ours, already in {FOLDER_VARIABLE}" in again.summary


def test_a_config_that_was_never_raced_is_kept_but_not_called_unbeaten():
    write_table(MOE.shipped_folder(), {16: THEIRS})
    [file] = config_files([won(mixtral(16))])
    assert (file.table, file.summary) == (
        {16: THEIRS},
        "1 vLLM's, from a file that the tuning did not race; tune again",
    )


def test_two_layers_that_share_a_name_are_not_mixed():
    with pytest.raises(InvalidInput, match=r"k=2048.*k=4096.*--job"):
        config_files([won(mixtral(1)), won(mixtral(2, k=2048))])


def test_neither_the_interpreters_results_nor_a_benchs_are_exported():
    with pytest.raises(WarptuneError, match="no GPU has"):
        config_files([won(mixtral(1), device=INTERPRETER_DEVICE), won(mixtral(1), eligible=False)])
