"""What an attention computes."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from warptune.kernels.common.sizes import LARGEST_SIZE
from warptune.kernels.core.dtypes import canonical_dtype
from warptune.kernels.core.kernel import Exact

Size = Annotated[int, Field(gt=0, le=LARGEST_SIZE)]
Heads = Annotated[Exact, Field(gt=0, le=4096)]
HeadDim = Annotated[Exact, Field(ge=32, le=512, multiple_of=8)]


class AttentionProblem(BaseModel, frozen=True, extra="forbid", title="attention"):
    """out = softmax(scale * q @ k.T) @ v. A sequence's last query lines up with its last key.

    So query i lies at position p = i + keys - queries, by that sequence's own lengths. A row that sees no key is zeros.
    """

    batch: Size
    heads: Heads
    q_len: Size
    kv_len: Size
    head_dim: HeadDim
    kv_heads: Heads = Field(default_factory=lambda fields: fields.get("heads"), description="heads, unless given")
    v_head_dim: HeadDim = Field(
        default_factory=lambda fields: fields.get("head_dim"), description="head_dim, unless given"
    )
    causal: bool = Field(default=False, description="A query sees no key after its position")
    window: Annotated[Exact, Field(ge=0, le=LARGEST_SIZE)] = Field(
        default=0, description="A query sees only keys less than so far from its position. 0 for no limit"
    )
    dtype: Annotated[Literal["bfloat16", "float16"], BeforeValidator(canonical_dtype)] = "bfloat16"
    layout: Literal["bhsd", "bshd"] = Field(default="bhsd", description="The order of the axes in memory")
    lengths: bool = Field(default=False, description="Each sequence has its own lengths, up to q_len and kv_len")
    page_size: Annotated[Exact, Field(ge=0, le=2**16)] = Field(
        default=0, description="The keys in each page of a paged cache. 0 for a contiguous one"
    )
    lse: bool = Field(default=False, description="Also gives each row's log-sum-exp")

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads must divide heads, and {self.kv_heads} does not divide {self.heads}")
        if self.v_head_dim > self.head_dim:
            raise ValueError(f"v_head_dim may be at most head_dim, {self.head_dim}")
        return self

    @property
    def group(self) -> int:
        """The query heads that share a head of keys and values."""
        return self.heads // self.kv_heads
