"""Names of element types, as problems spell them."""

from functools import cache
from typing import Annotated, Literal

import torch
from pydantic import BeforeValidator

_ALIASES = {
    "bf16": "bfloat16",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
    "tfloat32": "tf32",
}


def canonical_dtype(name: object) -> object:
    if not isinstance(name, str | torch.dtype):
        return name
    plain = str(name).strip().lower().removeprefix("torch.")
    return _ALIASES.get(plain, plain)


@cache
def torch_dtype(name: str) -> torch.dtype:
    """How elements of this type are stored."""
    dtype: torch.dtype = getattr(torch, "float32" if name == "tf32" else name)
    return dtype


# A problem's field for a floating-point type. It takes torch's names and the usual short ones.
DType = Annotated[Literal["bfloat16", "float16", "float32"], BeforeValidator(canonical_dtype)]
