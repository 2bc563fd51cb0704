"""`tune --model` against a real model that runs under `accelerate`."""

import json

import pytest
import torch
from support.cases.accelerated import small_model

from warptune.cli._problems.model import plan_model
from warptune.kernels.core.problems import essential_fields, parse_problem
from warptune.runtime import accelerate
from warptune.runtime.lookup.resolver import registry
from warptune.runtime.routing import route

PROMPT, BATCH, CONTEXT = 260, 2, 40


@pytest.fixture(autouse=True)
def process():
    yield
    route.forget_choices()


def plan_of(config, folder, tp=1, dtype=None):
    (folder / "config.json").write_text(json.dumps(config))
    return plan_model(folder, tp, 1, f"{BATCH},{PROMPT},", CONTEXT, None, dtype)


def keys(entries):
    return {(entry.kernel, str(problem)) for entry in entries for problem in entry.problems}


@torch.no_grad()
def asked_by(model):
    """In a prompt, and in a step of decoding or an encoder's short sequence."""
    seen = set()

    def note(kernel, fields):
        seen.add((kernel, str(essential_fields(parse_problem(registry().get(kernel), fields)))))

    cache = getattr(model(torch.full((BATCH, CONTEXT - 1), 5)), "past_key_values", None)
    with route.listing(note):
        accelerate(model)(torch.full((1, PROMPT), 5))
        model(torch.full((BATCH, 1), 5), past_key_values=cache) if cache else model(torch.full((1, BATCH), 5))
    return seen


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {}),
        ("mistral", {"sliding_window": 30}),
        ("qwen3_moe", {}),
        ("gemma3_text", {"sliding_window": 300}),
        ("gpt_oss", {}),
        ("deepseek_v3", {}),
        ("bert", {}),
        ("gpt2", {}),
        ("phi3", {"sliding_window": 100}),
    ],
)
def test_the_plan_has_what_the_model_asks_for_and_adds_nothing_else(tmp_path, family, changes):
    model = small_model(family, **changes).half()
    plan = plan_of(model.config.to_dict(), tmp_path, dtype="fp16")
    asked = asked_by(model)
    assert {kernel for kernel, _ in asked} >= {"matmul", "attention"}
    assert keys(entry for entry in plan.entries if "(accelerate" in entry.layer) <= asked <= keys(plan.entries)


def test_accelerate_leaves_quantised_and_sharded_layers(tmp_path):
    scheme = {"quant_method": "fp8", "modules_to_not_convert": ["o_proj"]}
    config = small_model("qwen3_moe", vocab_size=80).config.to_dict() | {
        "quantization_config": scheme,
        "dtype": "bfloat16",
    }
    added = [entry for entry in plan_of(config, tmp_path).entries if "accelerate" in entry.layer]
    products = [entry.layer for entry in added if "matmul" in entry.kernel]
    assert products == ["self_attn.o_proj (accelerate)", "lm_head (accelerate)"]
    assert not any("accelerate" in entry.layer for entry in plan_of(config, tmp_path, tp=2).entries)


def test_accelerate_leaves_gpt2s_quantised_layers(tmp_path):
    config = small_model("gpt2").config.to_dict() | {"quantization_config": {"quant_method": "gptq", "bits": 4}}
    plan = plan_of(config, tmp_path, dtype="fp16")
    assert [entry.layer for entry in plan.entries if entry.kernel == "matmul"] == ["lm_head", "lm_head (accelerate)"]


def test_float32_weights_are_not_fused_under_accelerate(tmp_path):
    plan = plan_of(small_model("llama").config.to_dict(), tmp_path, dtype="float32")
    assert {"self_attn.k_proj (accelerate)", "mlp.gate_proj (accelerate)"} <= {entry.layer for entry in plan.entries}
