"""The problems that a model's layers pose to the built-in kernels, as a caller of the tuned ops would pose them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from pydantic import BaseModel, ValidationError

from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.core.problems import essential_fields
from warptune.kernels.matmul.problem import MatmulProblem
from warptune.kernels.models.layers import Attention, Experts, Layer, Linear, Model, Uncovered
from warptune.kernels.models.quantisation import Quantisation
from warptune.kernels.scaled.problem import GroupedProblem, ScaledProblem
from warptune.records import Problem, Scalar

# A step with more tokens than this is taken for one prompt, and any other for one new token of each sequence.
MOST_SEQUENCES = 256

_SCHEMAS: dict[str, type[BaseModel]] = {
    "matmul": MatmulProblem,
    "scaled_matmul": ScaledProblem,
    "grouped_matmul": GroupedProblem,
    "attention": AttentionProblem,
}


@dataclass(frozen=True)
class Workload:
    """The tokens in each step that the model will take, and how many keys a decoding sequence already has."""

    tokens: tuple[int, ...] = (1, 16, 128, 2048)
    context: int = 2048

    @property
    def batches(self) -> list[int]:
        return [tokens for tokens in self.tokens if tokens <= MOST_SEQUENCES]

    @property
    def prompts(self) -> list[int]:
        return [tokens for tokens in self.tokens if tokens > MOST_SEQUENCES]

    def keys(self, model: Model) -> int:
        return min(self.context, model.longest or self.context)

    def routed_rows(self, model: Model, layer: Experts) -> list[int]:
        """For each step, the rows that even routing sends to this GPU's experts."""
        split = model.parallelism
        return [ceil_div(tokens * split.copies * layer.top_k, split.ep) for tokens in self.tokens]


@dataclass(frozen=True)
class LayerPlan:
    """One operation of the model: its kernel and problems, or the reason why it is skipped."""

    layer: str
    count: int
    kernel: str | None = None
    problems: list[Problem] = field(default_factory=list)
    skipped: str | None = None


def sequences(model: Model, tokens: int) -> tuple[int, int]:
    """A prompt's batch and length. It is one sequence, unless the model's positions are too few for that."""
    batch = ceil_div(tokens, model.longest or tokens)
    return batch, ceil_div(tokens, batch)


def problems_of(model: Model, workload: Workload) -> list[LayerPlan]:
    entries: list[LayerPlan] = []
    for layer in model.layers:
        if isinstance(layer, Linear):
            entries.append(_linear(model, layer, workload))
        elif isinstance(layer, Experts):
            entries += _experts(model, layer, workload)
        elif isinstance(layer, Attention):
            entries += _attention(model, layer, workload)
        elif isinstance(layer, Uncovered):
            entries.append(LayerPlan(layer.name, layer.count, skipped=layer.reason))
    return entries


def _linear(model: Model, layer: Linear, workload: Workload) -> LayerPlan:
    last = workload.batches + [1] * len(workload.prompts)
    rows = {"all": workload.tokens, "last": last, "prompt": workload.prompts}[layer.rows]
    shape: Problem = {"n": layer.n, "k": layer.k, "bias": layer.bias}
    if layer.quantisation is None:
        kernel = "matmul"
        options = dict[str, Scalar](dtype=model.dtype, epilogue=layer.epilogue, residual=layer.residual)
    elif layer.quantisation.format:
        kernel, options = "scaled_matmul", layer.quantisation.fields(model.dtype)
    else:
        return _unsupported(layer, layer.quantisation)
    return _entry(layer.name, layer, kernel, [{"m": m * layer.times, **shape, **options} for m in rows])


def _experts(model: Model, layer: Experts, workload: Workload) -> Iterator[LayerPlan]:
    if layer.quantisation and not layer.quantisation.format and layer.quantisation == layer.down_quantisation:
        yield _unsupported(layer, layer.quantisation)
        return
    first = ("gate_up_proj", 2 * layer.intermediate) if layer.is_gated else ("up_proj", layer.intermediate)
    down = "down_proj", layer.hidden, layer.intermediate, layer.down_quantisation
    for part, n, k, quantisation in (*first, layer.hidden, layer.quantisation), down:
        name = f"{layer.name}.{part}"
        if quantisation and not quantisation.format:
            yield _unsupported(replace(layer, name=name), quantisation)
            continue
        shared: Problem = {"n": n, "k": k, "experts": layer.experts, "out_dtype": model.dtype, "format": model.dtype}
        shared |= quantisation.fields(model.dtype) if quantisation else {}
        yield _entry(name, layer, "grouped_matmul", [{"m": m, **shared} for m in workload.routed_rows(model, layer)])


def _attention(model: Model, layer: Attention, workload: Workload) -> Iterator[LayerPlan]:
    fields = "heads", "kv_heads", "head_dim", "v_head_dim", "window", "softcap", "sinks"
    shared: Problem = {name: getattr(layer, name) for name in fields} | {"dtype": model.dtype}
    if layer.rows != "last":
        # A prompt's tensors are views of the projection's output. A cache keeps each head's keys together.
        prompt: Problem = shared | {"causal": layer.causal, "layout": "bshd"}
        steps = [sequences(model, tokens) for tokens in (workload.prompts if layer.decodes else workload.tokens)]
        prefill = [prompt | {"batch": batch, "q_len": length, "kv_len": length} for batch, length in steps]
        yield _entry(f"{layer.name} (prefill)", layer, "attention", prefill)
    if layer.latent:
        shared |= {"kv_heads": 1, "head_dim": layer.latent[0], "v_head_dim": layer.latent[1], "latent": True}
    if layer.decodes and layer.rows != "prompt":
        decode = [shared | {"batch": batch, "q_len": 1, "kv_len": workload.keys(model)} for batch in workload.batches]
        yield _entry(f"{layer.name} (decode)", layer, "attention", decode)


def _unsupported(layer: Layer, quantisation: Quantisation) -> LayerPlan:
    return LayerPlan(layer.name, layer.count, skipped=f"no kernel multiplies {quantisation}")


def _entry(name: str, layer: Layer, kernel: str, problems: list[Problem]) -> LayerPlan:
    if not problems:
        reason = f"no count in --tokens is such a step: up to {MOST_SEQUENCES} tokens decode, and more are a prompt"
        return LayerPlan(name, layer.count, skipped=reason)
    try:
        distinct = dict.fromkeys(_SCHEMAS[kernel].model_validate(problem) for problem in problems)
    except ValidationError as error:
        first = error.errors()[0]
        subject = f"{first['loc'][0]}={first['input']}" if first["loc"] else "it"
        return LayerPlan(name, layer.count, skipped=f"{kernel} cannot take {subject}: {first['msg']}")
    return LayerPlan(name, layer.count, kernel, [essential_fields(problem) for problem in distinct])
