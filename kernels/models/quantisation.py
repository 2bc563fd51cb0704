"""A checkpoint's `quantization_config`: how each module is quantised, and which of our formats that is."""

import fnmatch
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from warptune.kernels.models.hf_config import HfConfig
from warptune.kernels.scaled.formats import FORMATS
from warptune.kernels.scaled.formats.packed import GROUP_SIZES
from warptune.records import Problem

_FP8_BLOCK = (FORMATS["fp8_block"].weights.block_rows, FORMATS["fp8_block"].weights.block_k)
_IGNORE_LISTS = ("ignore", "ignored_layers", "modules_to_not_convert", "exclude_modules", "exclude")
_REORDERING = "activation reordering"
# What engines call the projections that they fuse.
_FUSED = {
    "qkv_proj": ("q_proj", "k_proj", "v_proj"),
    "gate_up_proj": ("gate_proj", "up_proj"),
    "fused_qkv_a_proj": ("q_a_proj", "kv_a_proj_with_mqa"),
}
# These treat the output layer as any other. The rest leave it alone.
_REACH_THE_HEAD = ("compressed-tensors", "modelopt")
# Weights, activations and block of each `quant_algo`.
_MODELOPT: dict[str, tuple[str, str | None, tuple[int, int] | None]] = {
    "FP8": ("fp8", "fp8", None),
    "FP8_PER_CHANNEL_PER_TOKEN": ("fp8", "fp8", None),
    "FP8_PB_WO": ("fp8", "fp8", (128, 128)),
    "MXFP8": ("mxfp8", "mxfp8", (1, 32)),
    "MXFP4": ("mxfp4", "mxfp4", (1, 32)),
    "NVFP4": ("nvfp4", "nvfp4", (1, 16)),
    "W4A16_NVFP4": ("nvfp4", None, (1, 16)),
}
# Likewise for those of compressed-tensors' presets that have a format of ours.
_PRESETS: dict[str, tuple[str, str | None, tuple[int, int] | None]] = {
    **dict.fromkeys(("W4A16", "W4A16_ASYM"), ("int4", None, (1, 128))),
    **dict.fromkeys(("FP8", "FP8_DYNAMIC"), ("fp8", "fp8", None)),
    **{name: _MODELOPT[name] for name in ("MXFP8", "MXFP4", "NVFP4")},
    "FP8_BLOCK": ("fp8", "fp8", (128, 128)),
    "MXFP4A16": ("mxfp4", None, (1, 32)),
}
# The `format` that `from_compressed_tensors` reads, for each of ours.
_PACKED = {"int4": "pack-quantized", "mxfp4_weights": "mxfp4-pack-quantized"}
# The fields that name a method's layout, of which the first that is there holds, and the layouts that we read.
_LAYOUTS = {
    "awq": (("checkpoint_format", "version", "format"), ("gemm",)),
    "gptq": (("checkpoint_format", "format"), ("gptq", "gptq_v2")),
}


@dataclass(frozen=True)
class Quantisation:
    # The config's `quant_method`.
    method: str
    # fp8, mxfp8, mxfp4, nvfp4, int8, int4 and so on.
    weights: str
    # Likewise, or None if they stay in the model's dtype.
    activations: str | None = None
    # The rows and columns of the weights that share a scale. None for a whole row or tensor.
    block: tuple[int, int] | None = None
    zero_points: bool = False
    # What the converters refuse of it, by name.
    unsupported: str | None = None

    @property
    def format(self) -> str | None:
        """The `format` of our problems, or None if none fits. One scale for a tensor is the same for each row."""
        if self.unsupported:
            return None
        if self.activations is None:
            return "mxfp4_weights" if self.weights == "mxfp4" else "int4" if self._group_size else None
        if self.activations != self.weights:
            return None
        if self.weights == "fp8":
            return {None: "fp8_row", _FP8_BLOCK: "fp8_block"}.get(self.block)
        return self.weights if self.weights in ("mxfp8", "mxfp4", "nvfp4") else None

    @property
    def _group_size(self) -> int | None:
        """For int4. The converters repeat the scales of longer groups, and of whole rows."""
        rows, size = self.block or (1, 0)
        fits = self.weights == "int4" and rows == 1
        return max((each for each in GROUP_SIZES if fits and size % each == 0), default=None)

    def fields(self, dtype: str) -> Problem:
        """Of a problem in its `format`, in a model of this type."""
        fields: Problem = {"format": self.format, "out_dtype": dtype}
        if self.format == "int4":
            fields |= {"group_size": self._group_size, "zero_points": self.zero_points}
        return fields if self.activations else fields | {"a_dtype": dtype}

    def __str__(self) -> str:
        blocks = " in blocks of {}×{}".format(*self.block) if self.block else ""
        method = f"{self.method}, with {self.unsupported}" if self.unsupported else self.method
        return f"{self.weights} weights{blocks} with {self.activations or 'unquantised'} activations ({method})"


class QuantisationConfig:
    """Rules that give each module its quantisation."""

    def __init__(self, config: HfConfig) -> None:
        fields = config.section("quantization_config")
        method = fields.get("quant_method", "").lower().replace("compressed_tensors", "compressed-tensors")
        if "quantization" in fields:
            fields = fields.section("quantization")
        if "quant_algo" in fields or "kv_cache_quant_algo" in fields:
            method = "modelopt"
        if fields.values and not method:
            raise config.error("quantization_config has no quant_method")
        ignored = fields.texts(*_IGNORE_LISTS)
        if config.get("tie_word_embeddings", False) or not (method in _REACH_THE_HEAD or "lm_head" in _set(fields)):
            ignored.append("lm_head")
        # The first rule that matches holds, so those for named modules come before those for all.
        rules = sorted(_rules(method, fields), key=lambda rule: "Linear" in rule[0]) if method else []
        self._rules = [(_patterns(names, config), found) for names, found in [(ignored, None), *rules]]

    def of(self, *paths: str) -> Quantisation | None:
        """Of one module, by its paths. A rule may also name what it is fused into, or all that it is fused from."""
        parent, dot, leaf = paths[0].rpartition(".")
        whole = [parent + dot + name for name, parts in _FUSED.items() if leaf in parts]
        names, parts = (
            _spellings([*paths, *whole]),
            [_spellings([parent + dot + each]) for each in _FUSED.get(leaf, ())],
        )
        for patterns, quantisation in self._rules:
            if _match(patterns, names) or (parts and all(_match(patterns, part) for part in parts)):
                return quantisation
        return None

    def of_experts(self, path: str, first: str) -> tuple[Quantisation | None, Quantisation | None]:
        """Of the first product, whose projection is `first`, and of the down projection. The first expert decides."""
        stacked = f"{path}.{'gate_up_proj' if first == 'gate_proj' else first}"
        down = self.of(f"{path}.0.down_proj", f"{path}.down_proj", f"{path}.0.w2")
        return self.of(f"{path}.0.{first}", stacked, f"{path}.0.w1"), down


def fused_name(parts: Sequence[str]) -> str:
    return next((name for name, own in _FUSED.items() if own == tuple(parts)), "+".join(parts))


def _spellings(paths: Iterable[str]) -> list[str]:
    """A multimodal checkpoint has either of two prefixes, and transformers renames some checkpoints' MoE blocks."""
    names = [path.replace("language_model.", "") for path in paths]
    for name in list(names):
        if ".experts." in name:
            names += [name.replace(".mlp.", ".block_sparse_moe."), name.replace(".block_sparse_moe.", ".mlp.")]
    forms = [(name, f"language_model.{name}", name.replace("model.", "model.language_model.", 1)) for name in names]
    return list(dict.fromkeys(name for form in forms for name in form))


def _match(patterns: list[re.Pattern[str]], names: list[str]) -> bool:
    return any(pattern.match(name) for pattern in patterns for name in names)


def _set(fields: HfConfig) -> set[str]:
    return {name for name, value in fields.values.items() if value is True}


def _patterns(names: Iterable[str], config: HfConfig) -> list[re.Pattern[str]]:
    """A name is `re:` and a regular expression, the class `Linear`, or whole parts of a module's path with `*`."""
    expressions, globs = [], []
    for name in names:
        if name.startswith("re:"):
            expressions.append(name.removeprefix("re:"))
        else:
            name = "*" if name == "Linear" else name
            globs += [fnmatch.translate(form) for form in (name, f"{name}.*", f"*.{name}", f"*.{name}.*")]
    try:
        return [re.compile(expression) for expression in (*expressions, "|".join(globs)) if expression]
    except re.error as error:
        raise config.error(f"quantization_config has the bad pattern {error.pattern!r}: {error}") from None


def _rules(method: str, fields: HfConfig) -> list[tuple[list[str], Quantisation | None]]:
    if method == "compressed-tensors":
        groups = fields.section("config_groups")
        return [_compressed(groups, name, fields.get("format", "")) for name in groups.values]
    if method == "modelopt" and "quantized_layers" in fields:
        layers = fields.section("quantized_layers")
        return [([name], _modelopt(layers.section(name))) for name in layers.values]
    steps = fields.get("modules_in_block_to_quantize", list[Any]())  # GPTQ's
    if not all(isinstance(step, list) for step in steps):
        raise fields.error("modules_in_block_to_quantize must be a list of lists")
    targets = [str(name) for step in steps for name in step] or ["Linear"]
    return [(targets, _modelopt(fields) if method == "modelopt" else _uniform(method, fields))]


def _uniform(method: str, fields: HfConfig) -> Quantisation:
    if method in ("fp8", "fbgemm_fp8"):
        return Quantisation(method, "fp8", "fp8", _block(fields, "weight_block_size"))
    if method in ("mxfp4", "mxfp8"):  # the first is gpt-oss's, which quantises the weights alone
        return Quantisation(method, method, None if method == "mxfp4" else method, (1, 32))
    if "bits" not in fields:
        return Quantisation(method, "packed")
    group = fields.get("group_size", -1)
    weights = Quantisation(method, f"int{fields.size('bits')}", None, (1, group) if group > 0 else None)
    if method not in _LAYOUTS:
        return replace(weights, unsupported="a packing that no converter reads")
    if unsupported := _unread_packing(method, fields):
        return replace(weights, unsupported=unsupported)
    if method == "awq":
        return replace(weights, zero_points=True)
    reorders = group > 0 and fields.get("desc_act", False) and not fields.get("static_groups", False)
    return replace(weights, zero_points=not fields.get("sym", True), unsupported=_REORDERING if reorders else None)


def _unread_packing(method: str, fields: HfConfig) -> str | None:
    """What `from_awq` or `from_gptq` cannot read."""
    names, layouts = _LAYOUTS[method]
    name = next(filter(fields.__contains__, names), None)
    if name and (layout := fields.get(name, "").lower()) not in layouts:
        return f"the {name} {layout}"
    if method == "awq" and fields.get("backend", "").lower() == "llm-awq":  # Other values only choose a kernel.
        return "the backend llm-awq"
    if fields.get("is_marlin_format", False):
        return "is_marlin_format"
    if (words := fields.get("pack_dtype", "int32").removeprefix("torch.")) != "int32":
        return f"the pack_dtype {words}"
    return "dynamic overrides for some modules" if fields.values.get("dynamic") else None


def _modelopt(fields: HfConfig) -> Quantisation | None:
    """There is no algorithm where only the KV cache is quantised."""
    algorithm = fields.get("quant_algo", "").upper()
    return Quantisation("modelopt", *_MODELOPT.get(algorithm, (algorithm, None, None))) if algorithm else None


def _compressed(groups: HfConfig, name: str, layout: str) -> tuple[list[str], Quantisation | None]:
    """The rule of one group, which is a scheme or a preset's targets. `layout` is the whole checkpoint's `format`."""
    if isinstance(groups.values[name], list):
        targets, found = groups.texts(name), _preset(name.upper())
    else:
        group = groups.section(name)
        targets, found, layout = group.texts("targets"), _scheme(group), group.get("format", layout)
    if found and found.format in _PACKED and layout not in (_PACKED[found.format], "mixed-precision", ""):
        found = replace(found, unsupported=f"the format {layout}")
    return targets, found


def _preset(name: str) -> Quantisation | None:
    if name in _PRESETS:
        return Quantisation("compressed-tensors", *_PRESETS[name], zero_points=name.endswith("_ASYM"))
    if name == "UNQUANTIZED":
        return None
    return Quantisation("compressed-tensors", "packed", "other", unsupported=f"the preset {name}")


def _scheme(group: HfConfig) -> Quantisation | None:
    weights, activations = group.section("weights"), group.section("input_activations")
    if not weights.values:
        return None
    size = weights.get("group_size", -1)
    block = _block(weights, "block_structure") or ((1, size) if size > 0 else None)
    inputs = _number_type(activations) if activations.values else None
    reorders = block is not None and weights.values.get("actorder") in (True, "group", "dynamic")
    has_zero_points, unsupported = not weights.get("symmetric", True), _REORDERING if reorders else None
    found = Quantisation("compressed-tensors", _number_type(weights), inputs, block, has_zero_points, unsupported)
    strategy = weights.get("strategy", "group" if "group_size" in weights else "tensor").lower()
    return (
        replace(found, unsupported="the strategy tensor") if (found.format, strategy) == ("int4", "tensor") else found
    )


def _number_type(fields: HfConfig) -> str:
    bits = fields.size("num_bits", 8)
    if fields.get("type", "int") == "int":
        return f"int{bits}"
    return {(4, 16): "nvfp4", (4, 32): "mxfp4", (8, 32): "mxfp8"}.get((bits, fields.get("group_size", 0)), f"fp{bits}")


def _block(fields: HfConfig, name: str) -> tuple[int, int] | None:
    match fields.values.get(name):
        case None:
            return None
        case [int(rows), int(columns)]:
            return rows, columns
        case str(text) if sizes := re.fullmatch(r"(\d+)x(\d+)", text):
            return int(sizes[1]), int(sizes[2])
    raise fields.error(f"{name} must be two whole numbers")
