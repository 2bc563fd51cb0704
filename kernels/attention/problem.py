"""What an attention computes."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from warptune.kernels.common.sizes import LARGEST_SIZE
from warptune.kernels.core.dtypes import canonical_dtype
from warptune.kernels.core.kernel import Exact

Size = Annotated[int, Field(gt=0, le=LARGEST_SIZE)]
Heads = Annotated[Exact, Field(gt=0, le=4096)]
HeadDim = Annotated[Exact, Field(ge=32, le=576, multiple_of=8)]
FP8_DTYPES = ("float8_e4m3fn", "float8_e5m2")
_MOST_PACKED = 2**20  # sequences


def rounded_length(field: str, length: int) -> int:
    """`q_len` or `kv_len`, up by less than a sixteenth or to 64 keys. Those that round alike get the same splits."""
    step = 1 << max(6 if field == "kv_len" else 0, (length - 1).bit_length() - 5)
    return min(-(-length // step) * step, LARGEST_SIZE)


class AttentionProblem(BaseModel, frozen=True, extra="forbid", title="attention"):
    """out = softmax(scale * q @ k.T) @ v. A sequence's last query lines up with its last key.

    So query i lies at position p = i + keys - queries, by that sequence's own lengths. A row that sees no key is zeros.
    """

    batch: Size = Field(description="Sequences")
    heads: Heads = Field(description="Query heads")
    q_len: Size = Field(description="Queries of each sequence: 1 for decode. There may be more than keys")
    kv_len: Size = Field(description="Keys of each sequence")
    head_dim: HeadDim = Field(description="The width of a query and a key: a multiple of 8, from 32 to 576")
    kv_heads: Heads = Field(
        default_factory=lambda fields: fields.get("heads"),
        description="A divisor of `heads`, and by default equal. Neighbouring query heads share one; 1 is multi-query",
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
        default="bfloat16", description="The type of the queries and the output"
    )
    packed: bool = Field(
        default=False,
        description="The sequences lie end to end, at offsets on the device. `q_len` and `kv_len` are the longest",
    )
    layout: Literal["bhsd", "bshd"] = Field(
        default_factory=lambda fields: "bshd" if fields.get("packed") else "bhsd",
        description="The order in memory of batch, heads, sequence and dim. Unless given, `bhsd`, or `bshd` if packed",
    )
    lengths: bool = Field(default=False, description="Each sequence has its own lengths, up to `q_len` and `kv_len`")
    page_size: Annotated[Exact, Field(ge=0, le=2**16)] = Field(
        default=0, description="The keys in each page of a paged cache, up to 65,536. 0 for a contiguous one"
    )
    lse: bool = Field(default=False, description="Also gives each row's log-sum-exp")
    left_padding: bool = Field(default=False, description="Each sequence's keys begin at an index of its own")
    softcap: float = Field(
        default=0.0, ge=0, le=2**20, description="A scaled score s becomes softcap * tanh(s / softcap). 0 for no cap"
    )
    sinks: bool = Field(default=False, description="Each head has one more logit in its softmax, which has no value")
    latent: bool = Field(
        default=False, description="The values are the keys' first `v_head_dim` columns, in the same memory"
    )
    kv_dtype: Annotated[
        Literal["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"], BeforeValidator(canonical_dtype)
    ] = Field(
        default_factory=lambda fields: fields.get("dtype"),
        description="The type of the keys and values: `dtype`, unless it is FP8, which has scales",
    )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.heads % self.kv_heads:
            raise ValueError(f"kv_heads must divide heads, and {self.kv_heads} does not divide {self.heads}")
        if self.v_head_dim > self.head_dim:
            raise ValueError(f"v_head_dim may be at most head_dim, {self.head_dim}")
        if self.kv_dtype not in (self.dtype, *FP8_DTYPES):
            raise ValueError(f"kv_dtype must be FP8, or {self.dtype} as dtype is")
        if self.fp8 and (self.head_dim % 16 or self.v_head_dim % 16):
            raise ValueError("with an FP8 cache, head_dim and v_head_dim must be multiples of 16")
        if 0 < self.softcap < 2**-20:
            raise ValueError(f"softcap must be 0 or at least 2**-20, not {self.softcap}")
        if self.packed and (self.left_padding or (self.lengths and not self.page_size)):
            raise ValueError("packed sequences have no left padding, and have lengths only for a paged cache")
        if self.packed and self.batch > _MOST_PACKED:
            raise ValueError(f"at most {_MOST_PACKED:,} sequences can be packed, not {self.batch:,}")
        return self

    @property
    def fp8(self) -> bool:
        return self.kv_dtype in FP8_DTYPES

    @property
    def ragged(self) -> bool:
        """Whether the sequences may differ."""
        return self.lengths or self.packed or self.left_padding

    @property
    def group(self) -> int:
        """The query heads that share a head of keys and values."""
        return self.heads // self.kv_heads
