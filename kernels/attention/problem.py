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

    batch: Size = Field(description="Sequences")
    heads: Heads = Field(description="Query heads")
    q_len: Size = Field(description="Queries of each sequence: 1 for decode. There may be more than keys")
    kv_len: Size = Field(description="Keys of each sequence")
    head_dim: HeadDim = Field(description="The width of a query and a key: a multiple of 8, from 32 to 512")
    kv_heads: Heads = Field(
        default_factory=lambda fields: fields.get("heads"),
        description="`heads`, unless given, which it divides. Neighbouring query heads share one; 1 is multi-query",
    )
    v_head_dim: HeadDim = Field(
        default_factory=lambda fields: fields.get("head_dim"),
        description="`head_dim`, unless given, and at most that. The width of the values and the output",
    )
    causal: bool = Field(default=False, description="A query sees no key after its position")
    window: Annotated[Exact, Field(ge=0, le=LARGEST_SIZE)] = Field(
        default=0, description="A query sees only keys less than so far from its position. 0 for no limit"
    )
    dtype: Annotated[Literal["bfloat16", "float16"], BeforeValidator(canonical_dtype)] = Field(
        default="bfloat16", description="The type of the queries, keys, values and output"
    )
    layout: Literal["bhsd", "bshd"] = Field(
        default="bhsd", description="The order in memory of batch, heads, sequence and dim"
    )
    lengths: bool = Field(default=False, description="Each sequence has its own lengths, up to `q_len` and `kv_len`")
    page_size: Annotated[Exact, Field(ge=0, le=2**16)] = Field(
        default=0, description="The keys in each page of a paged cache, up to 65,536. 0 for a contiguous one"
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
