"""A model's layers: written out for Llama, Mixtral, Qwen and DeepSeek, and from transformers for any other."""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from warptune.errors import InvalidInput, unknown_name
from warptune.kernels.core.dtypes import canonical_dtype
from warptune.kernels.models.hf_config import HfConfig, read_config
from warptune.kernels.models.hub import EXTRA
from warptune.kernels.models.layers import Experts, Layer, Model, Parallelism
from warptune.kernels.models.meta_model import MetaModel, cause, has_transformers, known_types
from warptune.kernels.models.quantisation import QuantisationConfig
from warptune.kernels.models.sharding import Blocks
from warptune.kernels.models.traced import traced_layers

_DTYPES = ("bfloat16", "float16", "float32")
# Fields for which a trial run takes time and memory, though the model has no weights.
_LIMITS = {r"(n|num|num_\w+|encoder|decoder)_(layers?|blocks)": 4096, r"(moe_)?(n|num)(_\w+)?_experts": 65_536}
_Architecture = Callable[[HfConfig, Blocks, int], Iterator[Layer]]


def read_model(source: str | Path, tp: int = 1, ep: int = 1, dtype: str | None = None) -> Model:
    """`source` is a Hugging Face config.json, the folder that holds it, or as text a name on the Hub."""
    config, parallelism = read_config(source), Parallelism(tp, ep)
    if dtype is not None and canonical_dtype(dtype) not in _DTYPES:
        raise InvalidInput(unknown_name("dtype", dtype, _DTYPES), "dtype")
    if not (model_type := config.get("model_type", "")):
        raise config.error("the field model_type is missing, so this is no Hugging Face config")
    for values in config.as_written:
        _refuse_too_large(config, values)
    config.size("num_hidden_layers", 1)  # transformers would build a model with no layers.
    meta = _meta_model(config, is_needed=_architecture_of(model_type) is None)
    if meta:
        own = {name: value for name, value in meta.config.to_dict().items() if value is not None}
        model_type = model_type if _architecture_of(model_type) else meta.config.model_type
        config = HfConfig(own | config.values | {"model_type": model_type}, config.path)
    longest = 0
    if architecture := _architecture_of(model_type):
        blocks, depth = Blocks(config, parallelism), config.size("num_hidden_layers")
        layers = [*(layer for index in range(depth) for layer in architecture(config, blocks, index)), blocks.head()]
    elif meta:
        try:
            built = meta.build()
        except Exception as error:
            raise config.error(f"transformers cannot build this {model_type} model: {cause(error)}") from None
        layers, longest = traced_layers(config, meta, built, parallelism), meta.longest_sequence(built)
    else:
        raise config.error(_unknown(model_type, config))
    if ep > 1 and not any(isinstance(layer, Experts) for layer in layers):
        raise config.error("this model has no experts, so --ep does not apply")
    counted = tuple(replace(layer, count=count) for layer, count in Counter(layers).items())
    dtype = str(canonical_dtype(dtype or config.get("dtype", config.get("torch_dtype", "bfloat16"))))
    return Model(model_type, dtype, parallelism, counted, longest, meta, QuantisationConfig(config))


def _architecture_of(model_type: str) -> _Architecture | None:
    # The language model inside a multimodal one has a name of its own, such as qwen3_vl_moe_text.
    return _ARCHITECTURES.get(model_type.removesuffix("_text").replace("_vl", "").replace("qwen2_5", "qwen2"))


def _meta_model(config: HfConfig, is_needed: bool) -> MetaModel | None:
    """What is written out here is read as without transformers if that refuses the config."""
    try:
        return MetaModel.of(config) if has_transformers() else None
    except InvalidInput:
        if is_needed:
            raise
        return None


def _refuse_too_large(config: HfConfig, values: dict[str, object]) -> None:
    for name, value in values.items():
        if isinstance(value, dict):
            _refuse_too_large(config, value)
        for pattern, most in _LIMITS.items():
            if isinstance(value, int) and value > most and re.fullmatch(pattern, name):
                raise config.error(f"{name} may be at most {most}")


def _unknown(model_type: str, config: HfConfig) -> str:
    if not has_transformers():
        return f"{unknown_name('model_type', model_type, _ARCHITECTURES)} For any other type of transformers, {EXTRA}"
    close = difflib.get_close_matches(model_type, [*_ARCHITECTURES, *known_types()], n=1)
    advice = f"Did you mean {close[0]!r}? A newer transformers may know it" if close else "A newer one may"
    if any("auto_map" in values for values in config.as_written):
        advice = "The checkpoint has code of its own for it, which is never run"
    return f"the installed transformers does not know the model_type {model_type[:80]!r}. {advice}"


def _llama(config: HfConfig, blocks: Blocks, index: int) -> Iterator[Layer]:
    at, bias = f"model.layers.{index}", config.get("attention_bias", False)
    yield from blocks.attention(at, bias, bias, _window(config, index))
    if config.size("num_local_experts", 0, least=0):
        yield from blocks.experts(at, "block_sparse_moe", "num_local_experts", "intermediate_size")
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
    yield from blocks.experts(at, "mlp", count_field, "moe_intermediate_size")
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
    yield from blocks.experts(at, "mlp", "n_routed_experts", "moe_intermediate_size")
    if shared := config.size("n_shared_experts", 0, least=0):
        yield from blocks.mlp(at, "mlp.shared_experts", "moe_intermediate_size", times=shared, residual=False)


def _window(config: HfConfig, index: int, slides: bool = True) -> int:
    """Newer configs list each layer's kind, which overrides the architecture's own rule."""
    if index < len(kinds := config.texts("layer_types")):
        slides = kinds[index] == "sliding_attention"
    return config.size("sliding_window", 0, least=0) if slides else 0


_ARCHITECTURES: dict[str, _Architecture] = {
    **dict.fromkeys(("llama", "mistral", "ministral", "ministral3", "mixtral"), _llama),
    **dict.fromkeys(("qwen2", "qwen2_moe", "qwen3", "qwen3_moe"), _qwen),
    **dict.fromkeys(("deepseek", "deepseek_v2", "deepseek_v3", "kimi_k2"), _deepseek),
}
