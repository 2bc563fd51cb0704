"""What a rotary embedding computes, and its tensors."""

from typing import Annotated, Literal, NamedTuple, Self

import torch
from pydantic import BaseModel, BeforeValidator, Field, model_validator

from warptune.kernels.common.sizes import LARGEST_SIZE
from warptune.kernels.core.dtypes import canonical_dtype
from warptune.kernels.core.kernel import Exact

Heads = Annotated[Exact, Field(gt=0, le=4096)]


class RotaryProblem(BaseModel, frozen=True, extra="forbid", title="rotary"):
    """out = x * cos + cat(-x2, x1) * sin in float32, for each head x = cat(x1, x2) of the queries and the keys."""

    m: int = Field(gt=0, le=LARGEST_SIZE, description="Tokens, of all sequences together")
    heads: Heads = Field(description="Query heads")
    head_dim: Annotated[Exact, Field(gt=0, le=1024, multiple_of=2)] = Field(description="Even, and at most 1,024")
    kv_heads: Heads = Field(default_factory=lambda fields: fields.get("heads"), description="`heads`, unless given")
    dtype: Annotated[Literal["bfloat16", "float16", "float32"], BeforeValidator(canonical_dtype)] = Field(
        default="bfloat16", description="Of all the tensors"
    )
    half_tables: bool = Field(default=False, description="`cos` and `sin` are half a head wide, and serve both halves")
    norm: bool = Field(default=False, description="Each head first goes through an RMS norm with a weight")
    inverse: bool = Field(default=False, description="The transposed map, which is the gradient")

    @model_validator(mode="after")
    def _fits_a_grid(self) -> Self:
        if self.m * (self.heads + self.kv_heads) > 2**30:
            raise ValueError("m times the heads of queries and keys may be at most 2^30")
        return self


class Tensors(NamedTuple):
    """`q` and `k` are [batch, heads, length, dim], and the outputs lie in memory as [batch, length, heads, dim].

    The tables are [batch or 1, length, dim or half of it], with any strides. The others' last axes are contiguous.
    """

    q_out: torch.Tensor
    k_out: torch.Tensor
    q: torch.Tensor
    k: torch.Tensor
    cos: torch.Tensor
    sin: torch.Tensor
    q_weight: torch.Tensor | None = None
    k_weight: torch.Tensor | None = None
    eps: float = 0.0
    weight_offset: float = 0.0
