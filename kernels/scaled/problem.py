"""What a scaled or a grouped matmul computes."""

from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import BaseModel, BeforeValidator, Field, model_validator

from warptune.kernels.common.addressing import VECTOR_BYTES
from warptune.kernels.common.sizes import LARGEST_SIZE
from warptune.kernels.core.dtypes import DType, canonical_dtype, torch_dtype
from warptune.kernels.core.kernel import Exact
from warptune.kernels.scaled.formats import FORMATS, SCALED_FORMATS
from warptune.kernels.scaled.formats.operand import OperandFormat

MOST_EXPERTS = 1024
_FORMAT = "How both operands and their scales are encoded"

Size = Annotated[int, Field(gt=0, le=LARGEST_SIZE)]
ScaledFormat = Literal[*SCALED_FORMATS]  # type: ignore[valid-type]
GroupedFormat = Literal[*FORMATS]  # type: ignore[valid-type]


class BaseProblem(BaseModel, frozen=True, extra="forbid"):
    """What both problems have. A scaled matmul is a grouped one with a single expert and no offsets."""

    grouped: ClassVar[bool] = False
    m: Size = Field(description="Rows of `a` and of the output: the tokens")
    n: Size = Field(description="Columns of `b` and of the output")
    k: Size = Field(description="Columns of `a` and rows of `b`. It counts values, also where two share a byte")
    format: str
    layout: Literal["nt", "nn"] = Field(
        default="nt", description="`nt` stores `b` with k contiguous, as `F.linear` does; `nn` with n contiguous"
    )
    swizzled: bool = Field(
        default=True,
        description="MX and NVFP4 scales lie in tiles of 128×4, as PyTorch has them for NVIDIA. `false` is row-major",
    )
    out_dtype: DType = Field(default="bfloat16", description="The output's type")

    @model_validator(mode="after")
    def _expressible(self) -> Self:
        packing = max(self.activations.element.packing, self.weights.element.packing)
        if self.k % packing:
            raise ValueError(f"k must be even for {self.format}, which packs two values along k into each byte")
        if self.weights.element.packing > 1 and self.layout == "nn":
            raise ValueError(f"layout must be nt for {self.format}, which packs two values along k into each byte")
        if not self.swizzled and not FORMATS[self.format].can_swizzle:
            raise ValueError(f"swizzled applies only to MX and NVFP4 scales, not to {self.format}")
        return self

    @property
    def activations(self) -> OperandFormat:
        return FORMATS[self.format].activations(self.m, self.k, False, self.groups * self.grouped, self.swizzled)

    @property
    def weights(self) -> OperandFormat:
        return FORMATS[self.format].weights(self.n, self.k, True, self.groups * self.grouped, self.swizzled)

    @property
    def output_dtype(self) -> torch.dtype:
        return torch_dtype(self.out_dtype)

    @property
    def groups(self) -> int:
        return 1

    @property
    def b_transposed(self) -> bool:
        return self.layout == "nt"

    def mixed_obstacle(self) -> str | None:
        """For an implementation that decodes both operands alike, and so may ask either about both."""
        a, b = self.activations, self.weights
        if (a.dtypes(), a.block_k) != (b.dtypes(), b.block_k):
            return f"it takes one encoding for both operands, and {self.format} has two"
        return None

    def tma_obstacle(self) -> str | None:
        """Why TMA cannot load the operands, or None."""
        a, b = self.activations, self.weights
        for operand, extent in (a, self.k), (b, self.k), (b, self.k if self.b_transposed else self.n):
            if operand.row_bytes(extent) % VECTOR_BYTES:
                return f"TMA needs rows that are multiples of 16 bytes, and one of {extent} values is not"
        if self.groups * max(self.n, self.k) > LARGEST_SIZE:
            return "all experts' rows together are past TMA's 32-bit coordinates"
        return None

    def tma_store_obstacle(self) -> str | None:
        if self.n * self.output_dtype.itemsize % VECTOR_BYTES:
            return "a TMA store writes on to the next 16 bytes, and the output's rows do not end there"
        return None


class ScaledProblem(BaseProblem, frozen=True, title="scaled_matmul"):
    """out = dequantise(a[m, k]) @ dequantise(b[k, n]) + bias, accumulated in float32."""

    format: Annotated[ScaledFormat, BeforeValidator(canonical_dtype)] = Field(default="fp8_block", description=_FORMAT)
    bias: bool = Field(default=False, description="Adds a vector of n, of the output's dtype")


class GroupedProblem(BaseProblem, frozen=True, title="grouped_matmul"):
    """Each expert's rows of a[m, k] times its own b[k, n]. `m` counts the rows of all experts."""

    grouped: ClassVar[bool] = True
    m: Size = Field(description="Rows of `a` and of the output, of all experts together")
    experts: Annotated[Exact, Field(gt=0, le=MOST_EXPERTS)] = Field(
        description=f"Each has its own `b`. Up to {MOST_EXPERTS:,}"
    )
    format: Annotated[GroupedFormat, BeforeValidator(canonical_dtype)] = Field(default="bfloat16", description=_FORMAT)
    out_dtype: DType = Field(
        default_factory=lambda fields: "float16" if fields.get("format") == "float16" else "bfloat16",
        description="The output's type: bfloat16, or float16 for that format, unless given",
    )

    @property
    def groups(self) -> int:
        return self.experts
