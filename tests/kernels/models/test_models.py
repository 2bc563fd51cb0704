"""From a Hugging Face config to layers and problems, for the families that need no transformers."""

import json
import re
import sys

import pytest
from support.cases.models import DEEPSEEK_V2_LITE, DEEPSEEK_V3, LLAMA, MIXTRAL, QWEN2_MOE, QWEN3_MOE

from warptune import InvalidInput
from warptune.kernels.models.architectures import read_model
from warptune.kernels.models.layers import Experts, Linear
from warptune.kernels.models.workload import Workload, problems_of


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)

    def model(config, **split):
        (tmp_path / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
        return read_model(tmp_path, **split)

    return model


@pytest.fixture
def entries(model):
    def entries(config, tokens=(16,), **split):
        return {entry.layer: entry for entry in problems_of(model(config, **split), Workload(tokens, context=999))}

    return entries


def compressed(weights, activations, **more):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, "ignore": ["lm_head"], **more}


def preset(name, **more):
    return compressed(None, None, **more) | {"config_groups": {name: ["Linear"]}}


def floats(bits, **more):
    return {"type": "float", "num_bits": bits, **more}


@pytest.mark.parametrize(
    ("config", "billions"),
    [(LLAMA, 8.0), (MIXTRAL, 46.7), (QWEN2_MOE, 14.3), (QWEN3_MOE, 30.5), (DEEPSEEK_V2_LITE, 15.7), (DEEPSEEK_V3, 671)],
    ids=lambda value: isinstance(value, dict) and value["model_type"],
)
def test_the_layers_add_up_to_the_models_published_size(model, config, billions):
    weights = config["vocab_size"] * config["hidden_size"]
    for layer in model(config).layers:
        if isinstance(layer, Linear):
            weights += layer.count * layer.n * layer.k
        elif isinstance(layer, Experts):
            weights += layer.count * layer.experts * 3 * layer.hidden * layer.intermediate
    assert round(weights / 1e9, 1) == billions


def test_llama_is_fused_as_a_caller_of_the_ops_would_fuse_it(entries):
    heads = {"heads": 32, "kv_heads": 8, "head_dim": 128}
    assert {name: entry.problems for name, entry in entries(LLAMA, (16, 512)).items()} == {
        "self_attn.qkv_proj": [{"m": m, "n": 6144, "k": 4096} for m in (16, 512)],
        "self_attn (prefill)": [heads | {"batch": 1, "q_len": 512, "kv_len": 512, "causal": True, "layout": "bshd"}],
        "self_attn (decode)": [heads | {"batch": 16, "q_len": 1, "kv_len": 999}],
        "self_attn.o_proj": [{"m": m, "n": 4096, "k": 4096, "residual": True} for m in (16, 512)],
        "mlp.gate_up_proj": [{"m": m, "n": 28672, "k": 4096, "epilogue": "swiglu"} for m in (16, 512)],
        "mlp.down_proj": [{"m": m, "n": 4096, "k": 14336, "residual": True} for m in (16, 512)],
        "lm_head": [{"m": m, "n": 128256, "k": 4096} for m in (16, 1)],
    }


def test_tensor_parallelism_copies_key_heads_and_leaves_the_residual_until_after_the_sum(entries):
    found = entries(LLAMA | {"model_type": "qwen2", "torch_dtype": "float16"}, tp=16)
    assert found["self_attn.qkv_proj"].problems == [{"m": 16, "n": 512, "k": 4096, "dtype": "float16", "bias": True}]
    assert found["mlp.down_proj"].problems == [{"m": 16, "n": 4096, "k": 896, "dtype": "float16"}]


@pytest.mark.parametrize(
    ("tp", "ep", "experts", "rows", "size"),
    [(1, 1, 8, 32, 14336), (4, 1, 8, 32, 3584), (4, 4, 2, 8, 14336), (4, 2, 4, 16, 7168), (1, 8, 1, 32, 14336)],
)
def test_experts_are_shared_out_or_cut(entries, tp, ep, experts, rows, size):
    found, shared = entries(MIXTRAL, tp=tp, ep=ep), {"m": rows, "experts": experts}
    assert found["block_sparse_moe.experts.gate_up_proj"].problems == [shared | {"n": 2 * size, "k": 4096}]
    assert found["block_sparse_moe.experts.down_proj"].problems == [shared | {"n": 4096, "k": size}]


def test_deepseek_has_latent_attention_and_leaves_its_router_and_head_unquantised(entries):
    found = entries(DEEPSEEK_V3, (16, 512), tp=8)
    assert found["self_attn.fused_qkv_a_proj"].problems[0] == {"m": 16, "n": 2112, "k": 7168}
    assert found["self_attn.kv_b_proj"].problems == [{"m": 512, "n": 4096, "k": 512}]
    assert found["self_attn (prefill)"].problems[0].items() >= {("heads", 16), ("head_dim", 192), ("v_head_dim", 128)}
    assert found["self_attn (decode)"].problems[0].items() >= {("head_dim", 576), ("kv_heads", 1), ("latent", True)}
    assert {name for name, entry in found.items() if entry.kernel == "matmul"} == {"mlp.gate", "lm_head"}


@pytest.mark.parametrize(
    ("fields", "windows"),
    [
        ({"model_type": "mistral", "sliding_window": 4096}, {4096: 32}),
        ({"model_type": "qwen2", "sliding_window": 4096}, {0: 32}),
        (
            {"model_type": "qwen2", "sliding_window": 8, "use_sliding_window": True, "max_window_layers": 2},
            {0: 2, 8: 30},
        ),
        ({"sliding_window": 8, "layer_types": ["full_attention", "sliding_attention"] * 16}, {0: 16, 8: 16}),
    ],
)
def test_sliding_windows(model, fields, windows):
    assert {layer.window: layer.count for layer in model(LLAMA | fields).layers if layer.name == "self_attn"} == windows


@pytest.mark.parametrize(
    ("quantisation", "format"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "fp8_block"),
        ({"quant_method": "fp8", "activation_scheme": "static"}, "fp8_row"),
        ({"quant_method": "fbgemm_fp8"}, "fp8_row"),
        ({"quant_method": "mxfp4"}, "mxfp4_weights"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["lm_head"]}, "nvfp4"),
        (compressed(floats(8, strategy="channel"), floats(8, strategy="token")), "fp8_row"),
        (compressed(floats(8, block_structure=[128, 128]), floats(8, group_size=128)), "fp8_block"),
        (compressed(floats(8, block_structure="128x128"), floats(8, group_size=128)), "fp8_block"),
        (compressed(floats(4, group_size=16), floats(4, group_size=16)), "nvfp4"),
        (compressed(floats(8, group_size=32), floats(8, group_size=32)), "mxfp8"),
        (compressed(floats(4, group_size=32), floats(4, group_size=32)), "mxfp4"),
    ],
)
def test_each_scheme_has_its_format(entries, quantisation, format):
    found = entries(MIXTRAL | {"quantization_config": quantisation})
    linear, experts = found["self_attn.o_proj"], found["block_sparse_moe.experts.down_proj"]
    assert (linear.kernel, linear.problems[0].get("format", "fp8_block")) == ("scaled_matmul", format)
    assert experts.problems[0]["format"] == format
    assert found["lm_head"].kernel == "matmul"


GPTQ, INT4 = {"quant_method": "gptq", "bits": 4, "group_size": 64}, {"type": "int", "num_bits": 4, "group_size": 32}
AWQ, PER_TENSOR = {"quant_method": "awq", "bits": 4, "group_size": 128}, {"type": "int", "num_bits": 4}
OWN_FORMAT = {"group_0": {"targets": ["Linear"], "weights": INT4, "format": "int-quantized"}}


@pytest.mark.parametrize(
    ("quantisation", "fields"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 128, "version": "GEMM"}, {"zero_points": True}),
        (AWQ | {"format": "gemm", "backend": "marlin"}, {"zero_points": True}),
        (GPTQ, {"group_size": 64}),
        (GPTQ | {"format": "gptq_v2", "is_marlin_format": False, "pack_dtype": "int32"}, {"group_size": 64}),
        (compressed(PER_TENSOR | {"strategy": "channel"}, None, format="pack-quantized"), {}),
        (compressed(PER_TENSOR | {"group_size": -1}, None, format="mixed-precision"), {}),
        (GPTQ | {"sym": False, "desc_act": True, "static_groups": True}, {"group_size": 64, "zero_points": True}),
        (GPTQ | {"group_size": -1, "desc_act": True}, {}),
        (compressed(INT4 | {"actorder": "weight"}, None), {"group_size": 32}),
        (compressed(INT4 | {"group_size": 256, "symmetric": False}, None), {"zero_points": True}),
        (compressed(floats(4, group_size=32), None), {"format": "mxfp4_weights"}),
    ],
)
def test_4_bit_weights_keep_their_groups_and_the_models_type(entries, quantisation, fields):
    found = entries(MIXTRAL | {"quantization_config": quantisation, "torch_dtype": "float16"})
    for layer in "self_attn.o_proj", "block_sparse_moe.experts.down_proj":
        options = {name: value for name, value in found[layer].problems[0].items() if name not in (*"mnk", "experts")}
        assert options == {"format": "int4", "a_dtype": "float16"} | fields


@pytest.mark.parametrize(
    ("name", "weights", "activations"),
    [
        ("W4A16", INT4 | {"group_size": 128}, None),
        ("w4a16_asym", INT4 | {"group_size": 128, "symmetric": False}, None),
        ("FP8", floats(8, strategy="tensor"), floats(8)),
        ("FP8_DYNAMIC", floats(8, strategy="channel"), floats(8)),
        ("FP8_BLOCK", floats(8, strategy="block", block_structure=[128, 128]), floats(8, group_size=128)),
        ("NVFP4", floats(4, group_size=16), floats(4, group_size=16)),
        ("MXFP4", floats(4, group_size=32), floats(4, group_size=32)),
        ("MXFP4A16", floats(4, group_size=32), None),
        ("MXFP8", floats(8, group_size=32), floats(8, group_size=32)),
        ("UNQUANTIZED", None, None),
    ],
)
def test_a_preset_is_the_scheme_that_it_stands_for(entries, name, weights, activations):
    found = entries(MIXTRAL | {"quantization_config": preset(name)})
    assert found == entries(MIXTRAL | {"quantization_config": compressed(weights, activations)})
    assert found["self_attn.o_proj"].problems


def test_gptq_quantises_only_the_modules_that_it_lists(entries):
    listed = [[f"self_attn.{name}_proj" for name in "kvq"], ["block_sparse_moe.experts.0.w2"]]
    found = entries(MIXTRAL | {"quantization_config": GPTQ | {"modules_in_block_to_quantize": listed}})
    quantised = {name for name, layer in found.items() if any("format" in each for each in layer.problems)}
    assert quantised == {"self_attn.qkv_proj", "block_sparse_moe.experts.down_proj"}


def test_a_compression_config_counts_as_a_quantization_config(entries):
    scheme = compressed(floats(8), floats(8))
    assert entries(MIXTRAL | {"compression_config": scheme}) == entries(MIXTRAL | {"quantization_config": scheme})


def test_a_quantised_kv_cache_leaves_the_layers_as_they_are(entries):
    scheme = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    assert entries(MIXTRAL | {"quantization_config": scheme}) == entries(MIXTRAL)


@pytest.mark.parametrize(
    ("quantisation", "reason"),
    [
        ({"quant_method": "awq", "bits": 4, "group_size": 16}, "int4 weights in blocks of 1×16 with unquantised"),
        ({"quant_method": "awq", "bits": 4, "version": "GEMV"}, "awq, with the version gemv"),
        (AWQ | {"format": "gemv_fast"}, "awq, with the format gemv_fast"),
        (AWQ | {"version": "gemm", "backend": "llm-awq"}, "awq, with the backend llm-awq"),
        (GPTQ | {"format": "marlin"}, "gptq, with the format marlin"),
        (GPTQ | {"is_marlin_format": True}, "gptq, with is_marlin_format"),
        (GPTQ | {"pack_dtype": "int16"}, "gptq, with the pack_dtype int16"),
        (compressed(INT4, None, format="marlin-24"), "with the format marlin-24"),
        (compressed(INT4, None, format="mixed-precision", config_groups=OWN_FORMAT), "with the format int-quantized"),
        (compressed(PER_TENSOR | {"strategy": "tensor"}, None), "with the strategy tensor"),
        (compressed(PER_TENSOR, None), "with the strategy tensor"),
        (preset("W4A16", format="marlin-24"), "with the format marlin-24"),
        (preset("W8A8"), "with the preset W8A8"),
        (GPTQ | {"desc_act": True}, "gptq, with activation reordering"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format marlin"),
        (GPTQ | {"dynamic": {"-:.*gate.*": {}}}, "dynamic overrides"),
        (GPTQ | {"quant_method": "hqq"}, "no converter reads"),
        (compressed(INT4 | {"actorder": "group"}, None), "with activation reordering"),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, "int8 weights with unquantised activations (gptq)"),
        ({"quant_method": "bitsandbytes"}, "(bitsandbytes)"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "in blocks of 64×64"),
        (compressed(floats(8), None), "fp8 weights with unquantised activations"),
        (compressed({"type": "int", "num_bits": 8}, {"type": "int", "num_bits": 8}), "with int8 activations"),
    ],
)
def test_a_scheme_with_no_kernel_is_skipped_with_the_reason(entries, quantisation, reason):
    found = entries(MIXTRAL | {"quantization_config": quantisation})
    assert reason in found["self_attn.qkv_proj"].skipped
    assert reason in found["block_sparse_moe.experts"].skipped
    assert found["lm_head"].skipped is None


@pytest.mark.parametrize(
    ("pattern", "plain"),
    [
        ("down_proj", {"mlp.down_proj": 32}),
        ("model.layers.1.mlp", {"mlp.gate_up_proj": 1, "mlp.down_proj": 1}),
        ("model.layers.*.self_attn", {"self_attn.qkv_proj": 32, "self_attn.o_proj": 32}),
        ("model.language_model.layers.3.mlp.down_proj", {"mlp.down_proj": 1}),
        (r"re:.*layers\.[01]\..*k_proj$", {"self_attn.k_proj": 2}),
        ("mlp.gate", {}),
        ("model.layers.2.self_attn.qkv_proj", {"self_attn.qkv_proj": 1}),
        ("re:.*gate_up_proj", {"mlp.gate_up_proj": 32}),
    ],
)
def test_ignored_modules_stay_unquantised(model, pattern, plain):
    quantisation = compressed(floats(8), floats(8), ignore=[pattern])
    linears = [each for each in model(LLAMA | {"quantization_config": quantisation}).layers if isinstance(each, Linear)]
    assert {layer.name: layer.count for layer in linears if layer.quantisation is None} == plain


@pytest.mark.parametrize(
    ("config", "patterns", "plain"),
    [
        (QWEN3_MOE, ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"], {"gate_up_proj", "down_proj"}),
        (QWEN3_MOE, ["re:.*experts.*down_proj$"], {"down_proj"}),
        (MIXTRAL, ["model.layers.*.mlp.experts.gate_up_proj"], {"gate_up_proj"}),
        (MIXTRAL, ["w2"], {"down_proj"}),
        (DEEPSEEK_V3, ["fused_qkv_a_proj"], {"fused_qkv_a_proj"}),
    ],
)
def test_a_module_may_be_ignored_under_its_fused_name(entries, config, patterns, plain):
    found = entries(config | {"quantization_config": {"quant_method": "fp8", "modules_to_not_convert": patterns}})
    products = [entry for entry in found.values() if entry.layer.endswith("_proj") and entry.problems]
    assert {entry.layer.rpartition(".")[2] for entry in products if "format" not in entry.problems[0]} == plain


def test_a_multimodal_config_with_its_quantisation_in_a_file_beside_it(entries, tmp_path):
    layers = {"model.language_model.layers.0.mlp.experts": {"quant_algo": "NVFP4"}}
    quantisation = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(quantisation))
    text = QWEN3_MOE | {"model_type": "qwen3_vl_moe_text", "num_hidden_layers": 1}
    found = entries({"model_type": "qwen3_vl_moe", "dtype": "float16", "text_config": text})
    assert found["mlp.experts.down_proj"].problems[0].items() >= {("format", "nvfp4"), ("out_dtype", "float16")}
    assert found["self_attn.o_proj"].kernel == "matmul"


@pytest.mark.parametrize(
    ("config", "split", "message"),
    [
        ('{"model_type": "llama",\n}', {}, "not valid JSON"),
        ("[]", {}, "expected a JSON object"),
        ({}, {}, "model_type is missing"),
        (LLAMA | {"model_type": "lama"}, {}, "Did you mean 'llama'?"),
        ({"model_type": "gemma2"}, {}, "pip install 'warptune[transformers]'"),
        (LLAMA | {"hidden_size": None}, {}, "the field hidden_size is missing"),
        (LLAMA | {"hidden_size": "4096"}, {}, "hidden_size must be a whole number"),
        (LLAMA | {"num_attention_heads": 0}, {}, "num_attention_heads must be at least 1"),
        (LLAMA | {"quantization_config": {"bits": 4}}, {}, "has no quant_method"),
        (LLAMA | {"quantization_config": {"quant_method": "fp8", "ignore": ["re:("]}}, {}, "bad pattern '('"),
        (LLAMA, {"tp": 3}, "--tp 3 does not fit this model: its num_attention_heads, 32,"),
        (LLAMA, {"ep": 2}, "no experts"),
        (QWEN2_MOE, {"ep": 8}, "--ep 8 does not fit this model: its num_experts, 60,"),
        (QWEN2_MOE, {"tp": 4, "ep": 6}, "must be a multiple of the other"),
    ],
)
def test_a_bad_config_is_refused_with_the_cause(model, config, split, message):
    with pytest.raises(InvalidInput, match=re.escape(message)):
        model(config, **split)
