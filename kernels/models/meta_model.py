"""What transformers knows of a config: its defaults, and the model itself with no weights.

Only classes of the installed transformers are used. Nothing that a checkpoint names is downloaded or run.
"""

import importlib.metadata
import importlib.util
import inspect
import itertools
import logging
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from packaging.version import Version

from warptune.kernels.core.dtypes import torch_dtype
from warptune.kernels.models.hf_config import HfConfig

OLDEST_TRANSFORMERS = "5.17"
# The sequences and the prompt's length of a trial run. Their factors are no model's count of heads, so a size that is
# a multiple of the tokens, or of the keys at the next step, tells what it follows.
BATCH, LENGTH = 3, 22
# They would name code to fetch, a quantiser's own layers, or outputs that change which ops run.
_DROPPED = re.compile(
    r".*_implementation.*|auto_map|custom_pipelines|(quantization|compression)_config|(torch_)?dtype"
    r"|output_(attentions|hidden_states|router_logits)|return_dict"
)


def has_transformers() -> bool:
    if importlib.util.find_spec("transformers") is None:
        return False
    return Version(importlib.metadata.version("transformers")).release >= Version(OLDEST_TRANSFORMERS).release


def known_types() -> list[str]:
    from transformers import CONFIG_MAPPING

    return list(CONFIG_MAPPING.keys())


def cause(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


@contextmanager
def quietly() -> Iterator[None]:
    """transformers' advice is for those who run the model."""
    from transformers.utils.logging import get_verbosity, set_verbosity

    level = get_verbosity()
    set_verbosity(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        set_verbosity(level)


class MetaModel:
    """`config` is transformers' own for the language model."""

    def __init__(self, whole: Any) -> None:
        self._whole = whole
        self.config = whole if whole.is_encoder_decoder else _text_part(whole)

    @classmethod
    def of(cls, config: HfConfig) -> "MetaModel | None":
        """None if transformers knows neither the checkpoint's type nor that of its language model."""
        known, fault = known_types(), None
        for values in config.as_written:
            if (model_type := values.get("model_type")) in known:
                try:
                    with quietly():
                        return cls(_configured(model_type, _harmless(values)))
                except Exception as error:
                    fault = fault or config.error(f"transformers refuses this {model_type} config: {cause(error)}")
        if fault:
            raise fault
        return None

    def build(self, dtype: str = "bfloat16") -> Any:
        faults = []
        for kind, config in self._classes():
            try:
                with quietly(), torch.device("meta"):
                    return kind._from_config(config, dtype=torch_dtype(dtype)).eval()
            except Exception as error:
                faults.append(error)
        raise faults[0] if faults else ValueError("it has no model that takes text alone")

    def _classes(self) -> Iterator[tuple[Any, Any]]:
        """The checkpoint's own class, or the usual one. A language model alone is better than one beside others."""
        import transformers

        text, whole = self.config, self._whole
        names = whole.architectures if isinstance(whole.architectures, list) else []
        names = [name for name in names if re.fullmatch(r"[A-Z]\w+", str(name))]
        named: list[Any] = [getattr(transformers, name, None) for name in names]
        tasks = ["SEQ_TO_SEQ_CAUSAL_LM"] * bool(text.is_encoder_decoder)
        tasks += ["MASKED_LM"] * (not getattr(text, "is_decoder", False)) + ["CAUSAL_LM"]

        def usual(config: Any, *mappings: str) -> list[tuple[Any, Any]]:
            found = [getattr(transformers, name).get(type(config), None) for name in mappings]
            return [(each[0] if isinstance(each, tuple) else each, config) for each in found]

        own = [(kind, whole) for kind in named if getattr(kind, "config_class", None) is type(whole)]
        alone = usual(text, *(f"MODEL_FOR_{task}_MAPPING" for task in tasks))
        generating = [each for each in own if each[0].can_generate()]
        beside = generating + usual(whole, "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING", "MODEL_FOR_MULTIMODAL_LM_MAPPING")
        # Some language models have no entry in the mappings, but have a class beside their config's.
        package = importlib.import_module(type(text).__module__.rpartition(".")[0])
        others = (getattr(package, name) for name in dir(package) if re.search(r"(Model|Generation|LM)$", name))
        parts = getattr(whole, "thinker_config", text), text
        unlisted = (
            (kind, part) for kind in others for part in parts if getattr(kind, "config_class", None) is type(part)
        )
        listed = (own + alone if text is whole else alone + beside) + usual(text, "MODEL_MAPPING") + own
        for kind, config in itertools.chain(listed, unlisted):
            if kind and "input_ids" in inspect.signature(kind.forward).parameters:
                yield kind, config

    def window_of(self, attention: Any) -> int:
        """Of an attention module. 0 for none."""
        if hasattr(attention, "sliding_window"):
            return int(attention.sliding_window or 0)
        kinds, index = getattr(self.config, "layer_types", None), getattr(attention, "layer_idx", None)
        if kinds and index is not None and "sliding" not in kinds[index]:
            return 0
        is_declared = hasattr(type(self.config), "sliding_window")  # Other models ignore the field.
        return int(self.config.sliding_window or 0) if is_declared else 0

    def longest_sequence(self, model: Any) -> int:
        """0 unless a table of learnt positions limits it."""
        most = getattr(self.config, "max_position_embeddings", None)
        tables = [each for name, each in model.named_modules() if re.search(r"pos\w*$|wpe$", name)]
        return most if most and any(isinstance(each, torch.nn.Embedding) for each in tables) else 0


def prompt(model: Any) -> dict[str, Any]:
    """The arguments of a first step. An encoder's decoder starts with one token."""
    tokens = torch.full((BATCH, LENGTH), 7)
    if model.config.is_encoder_decoder and "decoder_input_ids" in inspect.signature(model.forward).parameters:
        return {"input_ids": tokens, "decoder_input_ids": tokens[:, :1].clone()}
    return {"input_ids": tokens}


def next_step(model: Any, output: Any) -> dict[str, Any] | None:
    """The arguments for one more token of each sequence, or None for a model that kept no cache."""
    name = next((name for name in ("past_key_values", "cache_params") if getattr(output, name, None) is not None), None)
    if name is None:
        return None
    token = torch.full((BATCH, 1), 7)
    if hasattr(output, "encoder_last_hidden_state"):
        from transformers.modeling_outputs import BaseModelOutput

        encoded = BaseModelOutput(output.encoder_last_hidden_state)
        return {"decoder_input_ids": token, "encoder_outputs": encoded, name: output[name]}
    return {"input_ids": token, name: output[name]}


def short_name(path: str) -> str:
    """A module's path within its layer, as `self_attn.o_proj`. An encoder's and a decoder's are told apart."""
    if not (layered := re.fullmatch(r"(.*?)\.\d+(?:\.(.*))?", path)):
        return re.sub(r"^((model|language_model|transformer)\.)+", "", path)
    side = "decoder." if "decoder" in layered[1].split(".") else ""
    return side + (layered[2] or "layer")


def _configured(model_type: str, values: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING

    kind = CONFIG_MAPPING[model_type]
    config = kind.from_dict(kind._decode_special_floats(_harmless(values)))  # Infinity is saved as an object.
    text, given = config if config.is_encoder_decoder else _text_part(config), values.get("text_config") or values
    # A class's default counts the key heads of one particular model. Where they cannot be this one's, none are shared.
    heads, kv_heads = (getattr(text, name, None) for name in ("num_attention_heads", "num_key_value_heads"))
    if type(heads) is type(kv_heads) is int and "num_key_value_heads" not in given and heads % kv_heads:
        text.num_key_value_heads = heads
    return config


def _text_part(config: Any) -> Any:
    text = getattr(config, "thinker_config", config).get_text_config(decoder=True)
    return config if text is config else _text_part(text)


def _harmless(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _harmless(each) for name, each in value.items() if not _DROPPED.fullmatch(name)}
    return [*map(_harmless, value)] if isinstance(value, list) else value
