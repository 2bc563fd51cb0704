"""A Hugging Face `config.json`, with errors that name the file and the field."""

import json
import os
from pathlib import Path
from typing import Any, TypeVar

from warptune._text import read_text
from warptune.errors import InvalidInput

T = TypeVar("T")

_MOST_MIB = 64
_KINDS = {bool: "true or false", str: "text", list: "a list", dict: "an object", int: "a whole number"}


class HfConfig:
    """A JSON object. A field that is null counts as left out."""

    def __init__(self, values: object, path: Path) -> None:
        if not isinstance(values, dict):
            raise InvalidInput(f"{path}: expected a JSON object, not {json.dumps(values)[:40]}", "model")
        self.values: dict[str, Any] = {name: value for name, value in values.items() if value is not None}
        self.path = path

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


def read_config(path: Path) -> HfConfig:
    """The language model's fields, with its dtype and its quantisation wherever the checkpoint keeps them."""
    path = path.expanduser()
    outer = _read(path / "config.json" if path.is_dir() else path)
    if "compression_config" in outer:  # compressed-tensors' earlier name
        outer.values.setdefault("quantization_config", outer.values["compression_config"])
    config = outer
    if "text_config" in outer:
        inherited = ("model_type", "dtype", "torch_dtype", "tie_word_embeddings", "quantization_config")
        values = {name: outer.values[name] for name in inherited if name in outer}
        config = HfConfig(values | outer.section("text_config").values, outer.path)
    # NVIDIA's Model Optimizer writes a file of its own.
    beside = outer.path.with_name("hf_quant_config.json")
    if "quantization_config" not in config and beside.is_file():
        config.values["quantization_config"] = _read(beside).values
    return config


def _read(path: Path) -> HfConfig:
    if str(path) != "-" and not os.path.exists(path):
        remedy = "Give a model's config.json, or the folder that holds it; nothing is downloaded"
        raise InvalidInput(f"there is no file {path}. {remedy}", "model")
    text = read_text(path, _MOST_MIB)
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidInput(f"{path} is not valid JSON: {error}", "model") from None
    return HfConfig(values, path)
