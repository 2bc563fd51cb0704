"""What a scaled or a grouped matmul computes."""

from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import BaseModel, BeforeValidator, Field, model_validator

from warptune.kernels.common.addressing import VECTOR_BYTES
from warptune.kernels.common.sizes import LARGEST_SIZE
from warptune.kernels.core.dtypes import DType, canonical_dtype, torch_dtype
from warptune.kernels.core.kernel import Exact
from warptune.kernels.scaled.formats import FORMATS, SCALED_FORMATS, WEIGHT_ONLY_FORMATS
from warptune.kernels.scaled.formats.operand import OperandFormat
from warptune.kernels.scaled.formats.packed import GROUP_SIZES, Int4, Mxfp4Weights, PackedWeights

MOST_EXPERTS = 1024
_FORMAT = "How both operands and their scales are encoded"

Size = Annotated[int, Field(gt=0, le=LARGEST_SIZE)]
ScaledFormat = Literal[*SCALED_FORMATS, *WEIGHT_ONLY_FORMATS]  # type: ignore[valid-type]
GroupedFormat = Literal[*FORMATS]  # type: ignore[valid-type]
GroupSize = Literal[*GROUP_SIZES]  # type: ignore[valid-type]
HalfType = Annotated[Literal["bfloat16", "float16"], BeforeValidator(canonical_dtype)]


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
    group_size: GroupSize | None = Field(
        default_factory=lambda fields: GROUP_SIZES[-1] if fields.get("format") == "int4" else None,
        description="For `int4`, the values along k that share a scale: 128 unless given",
    )
    zero_points: bool = Field(default=False, description="For `int4`, each group has a zero point of its own, not 8")
    a_dtype: HalfType | None = Field(
        default_factory=lambda fields: "bfloat16" if fields.get("format") in WEIGHT_ONLY_FORMATS else None,
        description="For a weight-only format, the activations' type: bfloat16 unless given",
    )
    out_dtype: DType = Field(
        default_factory=lambda fields: (
            fields.get("a_dtype") or ("float16" if fields.get("format") == "float16" else "bfloat16")
        ),
        description="The output's type. Unless given, float16 if the activations are, and else bfloat16",
    )

    @model_validator(mode="after")
    def _expressible(self) -> Self:
        if (self.group_size is None) == (self.format == "int4") or (self.zero_points and self.format != "int4"):
            raise ValueError(f"int4 has a group_size and may have zero_points, and no other format: not {self.format}")
        if (self.a_dtype is None) == self.is_weight_only:
            raise ValueError(f"{' and '.join(WEIGHT_ONLY_FORMATS)} have an a_dtype, and no other format")
        if self.k % self.activations.element.packing:
            raise ValueError(f"k must be even for {self.format}, which packs two values along k into each byte")
        if self.weights.element.packing > 1 and self.layout == "nn":
            raise ValueError(f"layout must be nt for {self.format}, which packs two values along k into each byte")
        if not self.swizzled and not FORMATS[self.format].can_swizzle:
            raise ValueError(f"swizzled applies only to MX and NVFP4 scales, not to {self.format}")
        return self

    @property
    def activations(self) -> OperandFormat:
        kind = FORMATS[self.a_dtype or self.format].activations
        return kind(self.m, self.k, False, self.groups * self.grouped, self.swizzled)

    @property
    def weights(self) -> OperandFormat:
        if self.is_weight_only:
            return self.packed
        return FORMATS[self.format].weights(self.n, self.k, True, self.groups * self.grouped, self.swizzled)

    @property
    def is_weight_only(self) -> bool:
        return self.format in WEIGHT_ONLY_FORMATS

    @property
    def packed(self) -> PackedWeights:
        """The weights of a weight-only format."""
        experts = self.groups * self.grouped
        if self.group_size is None:
            return Mxfp4Weights(self.n, self.k, True, experts)
        return Int4(self.n, self.k, True, experts, group_size=self.group_size, has_zero_points=self.zero_points)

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
        if self.is_weight_only:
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

    @property
    def groups(self) -> int:
        return self.experts
