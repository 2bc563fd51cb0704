"""Epilogues: functions that a matmul applies to its results before they leave the registers."""

import inspect
import re
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from warptune.errors import InvalidInput
from warptune.kernels.core.kernel import NAME_PATTERN, NAME_RULE, Tolerance

REGISTERED: dict[str, "Epilogue"] = {}


class Epilogue(ABC):
    """Maps values and their coordinates to new values. A subclass with a `name` registers itself under it.

    `function` is a `@triton.jit` function `(values, rows, columns, inside, extras) -> values`. It gets a float32 tile,
    a column of its row numbers, a row of its column numbers, which elements lie inside the product, and a tuple of what
    `inputs` made. It also runs in Gluon kernels, so it cannot make tensors of its own with `tl.arange` or `tl.zeros`.
    """

    name: ClassVar[str]
    function: ClassVar[Any]
    # The first half of the product's columns goes through `function`, and is then multiplied by the second half.
    gated: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        if "name" in vars(cls):
            _check(cls)
            REGISTERED[cls.name] = cls()

    @abstractmethod
    def reference(self, problem: Any, values: torch.Tensor, *extras: Any, **_: Any) -> Any:
        """What `function` makes of the whole product, computed by PyTorch. `values` is in higher precision."""

    def inputs(self, problem: Any, torch_device: torch.device) -> Sequence[Any]:
        """Random tensors or numbers for `extras`. A tensor arrives as a pointer."""
        return ()

    def tolerance(self, problem: Any, product: Tolerance) -> Tolerance | Sequence[Tolerance]:
        """The error allowed, given that for the product. By default, for a function no steeper than 2."""
        return product._replace(absolute=2 * product.absolute)


class StoringEpilogue(Epilogue):
    """Does the storing itself: `function(values, rows, columns, inside, out, extras)` returns nothing.

    `out` is the pointer to what `output` made, or a tuple of them. The function sees each element exactly once.
    """

    @abstractmethod
    def output(self, problem: Any, torch_device: torch.device) -> Any:
        """An empty output tensor, or a tuple of them. `reference` mirrors it."""

    def initial(self, problem: Any, *extras: Any, **_: Any) -> Any:
        """The outputs' starting values, for a function that adds to them."""
        return None


def forget_unloaded() -> None:
    """Drops the epilogues of modules whose import failed further down, which frees their names."""
    for name, epilogue in list(REGISTERED.items()):
        if type(epilogue).__module__ not in sys.modules:
            del REGISTERED[name]


def _check(new: type[Epilogue]) -> None:
    title, stores_itself = new.__qualname__, issubclass(new, StoringEpilogue)
    if not isinstance(new.name, str) or not re.fullmatch(NAME_PATTERN, new.name):
        raise InvalidInput(f"{title}.name must be {NAME_RULE}")
    if not hasattr(getattr(new, "function", None), "fn"):
        raise InvalidInput(f"{title}.function must be a @triton.jit function")
    parameters = ["values", "rows", "columns", "inside", *["out"] * stores_itself, "extras"]
    if len(inspect.signature(new.function.fn).parameters) != len(parameters):
        raise InvalidInput(f"{title}.function must take ({', '.join(parameters)})")
    # `__abstractmethods__` is not set until the class is complete.
    if missing := [name for name in dir(new) if getattr(getattr(new, name, None), "__isabstractmethod__", False)]:
        raise InvalidInput(f"{title} lacks {', '.join(missing)}")
    if new.gated and stores_itself:
        raise InvalidInput(f"{title} does its own storing, so it cannot be gated")
    if new.name.lower() == "none":
        raise InvalidInput(f"{title} cannot be named {new.name!r}, which means no epilogue")
    # Problems name an epilogue in any letter case. A module that is loaded again replaces its own.
    for holder in (type(known) for name, known in REGISTERED.items() if name.lower() == new.name.lower()):
        if (holder.__module__, holder.__qualname__, holder.name) != (new.__module__, title, new.name):
            raise InvalidInput(f"the epilogue name {new.name!r} is taken by {holder.__qualname__}")
