"""Models that transformers builds: their defaults, and their layers as an engine would fuse and cut them."""

import json
import re
from collections import Counter
from dataclasses import replace

import pytest
import transformers
from support.cases.models import DEEPSEEK_V2_LITE, DEEPSEEK_V3, LLAMA, MIXTRAL, QWEN2_MOE, QWEN3_MOE

from warptune import InvalidInput
from warptune.kernels.models.architectures import read_model
from warptune.kernels.models.hf_config import read_config
from warptune.kernels.models.layers import Experts, Linear
from warptune.kernels.models.traced import traced_layers
from warptune.kernels.models.workload import Workload, problems_of

FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.fixture
def model(tmp_path):
    def model(config, **options):
        (tmp_path / "config.json").write_text(json.dumps(config))
        return read_model(tmp_path, **options)

    return model


@pytest.fixture
def plan(model):
    def plan(model_type, tokens=(16,), tp=1, **fields):
        found = model({"model_type": model_type, "num_hidden_layers": 2} | fields, tp=tp)
        return {each.layer: each.skipped or each.problems[0] for each in problems_of(found, Workload(tokens, 999))}

    return plan


@pytest.mark.parametrize(
    ("config", "split"),
    [
        (LLAMA | {"attention_bias": True, "mlp_bias": True}, {}),
        (LLAMA | {"model_type": "qwen2"}, {"tp": 16}),
        (LLAMA | {"model_type": "mistral", "sliding_window": 4096}, {"tp": 2}),
        (MIXTRAL, {"tp": 4, "ep": 2}),
        (QWEN2_MOE | {"quantization_config": FP8}, {"tp": 2}),
        (QWEN3_MOE | {"mlp_only_layers": [0]}, {}),
        (DEEPSEEK_V2_LITE | {"num_key_value_heads": 16}, {}),
        (DEEPSEEK_V3 | {"first_k_dense_replace": 1}, {"tp": 8, "ep": 8}),
    ],
    ids=lambda value: value.get("model_type", ""),
)
def test_the_dataflow_gives_the_layers_that_are_written_out(model, tmp_path, config, split):
    written = model(config | {"num_hidden_layers": 2}, **split)
    traced = traced_layers(read_config(tmp_path), written.meta, written.meta.build(), written.parallelism)
    renamed = [replace(each, name=each.name.replace("block_sparse_moe", "mlp")) for each in written.layers]
    assert Counter(traced) == {replace(each, count=1): each.count for each in renamed}


def test_gpt_oss_has_sinks_windows_and_4_bit_experts(model):
    left = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    scheme = {"quant_method": "mxfp4", "modules_to_not_convert": left}
    found = model({"model_type": "gpt_oss", "num_hidden_layers": 2, "quantization_config": scheme}, tp=2)
    heads = {"batch": 4, "q_len": 1, "kv_len": 2048, "heads": 32, "kv_heads": 4, "head_dim": 64, "sinks": True}
    experts = {"m": 16, "experts": 128, "format": "mxfp4_weights"}
    assert [(each.layer, each.count, *each.problems) for each in problems_of(found, Workload((4,))) if each.kernel] == [
        ("self_attn.qkv_proj", 2, {"m": 4, "n": 2560, "k": 2880, "bias": True}),
        ("self_attn (decode)", 1, heads | {"window": 128}),
        ("self_attn.o_proj", 2, {"m": 4, "n": 2880, "k": 2048}),
        ("mlp.router", 2, {"m": 4, "n": 128, "k": 2880, "bias": True}),
        ("mlp.experts.gate_up_proj", 2, experts | {"n": 2880, "k": 2880}),
        ("mlp.experts.down_proj", 2, experts | {"n": 2880, "k": 1440}),
        ("self_attn (decode)", 1, heads),
        ("lm_head", 1, {"m": 4, "n": 100544, "k": 2880}),
    ]


def test_gemma_has_a_cap_and_a_norm_before_each_residual(plan):
    found = plan("gemma2")
    assert found["mlp.gate_up_proj"] == {"m": 16, "n": 18432, "k": 2304, "epilogue": "geglu_tanh"}
    assert found["mlp.down_proj"] == {"m": 16, "n": 2304, "k": 9216}
    assert found["self_attn (decode)"]["softcap"] == 50


def test_projections_that_the_model_has_fused_are_cut_by_heads(plan):
    found = plan("phi3", tp=8, num_key_value_heads=4)
    assert found["self_attn.qkv_proj"] == {"m": 16, "n": (4 + 1 + 1) * 96, "k": 3072}
    assert found["mlp.gate_up_proj"] == {"m": 16, "n": 2048, "k": 3072, "epilogue": "swiglu"}


def test_an_encoder_takes_whole_sequences_no_longer_than_its_positions(plan):
    found = plan("bert", tokens=(2048,))
    sizes = {"batch": 4, "heads": 12, "q_len": 512, "kv_len": 512, "head_dim": 64}
    assert found["attention.self (prefill)"] == sizes | {"layout": "bshd"}
    assert found["intermediate.dense"] == {"m": 2048, "n": 3072, "k": 768, "bias": True, "epilogue": "gelu"}
    assert not any("decode)" in name for name in found)


def test_what_no_kernel_does_is_skipped_with_the_reason(plan):
    assert "position bias" in plan("t5")["layer.0.SelfAttention"]
    found = plan("qwen3_next", num_hidden_layers=4, tp=2)
    assert "code of its own" in found["linear_attn"]
    assert found["linear_attn.out_proj"] == {"m": 16, "n": 2048, "k": 2048}


def test_a_config_that_transformers_saved_with_an_infinity_is_read(tmp_path):
    transformers.Mamba2Config(num_hidden_layers=1).save_pretrained(tmp_path)
    assert "__float__" in (tmp_path / "config.json").read_text()
    assert read_model(tmp_path).layers[0].name == "mixer.in_proj"


def test_a_vector_that_is_added_in_another_type_is_no_bias(plan):
    assert plan("qwen3_5_text", num_hidden_layers=4)["linear_attn.in_proj_a"] == {"m": 16, "n": 32, "k": 4096}


def test_a_weight_that_is_rescaled_in_place_is_still_one(plan):
    assert plan("rwkv")["feed_forward.value"] == {"m": 16, "n": 4096, "k": 16384}


def test_a_model_that_does_not_run_still_has_its_linear_layers(plan, monkeypatch):
    monkeypatch.setattr(transformers.PhiModel, "forward", lambda *_, **__: 1 / 0)
    found = plan("phi")
    assert found["mlp.fc1"] == {"m": 16, "n": 8192, "k": 2048, "bias": True}
    assert "ZeroDivisionError" in found["other layers"]
    with pytest.raises(InvalidInput, match="cannot be cut for --tp"):
        plan("phi", tp=2)


def test_fields_that_are_left_out_have_their_classes_defaults(model, plan):
    llava = model({"model_type": "llava", "text_config": {"vocab_size": 32064}})
    assert (llava.layers[0].n, llava.layers[0].count, llava.layers[-1].n) == (12288, 32, 32064)
    qwen = plan("qwen3", num_attention_heads=8, use_sliding_window=True, sliding_window=512)
    assert qwen["self_attn (decode)"] == {"batch": 16, "heads": 8, "q_len": 1, "kv_len": 999, "head_dim": 128}
    assert plan("mistral")["self_attn (decode)"].items() >= {("window", 4096), ("kv_heads", 8)}
    assert "window" not in plan("mistral", sliding_window=None)["self_attn (decode)"]


@pytest.mark.parametrize(("outer", "part"), [("gemma3", "text_config"), ("of_its_own", "llm_config")])
def test_of_a_multimodal_model_the_text_counts(model, outer, part):
    text = {"model_type": "gemma3_text", "num_hidden_layers": 1, "hidden_size": 640}
    scheme = FP8 | {"modules_to_not_convert": ["language_model.model.layers.0.mlp"]}
    found = model({"model_type": outer, "dtype": "float16", part: text, "quantization_config": scheme})
    linears = {each.name: (each.k, bool(each.quantisation)) for each in found.layers if isinstance(each, Linear)}
    assert (found.dtype, len(linears)) == ("float16", 5)
    assert (linears["self_attn.qkv_proj"], linears["mlp.gate_up_proj"]) == ((640, True), (640, False))


def test_a_checkpoints_names_hold_where_transformers_renames_its_modules(model):
    scheme = FP8 | {"modules_to_not_convert": ["model.layers.1.block_sparse_moe"]}
    found = model({"model_type": "phimoe", "num_hidden_layers": 3, "quantization_config": scheme})
    counts = {bool(each.quantisation): each.count for each in found.layers if isinstance(each, Experts)}
    assert counts == {True: 2, False: 1}


def test_no_code_that_a_checkpoint_names_is_run(model, tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    own = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}, "num_hidden_layers": 1}
    kernels = dict.fromkeys(("attn_implementation", "_attn_implementation", "experts_implementation"), "some/kernel")
    assert model(own | kernels | {"model_type": "gemma", "trust_remote_code": True}).layers[1].head_dim == 256
    with pytest.raises(InvalidInput, match="code of its own for it, which is never run"):
        model(own | {"model_type": "own"})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("config", "options", "message"),
    [
        ({"model_type": "gemma_2"}, {}, "does not know the model_type 'gemma_2'. Did you mean 'gemma2'?"),
        ({"model_type": "gemma2", "hidden_size": "wide"}, {}, "hidden_size"),
        ({"model_type": "gemma2", "hidden_size": -8}, {}, "transformers cannot build this gemma2 model"),
        ({"model_type": "gpt2", "n_layer": 10**9}, {}, "n_layer may be at most 4096"),
        ({"model_type": "granitemoe", "num_hidden_layers": 0}, {}, "num_hidden_layers must be at least 1"),
        ({"model_type": "granitemoe", "num_local_experts": 10**5}, {}, "num_local_experts may be at most 65536"),
        ({"model_type": "vit"}, {}, "no model that takes text"),
        ({"model_type": "gpt2", "n_layer": 1}, {"tp": 8}, "--tp 8 does not fit this model: its num_attention_heads"),
        ({"model_type": "gpt2", "n_layer": 1}, {"ep": 2}, "no experts"),
        ({"model_type": "gpt2"}, {"dtype": "int8"}, "unknown dtype 'int8'"),
    ],
)
def test_a_bad_config_is_refused_with_the_cause(model, config, options, message):
    with pytest.raises(InvalidInput, match=re.escape(message)):
        model(config, **options)
