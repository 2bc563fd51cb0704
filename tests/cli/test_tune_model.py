"""`warptune tune --model`"""

import json
import re
from pathlib import Path

import pytest
from support.services.command import Command
from typer.testing import CliRunner

from warptune.cli.main import app

EXAMPLE = Path(__file__).parents[2] / "examples" / "llama-3-8b.json"
TINY = {
    "model_type": "mixtral",
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_local_experts": 2,
    "num_experts_per_tok": 1,
    "vocab_size": 2,
    "quantization_config": {"quant_method": "awq", "bits": 8, "modules_to_not_convert": ["block_sparse_moe"]},
}


def test_a_dry_run_of_the_example_lists_its_layers_and_stores_nothing(tmp_path):
    options = ["--tp=2", "--tokens=16,1", "--dry-run", f"--db=sqlite:///{tmp_path}/local.db"]
    listed = CliRunner().invoke(app, ["tune", f"--model={EXAMPLE}", *options], catch_exceptions=False).stdout
    assert re.search(r"mlp.gate_up_proj +32 +covered +matmul +m=1,16 n=14336 k=4096 epilogue=swiglu", listed)
    assert re.search(r"self_attn \(prefill\) +32 +skipped +no count in --tokens", listed)
    assert not (tmp_path / "local.db").exists()


def test_each_kernel_of_a_model_gets_a_job(service, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    command = Command(tmp_path, "--server", service.url)
    report = command.json("tune", "--model", ".", "--tokens", 2, "--context", 16, "--trials", 1)
    results = {job["kernel"]: len(job["results"]) for job in report["jobs"]}
    # The router and the head are one problem.
    assert results == {"attention": 1, "matmul": 1, "grouped_matmul": 2, "rms_norm": 2, "rotary": 1}
    assert [layer["layer"] for layer in report["layers"] if "awq" in (layer["skipped"] or "")] == [
        "self_attn.qkv_proj",
        "self_attn.o_proj",
    ]


def test_a_refused_layer_is_named_by_its_sizes(service, tmp_path):
    refused = Command(tmp_path, "--server", service.url)("tune", "--model", EXAMPLE, "--tokens", 1, status=2)
    assert "error: m=1 n=6144 k=4096 is too large" in refused.stderr


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "say what to tune"),
        (["matmul", "--tp", 2], "--tp needs --model"),
        (["--model", EXAMPLE, "--suite", "llm"], "--suite cannot go with --model"),
        (["--model", EXAMPLE, "--tokens", "1,0"], "--tokens wants counts above 0"),
    ],
)
def test_bad_usage(remote, words, message):
    assert message in remote("tune", *words, status=2).stderr
