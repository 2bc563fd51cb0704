"""Epilogues: functions that a matmul applies to its results before they leave the registers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import torch

from warptune.errors import InvalidInput
from warptune.kernels.kernel import Tolerance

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
        if "name" not in vars(cls):
            return
        if not hasattr(getattr(cls, "function", None), "fn"):
            raise InvalidInput(f"{cls.__qualname__}.function must be a @triton.jit function")
        needed = ("reference", "output") if hasattr(cls, "output") else ("reference",)
        if missing := [name for name in needed if getattr(getattr(cls, name), "__isabstractmethod__", False)]:
            raise InvalidInput(f"{cls.__qualname__} lacks {', '.join(missing)}")
        if cls.gated and hasattr(cls, "output"):
            raise InvalidInput(f"{cls.__qualname__} does its own storing, so it cannot be gated")
        taken = type(REGISTERED.get(cls.name, cls()))
        if cls.name == "none" or (taken.__module__, taken.__qualname__) != (cls.__module__, cls.__qualname__):
            raise InvalidInput(f"the epilogue name {cls.name!r} is taken")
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
