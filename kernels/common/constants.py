"""A group of compile-time constants that is passed to a kernel as one argument."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl


@dataclass(frozen=True)
class Constants:
    """Subclass it as a frozen dataclass, and pass the instance for a `tl.constexpr` parameter."""

    def __post_init__(self) -> None:
        # The compiler wants each attribute to be a constant too; the interpreter wants plain values.
        if not triton.knobs.runtime.interpret:
            for name, value in vars(self).items():
                object.__setattr__(self, name, tl.constexpr(value))


def plain(constant: Any) -> Any:
    """An attribute of `Constants`, as the host wants it."""
    return getattr(constant, "value", constant)
