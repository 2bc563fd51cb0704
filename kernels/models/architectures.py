"""The decoder layers of each supported `model_type`: Llama, Mixtral, Qwen, DeepSeek and their kin."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from warptune.errors import unknown_name
from warptune.kernels.core.dtypes import canonical_dtype
from warptune.kernels.models.hf_config import HfConfig, read_config
from warptune.kernels.models.layers import Layer, Model, Parallelism
from warptune.kernels.models.sharding import Blocks

_MOST_LAYERS = 4096


def read_model(path: Path, tp: int = 1, ep: int = 1) -> Model:
    """`path` is a Hugging Face config.json, or the folder that holds it."""
    config, parallelism = read_config(path), Parallelism(tp, ep)
    if not (model_type := config.get("model_type", "")):
        raise config.error("the field model_type is missing, so this is no Hugging Face config")
    # The language model inside a multimodal one has a name of its own, such as qwen3_vl_moe_text.
    architecture = _ARCHITECTURES.get(model_type.removesuffix("_text").replace("_vl", "").replace("qwen2_5", "qwen2"))
    if architecture is None:
        raise config.error(unknown_name("model_type", model_type, _ARCHITECTURES))
    if (depth := config.size("num_hidden_layers")) > _MOST_LAYERS:
        raise config.error(f"num_hidden_layers may be at most {_MOST_LAYERS}")
    blocks = Blocks(config, parallelism)
    counts = Counter(layer for index in range(depth) for layer in architecture(config, blocks, index))
    layers = [replace(layer, count=count) for layer, count in counts.items()]
    if ep > 1 and not any(layer.name.endswith(".experts") for layer in layers):
        raise config.error("this model has no experts, so --ep does not apply")
    dtype = canonical_dtype(config.get("dtype", config.get("torch_dtype", "bfloat16")))
    return Model(model_type, str(dtype), parallelism, (*layers, blocks.head()))


def _llama(config: HfConfig, blocks: Blocks, index: int) -> Iterator[Layer]:
    at, bias = f"model.layers.{index}", config.get("attention_bias", False)
    yield from blocks.attention(at, bias, bias, _window(config, index))
    if config.size("num_local_experts", 0, least=0):
        yield from blocks.experts(at, "block_sparse_moe", "num_local_experts", "intermediate_size", gate="w1")
    else:
        yield from blocks.mlp(at, "mlp", "intermediate_size")


def _qwen(config: HfConfig, blocks: Blocks, index: int) -> Iterator[Layer]:
    at, bias = f"model.layers.{index}", config.get("attention_bias", False)
    second = config.get("model_type", "").startswith("qwen2")
    slides = config.get("use_sliding_window", False) and index >= config.size("max_window_layers", 0, least=0)
    qkv_bias = config.get("qkv_bias", True) if second else bias
    yield from blocks.attention(at, qkv_bias, bias and not second, _window(config, index, slides))
    count_field = "num_experts" if "num_experts" in config else "num_local_experts"
    dense = index in config.get("mlp_only_layers", list[int]()) or (index + 1) % config.size("decoder_sparse_step", 1)
    if dense or not config.size(count_field, 0, least=0):
        yield from blocks.mlp(at, "mlp", "intermediate_size")
        return
    yield from blocks.experts(at, "mlp", count_field, "moe_intermediate_size", gate="gate_proj")
    if config.size("shared_expert_intermediate_size", 0, least=0):
        yield from blocks.mlp(at, "mlp.shared_expert", "shared_expert_intermediate_size", residual=False)
        yield blocks.router("mlp.shared_expert_gate", 1)


def _deepseek(config: HfConfig, blocks: Blocks, index: int) -> Iterator[Layer]:
    at, bias = f"model.layers.{index}", config.get("attention_bias", False)
    yield from blocks.latent_attention(at, bias) if "kv_lora_rank" in config else blocks.attention(at, bias, bias, 0)
    dense = index < config.size("first_k_dense_replace", 0, least=0) or index % config.size("moe_layer_freq", 1)
    if dense or not config.size("n_routed_experts", 0, least=0):
        yield from blocks.mlp(at, "mlp", "intermediate_size")
        return
    yield from blocks.experts(at, "mlp", "n_routed_experts", "moe_intermediate_size", gate="gate_proj")
    if shared := config.size("n_shared_experts", 0, least=0):
        yield from blocks.mlp(at, "mlp.shared_experts", "moe_intermediate_size", times=shared, residual=False)


def _window(config: HfConfig, index: int, slides: bool = True) -> int:
    """Newer configs list each layer's kind, which overrides the architecture's own rule."""
    if index < len(kinds := config.texts("layer_types")):
        slides = kinds[index] == "sliding_attention"
    return config.size("sliding_window", 0, least=0) if slides else 0


_ARCHITECTURES: dict[str, Callable[[HfConfig, Blocks, int], Iterator[Layer]]] = {
    **dict.fromkeys(("llama", "mistral", "ministral", "ministral3", "mixtral"), _llama),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), _qwen),
    **dict.fromkeys(("deepseek", "deepseek_v2", "deepseek_v3", "kimi_k2"), _deepseek),
}
