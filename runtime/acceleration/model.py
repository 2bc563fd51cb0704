"""`accelerate`, and its report."""

import re
from collections import Counter
from typing import NamedTuple, TypeVar

import torch
from torch import nn
from triton import knobs

from warptune.errors import InvalidInput
from warptune.runtime.acceleration import weights
from warptune.runtime.acceleration.experts import Experts, is_experts
from warptune.runtime.acceleration.fusions import RULES, Fusions
from warptune.runtime.acceleration.linear import Conv1D, Linear
from warptune.runtime.acceleration.norms import Norm, form_of
from warptune.runtime.acceleration.patch import Patch, owner_of, patch_of
from warptune.runtime.acceleration.source import rewritten
from warptune.runtime.lookup.resolver import registry
from warptune.runtime.routing.route import background, listeners
from warptune.runtime.routing.rule import mode

_Model = TypeVar("_Model", bound=nn.Module)
_LINEAR: dict[object, type[Patch]] = {
    ("torch.nn.modules.linear", "Linear.forward"): Linear,
    ("transformers.pytorch_utils", "Conv1D.forward"): Conv1D,
}
# Classes that a reader of the report would look for.
_EXPECTED = re.compile("Linear|Conv1D|Attention$|RMSNorm|Experts")


def accelerate(model: _Model, *, undo: bool = False) -> _Model:
    """Routes the model's linear layers, attention and experts to our kernels, and fuses what pays. It works in place.

    PyTorch's own op runs wherever ours is not known to be faster, or is still being built. `undo` restores the model.
    """
    modules = [module for _, module in _named_modules(model)]
    if undo:
        for module in modules:
            _restore(module)
        return model
    is_wanted = mode() != "never"
    if is_wanted and not (listeners or knobs.runtime.interpret) and any(each.is_cuda for each in model.parameters()):
        background()
    registry()  # The first call would load it.
    for module in modules:
        if (patch := owner_of(module)) and type(module).forward is not patch.stock:
            patch.uninstall()
        if patch := owner_of(module):
            patch.install()
        elif "forward" not in vars(module) and (kind := kind_of(module)):
            kind(module).install()
    for patch in filter(None, map(patch_of, modules if is_wanted else ())):
        patch.join_weights()
    torch.cuda.empty_cache()  # Where the weights lay.
    return model


def _named_modules(model: nn.Module) -> list[tuple[str, nn.Module]]:
    if not isinstance(model, nn.Module):
        raise InvalidInput(f"the model must be a torch.nn.Module, not {type(model).__name__}", "model")
    return [(name, module) for name, module in model.named_modules() if not isinstance(module, torch.jit.ScriptModule)]


def kind_of(module: nn.Module) -> type[Patch] | None:
    forward = type(module).forward
    # Not by `__module__`, which another library's wrapper would have copied.
    origin = getattr(forward, "__globals__", {}).get("__name__"), getattr(forward, "__qualname__", None)
    if origin in _LINEAR:
        return _LINEAR[origin]
    if is_experts(module):
        return Experts
    if form_of(forward, getattr(type(module), "_norm", None)):
        return Norm
    return Fusions if rewritten(forward, RULES) else None


def _restore(module: nn.Module) -> None:
    if patch := owner_of(module) or patch_of(module):
        patch.uninstall()
    weights.separate(module)


def _only_wraps(module: nn.Module) -> bool:
    """As an adapter wraps a linear layer, and BERT's attention its self-attention."""
    part = "attention" if "Attention" in type(module).__name__ else "linear"
    return any(part in patch.parts for patch in map(owner_of, module.children()) if patch)


class Entry(NamedTuple):
    """`modules` has `*` for a layer's number. `reason` says why PyTorch ran these calls, and is None for ours."""

    modules: str
    part: str
    calls: int
    reason: str | None


class Report(list[Entry]):
    def __str__(self) -> str:
        rows = [("Modules", "Part", "Calls", "Ran on")]
        for modules, part, calls, reason in self:
            ran_on = "warptune" if reason is None else f"PyTorch: {reason}" if calls else reason
            rows.append((modules or "(the model)", part, f"{calls:,}", ran_on))
        first, second, third = (max(len(row[column]) for row in rows) for column in range(3))
        return "\n".join(f"{a:{first}}  {b:{second}}  {c:>{third}}  {d}" for a, b, c, d in rows)


def acceleration_report(model: nn.Module) -> Report:
    """What `accelerate` took over in the calls so far, and what it left and why. It prints as a table."""
    counts: Counter[tuple[str, str, str | None]] = Counter()
    for name, module in _named_modules(model):
        name, kind = re.sub(r"(?<![^.])\d+(?![^.])", "*", name), type(module).__name__
        if patch := owner_of(module):
            for (part, reason), calls in list(patch.calls.items()):
                counts[name, part, reason] += calls
            for part in patch.parts:
                if patch.aside:
                    counts[name, part, f"left: {patch.aside}"] += 0
                elif not any(called == part for called, _ in list(patch.calls)):
                    counts[name, part, "not called, or fused into its parent"] += 0
        elif _EXPECTED.search(kind) and not _only_wraps(module):
            reason = f"left: {kind}'s code is not of a known form"
            if "forward" in vars(module):
                reason = "left: something else has replaced its forward"
            elif kind_of(module):
                reason = "left: it has not been accelerated"
            counts[name, kind, reason] += 0
    return Report(Entry(name, part, calls, reason) for (name, part, reason), calls in counts.items())
