"""What stands in for a module's `forward`. The module keeps its class, its parameters and its hooks."""

import weakref
from collections import defaultdict
from operator import attrgetter
from typing import Any

import torch
from torch import nn
from torch.compiler import is_compiling
from torch.fx import Proxy
from torch.nn.modules import module as all_modules

from warptune.runtime.acceleration.listing import run_listing
from warptune.runtime.bounded_cache import BoundedCache
from warptune.runtime.routing import route

IN_TRAINING = "it needs a gradient"
NOT_JOINED = "its weights are not side by side in 16 bits on a GPU; if they have moved, accelerate it again"
_MOST_INPUTS = 256
_patches: "weakref.WeakSet[Patch]" = weakref.WeakSet()


class Patch:
    """It is the instance attribute `forward`. It holds the module weakly, so that `del model` frees the weights.

    Deciding takes the host some microseconds for each part. So an input for which the rule has left all to PyTorch goes
    straight to the stock code, and on a device where nothing can be ours the patches step aside altogether.
    """

    # What it may take over, for the report.
    parts: tuple[str, ...] = ()

    def __init__(self, module: nn.Module) -> None:
        self._module = weakref.ref(module)
        # Another library may yet replace it, or the module's class.
        self.stock: Any = type(module).forward
        # Calls by part, and by the reason for which PyTorch ran them. That is None for ours.
        self.calls: defaultdict[tuple[str, str | None], int] = defaultdict(int)
        self.aside: str | None = None
        # By input: the parts and their reasons if all are PyTorch's for good, and nothing if any has been ours.
        self._inputs: BoundedCache[object, list[tuple[str, str | None]]] = BoundedCache(_MOST_INPUTS)
        self._outcomes: list[tuple[str, str | None]] | None = None
        _patches.add(self)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        module: Any = self._module()
        if is_compiling() or type(module).forward is not self.stock:
            return type(module).forward(module, *arguments, **options)
        if route.listeners:
            return run_listing(self.run, module, *arguments, **options)
        x = arguments[0] if arguments else options.get("hidden_states")
        if type(x) is not torch.Tensor or x.is_nested:
            if any(isinstance(each, Proxy) for each in (*arguments, *options.values())):
                return type(module).forward(module, *arguments, **options)
            return self.run(module, *arguments, **options)
        if left := self._inputs.get(key := (x.shape, x.dtype, torch.is_grad_enabled(), route.epoch)):
            for outcome in left:
                self.calls[outcome] += 1
            return type(module).forward(module, *arguments, **options)
        if left is not None:
            return self.run(module, *arguments, **options)
        outcomes: list[tuple[str, str | None]] = []
        self._outcomes = outcomes
        try:
            result = self.run(module, *arguments, **options)
        finally:
            self._outcomes = None
        if any(reason is None for _, reason in outcomes):
            self._inputs.put(key, [])
        elif outcomes and all(why in route.verdicts or why in (IN_TRAINING, NOT_JOINED) for _, why in outcomes):
            self._inputs.put(key, outcomes)
        return result

    def run(self, module: Any, /, *arguments: Any, **options: Any) -> Any:
        raise NotImplementedError

    def took(self, part: str, outcome: object) -> bool:
        """Counts a call. Its outcome is a result, or the reason that there is none."""
        reason = outcome if type(outcome) is str else None
        self.calls[part, reason] += 1
        if (outcomes := self._outcomes) is not None:
            outcomes.append((part, reason))
        if reason in route.hopeless and not self.aside:
            device = self._device()
            for patch in [each for each in _patches if each._device() == device] if device else [self]:
                if patch_of(module := patch._module()) is patch:
                    patch.aside = reason
                    vars(module).pop("forward", None)
        return reason is None

    def install(self) -> None:
        self.aside = None
        self._inputs.clear()
        attributes = vars(self._module())
        attributes.setdefault("forward", self)
        attributes.update(_replicate_for_data_parallel=self.replicate, _apply=self.apply, __reduce_ex__=self.reduce)

    def uninstall(self) -> None:
        self._remove_from(vars(self._module()))

    def _remove_from(self, attributes: dict[str, Any]) -> None:
        for name in OVERRIDDEN:
            if getattr(found := attributes.get(name), "__self__", found) is self:
                del attributes[name]

    def join_weights(self) -> None:
        """Of the layers that it fuses."""

    def apply(self, *arguments: Any, **options: Any) -> Any:
        """In place of `_apply`, by which `to` and its like give each weight new memory."""
        module: Any = self._module()
        type(module)._apply(module, *arguments, **options)
        self.install()
        self.join_weights()
        return module

    def _device(self) -> torch.device | None:
        module = self._module()
        return None if module is None else next((each.device for each in module.parameters()), None)

    def replicate(self) -> nn.Module:
        """`nn.DataParallel` copies a module's attributes, and ours would call the original."""
        module: Any = self._module()
        replica: nn.Module = type(module)._replicate_for_data_parallel(module)
        for name in OVERRIDDEN:
            vars(replica).pop(name, None)
        return replica

    def reduce(self, protocol: int) -> Any:
        """In place of `__reduce_ex__`. A copy gets a patch of its own, as this one would run the original's weights."""
        module: Any = self._module()
        kind: Any = type(module)
        match reduced := kind.__reduce_ex__(module, protocol):
            case (make, arguments, dict(state), *rest):
                self._remove_from(state := dict(state))
                if kind.forward is self.stock and not route.listeners:
                    make, arguments = _with_patch, (type(self), make, arguments)
                return make, arguments, state, *rest
        return reduced

    # `inspect` and `torch.export` read these of a `forward`.
    __wrapped__ = property(lambda self: self.stock.__get__(self._module()))
    __name__, __code__ = property(attrgetter("stock.__name__")), property(attrgetter("stock.__code__"))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._module(),)


OVERRIDDEN = "forward", "_replicate_for_data_parallel", "_apply", "__reduce_ex__"


def _with_patch(kind: type[Patch], make: Any, arguments: tuple[Any, ...]) -> Any:
    kind(module := make(*arguments)).install()
    return module


def patch_of(module: object) -> Any:
    found = getattr(module, "__dict__", {}).get("forward")
    return found if isinstance(found, Patch) else None


def owner_of(module: nn.Module) -> Any:
    """Its patch, even one that has stepped aside."""
    found = getattr(vars(module).get("_apply"), "__self__", None)
    return found if isinstance(found, Patch) else None


def may_bypass(module: Any, kind: type[Patch]) -> bool:
    """Whether calling the module would run a patch of this kind and nothing else, so a fused op may do its work."""
    attributes = getattr(module, "__dict__", {})  # Quicker to read than a module's attributes.
    return isinstance(patch := attributes.get("forward"), kind) and not (
        type(module).forward is not patch.stock
        or "parametrizations" in attributes["_modules"]
        or attributes["_forward_hooks"]
        or attributes["_forward_pre_hooks"]
        or attributes["_backward_hooks"]
        or attributes["_backward_pre_hooks"]
        or all_modules._global_forward_hooks
        or all_modules._global_forward_pre_hooks
        or all_modules._global_backward_hooks
        or all_modules._global_backward_pre_hooks
    )


def wants_gradient(*tensors: torch.Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)
