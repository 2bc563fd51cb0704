"""A Hugging Face `config.json`, with errors that name the file and the field."""

import json
import os
from pathlib import Path
from typing import Any, TypeVar

from warptune._text import read_text
from warptune.errors import InvalidInput
from warptune.kernels.models.hub import download, is_hub_name

T = TypeVar("T")

_MOST_MIB = 64
# Where multimodal configs keep their language model's.
_TEXT_PARTS = ("text_config", "thinker_config", "llm_config", "language_config")
_MODELOPT_FILE = "hf_quant_config.json"  # of NVIDIA's Model Optimizer
_KINDS = {bool: "true or false", str: "text", list: "a list", dict: "an object", int: "a whole number"}


class HfConfig:
    """A JSON object. A field that is null counts as left out."""

    def __init__(self, values: object, path: Path) -> None:
        if not isinstance(values, dict):
            raise InvalidInput(f"{path}: expected a JSON object, not {json.dumps(values)[:40]}", "model")
        self.values: dict[str, Any] = {name: value for name, value in values.items() if value is not None}
        self.path = path
        # The objects that it lies in, outermost first, and then itself. They have their nulls.
        self.as_written: list[dict[str, Any]] = [values]

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def error(self, message: str) -> InvalidInput:
        return InvalidInput(f"{self.path}: {message}", "model")

    def get(self, name: str, default: T) -> T:
        """The value must be of the default's type."""
        value: T = self.values.get(name, default)
        if type(value) is not type(default):
            raise self.error(f"{name} must be {_KINDS[type(default)]}, not {json.dumps(value)[:40]}")
        return value

    def size(self, name: str, default: int | None = None, least: int = 1) -> int:
        if name not in self and default is None:
            raise self.error(f"the field {name} is missing")
        if (value := self.get(name, default or 0)) < least:
            raise self.error(f"{name} must be at least {least}, not {value}")
        return value

    def texts(self, *names: str) -> list[str]:
        """The entries of all these lists."""
        return [str(entry) for name in names for entry in self.get(name, list[object]())]

    def section(self, name: str) -> "HfConfig":
        return HfConfig(self.get(name, dict[str, Any]()), self.path)


def read_config(source: str | Path) -> HfConfig:
    """The language model's fields, with its dtype and its quantisation wherever the checkpoint keeps them.

    `source` is a config.json or its folder. Text that is no file's path may also be a name on the Hub.
    """
    path = Path(os.path.expanduser(source))
    name = source if isinstance(source, str) and not os.path.lexists(path) and is_hub_name(source) else None
    file = path / "config.json" if os.path.isdir(path) else path
    outer = config = _read((name and download(name, "config.json")) or file, Path(name or file))
    if "compression_config" in outer:  # compressed-tensors' earlier name
        outer.values.setdefault("quantization_config", outer.values["compression_config"])
    while part := next((part for part in _TEXT_PARTS if part in config), None):
        inherited = ("model_type", "dtype", "torch_dtype", "tie_word_embeddings", "quantization_config")
        values = {name: config.values[name] for name in inherited if name in config}
        inner = HfConfig(values | config.section(part).values, outer.path)
        inner.as_written, config = [*config.as_written, config.values[part]], inner
    if "quantization_config" not in config:
        beside = download(name, _MODELOPT_FILE, required=False) if name else file.with_name(_MODELOPT_FILE)
        if beside and beside.is_file():
            config.values["quantization_config"] = _read(beside, beside).values
    return config


def _read(file: Path, title: Path) -> HfConfig:
    if str(file) != "-" and not os.path.exists(file):
        remedy = "Give a model's config.json, the folder that holds it, or its name on the Hugging Face Hub"
        raise InvalidInput(f"there is no file {file}. {remedy}", "model")
    text = read_text(file, _MOST_MIB)
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{title} is not valid JSON: {error}", "model") from None
    return HfConfig(values, title)
