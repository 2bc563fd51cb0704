"""The problems that a model asks of the ops under `accelerate`, from running it so with no weights."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch

from warptune.errors import InvalidInput
from warptune.kernels.core.problems import essential_fields, parse_problem
from warptune.kernels.models.layers import Model
from warptune.kernels.models.meta_model import BATCH, LENGTH, MetaModel, cause, next_step, prompt, quietly, short_name
from warptune.kernels.models.quantisation import QuantisationConfig
from warptune.kernels.models.weightless import Weightless
from warptune.kernels.models.workload import LayerPlan, Workload, sequences
from warptune.records import Problem
from warptune.runtime import accelerate
from warptune.runtime.acceleration.experts import is_experts
from warptune.runtime.acceleration.linear import Conv1D
from warptune.runtime.acceleration.model import kind_of
from warptune.runtime.acceleration.patch import patch_of
from warptune.runtime.lookup.resolver import registry
from warptune.runtime.routing import route

# Such as all logits of a long prompt. With its reference, a larger product may not fit on a GPU.
_MOST_OUTPUTS = 2**31


class _Call(NamedTuple):
    """Of the trial run. `window` is that of the module."""

    path: str
    part: str
    kernel: str
    problem: Problem
    window: int
    is_decode: bool


def accelerated_plans(model: Model, workload: Workload, planned: list[LayerPlan]) -> list[LayerPlan]:
    """Those that `planned` lacks. There are none for a sharded model, whose tensors `accelerate` leaves to PyTorch."""
    if not (model.meta and model.quantisation) or max(model.parallelism.tp, model.parallelism.ep) > 1:
        return []
    try:
        calls = _calls(model.meta, model.dtype, model.quantisation)
    except Exception as error:
        return [LayerPlan("accelerate", 1, skipped=f"the model does not run without its weights ({cause(error)})")]
    generates = any(call.is_decode for call in calls)
    # A problem is listed once, for the first layer that has it.
    owners = {repr((entry.kernel, problem)): "" for entry in planned for problem in entry.problems}
    by_module: defaultdict[tuple[str, str, str], list[Problem]] = defaultdict(list)
    for call in calls:
        step = ("decode" if call.is_decode else "prefill") if call.kernel == "attention" else call.part
        name = f"{short_name(call.path)} (accelerate{'' if step == 'linear' else f': {step}'})"
        own = by_module[call.path, name, call.kernel]
        for problem in _at_size(call, model, workload, generates):
            if owners.setdefault(repr((call.kernel, problem)), name) == name and problem not in own:
                own.append(problem)
    plans: dict[str, LayerPlan] = {}
    for (_, name, kernel), problems in by_module.items():
        if problems:
            problems.sort(key=lambda problem: int(problem.get("m") or 0))
            count = plans[key].count if (key := repr((name, kernel, problems))) in plans else 0
            plans[key] = LayerPlan(name, count + 1, kernel, problems)
    return list(plans.values())


def _calls(meta: MetaModel, dtype: str, quantisation: QuantisationConfig) -> list[_Call]:
    """Of a short prompt, and of one more step."""
    model, calls, listed = meta.build(dtype), list[_Call](), list[tuple[str, Problem]]()
    is_decode = False

    def noting(path: str, module: Any, took: Callable[[str, object], bool], part: str, outcome: object) -> bool:
        window = meta.window_of(module) if part == "attention" else 0
        calls.extend(_Call(path, part, kernel, problem, window, is_decode) for kernel, problem in listed)
        listed.clear()
        return took(part, outcome)

    for path, module in model.named_modules():
        if _is_quantised(model, path, module, quantisation):
            module.forward = module.forward  # As a quantiser's layer has code of its own, which `accelerate` leaves.
    with quietly(), route.listing(lambda *call: listed.append(call)):
        for path, module in accelerate(model).named_modules():
            if patch := patch_of(module):
                patch.took = partial(noting, path, module, patch.took)
        with torch.no_grad(), Weightless():
            if inputs := next_step(model, model(**prompt(model))):
                is_decode = True
                model(**inputs)
    return calls


def _is_quantised(model: Any, path: str, module: Any, quantisation: QuantisationConfig) -> bool:
    if is_experts(module):
        return any(quantisation.of_experts(path, "gate_proj" if module.has_gate else "up_proj"))
    is_head = module is model.get_output_embeddings()
    is_linear = isinstance(module, torch.nn.Linear) or kind_of(module) is Conv1D
    return is_linear and quantisation.of("lm_head" if is_head else path) is not None


def _at_size(call: _Call, model: Model, workload: Workload, generates: bool) -> Iterator[Problem]:
    """The call's problem at each of the workload's steps."""
    if call.is_decode:
        steps = [(batch, workload.keys(model)) for batch in workload.batches]
    else:
        steps = [sequences(model, tokens) for tokens in (workload.prompts if generates else workload.tokens)]
    for batch, length in steps:
        fields: Any = call.problem | (sizes := _sizes(call, batch, length) or {})
        if sizes and fields.get("m", 1) * fields.get("n", 1) <= _MOST_OUTPUTS:
            with suppress(InvalidInput):  # PyTorch's op would run.
                yield essential_fields(parse_problem(registry().get(call.kernel), fields))


def _sizes(call: _Call, batch: int, length: int) -> Problem | None:
    """For sequences of `length`, of which a decode step adds the last token. None if PyTorch's op would run."""
    problem: Any = call.problem
    if call.kernel != "attention":
        rows, traced_length = problem["m"], LENGTH + call.is_decode
        follows = [(BATCH * traced_length, batch * length), (BATCH, batch), (1, 1)]
        return next({"m": rows // traced * size} for traced, size in follows if rows % traced == 0)
    # A cache keeps only a window's keys. A prompt has a mask only if it is longer than the window.
    if problem["q_len"] == 1:
        keys = 1 if problem["kv_len"] == 1 else min(length, call.window or length)
        return {"batch": batch, "kv_len": keys, "window": 0}
    window = call.window if length > call.window else 0
    if window and not problem["causal"]:
        return None
    return {"batch": batch, "q_len": length, "kv_len": length, "window": window}
