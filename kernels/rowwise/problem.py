"""What `rms_norm` and `quantise` compute."""

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from warptune.kernels.common.sizes import LARGEST_SIZE, next_power_of_two
from warptune.kernels.core.dtypes import DType, canonical_dtype
from warptune.kernels.core.kernel import Exact
from warptune.kernels.scaled.formats import FORMATS
from warptune.kernels.scaled.formats.operand import OperandFormat

MOST_EXPERTS = 1024
ACTIVATION_FORMATS = [name for name, each in FORMATS.items() if each.activations.scale]

Rows = Annotated[int, Field(gt=0, le=LARGEST_SIZE)]
# A config is cut to its row's length, so another length's result is no guide.
Length = Annotated[Exact, Field(gt=0, le=LARGEST_SIZE // 2)]
ActivationFormat = Literal[*ACTIVATION_FORMATS]  # type: ignore[valid-type]
WeightType = Annotated[Literal["bfloat16", "float16", "float32", "none"], BeforeValidator(canonical_dtype)]


class NormProblem(BaseModel, frozen=True, extra="forbid", title="rms_norm"):
    """out = h / sqrt(mean(h²) + eps) * (weight + weight_offset) in float32, for each row h of x + residual."""

    m: Rows = Field(description="Rows: the tokens, or the tokens times the heads")
    n: Length = Field(description="Values in each row. It is matched exactly")
    dtype: DType = Field(default="bfloat16", description="Of `x`, the residual and the outputs")
    weight: WeightType = Field(
        default_factory=lambda fields: fields.get("dtype"),
        description="The weight's type, which is `dtype` unless given, or `none` for no weight",
    )
    residual: bool = Field(default=False, description="Adds a residual first. The sum is a second output")

    @property
    def k(self) -> int:
        return self.n

    @property
    def fused(self) -> str:
        return "rms_norm"

    @property
    def operand(self) -> None:
        return None

    @property
    def needs_whole_rows(self) -> bool:
        return True


def _usual_weight(fields: dict[str, Any]) -> Any:
    return fields.get("dtype") if fields.get("fused") == "rms_norm" else "none"


class QuantiseProblem(BaseModel, frozen=True, extra="forbid", title="quantise"):
    """Activations [m, k] as the left operand of a scaled or grouped matmul, after what is fused before."""

    m: Rows = Field(description="Rows: the tokens")
    k: Length = Field(description="Values in each row of the output. It is matched exactly")
    format: ActivationFormat = Field(default="fp8_block", description="How the values and their scales are encoded")
    fused: Literal["none", "rms_norm", "swiglu"] = Field(
        default="none", description="What is computed first. For `swiglu` a row has the gate's k values, then k more"
    )
    dtype: DType = Field(default="bfloat16", description="Of the input. What is fused is rounded to it, in 16 bits")
    weight: WeightType = Field(
        default_factory=_usual_weight,
        description="The type of the norm's weight, which is `dtype` unless given, or `none` for no weight",
    )
    residual: bool = Field(default=False, description="Adds a residual before the norm. The sum is one more output")
    swizzled: bool = Field(default=True, description="MX and NVFP4 scales lie in tiles of 128×4. `false` is row-major")
    experts: Annotated[Exact, Field(ge=0, le=MOST_EXPERTS)] = Field(
        default=0, description="Of a grouped product whose scales depend on its offsets: swizzled ones, and NVFP4's"
    )

    @model_validator(mode="after")
    def _expressible(self) -> Self:
        if self.k % self.operand.element.packing:
            raise ValueError(f"k must be even for {self.format}, which packs two values along k into each byte")
        if not self.swizzled and not self.operand.is_microscaled:
            raise ValueError(f"swizzled applies only to MX and NVFP4 scales, not to {self.format}")
        if self.experts and not (self.operand.tiled or self.operand.has_tensor_scale):
            raise ValueError("experts applies only to swizzled MX scales and to NVFP4: no others depend on the routing")
        if self.fused != "rms_norm" and (self.residual or self.weight != "none"):
            raise ValueError("residual and weight apply only with fused=rms_norm")
        if self.fused != "none" and self.dtype == "float32":
            raise ValueError(f"{self.fused} is fused only for bfloat16 and float16")
        return self

    @property
    def operand(self) -> OperandFormat:
        return FORMATS[self.format].activations(self.m, self.k, False, self.experts, self.swizzled)

    @property
    def needs_whole_rows(self) -> bool:
        return self.fused == "rms_norm" or not self.operand.block_k


RowProblem = NormProblem | QuantiseProblem


def with_rounded_rows(problem: RowProblem) -> RowProblem:
    """No config depends on `m` closely, so a program needs one lookup for each doubling."""
    return problem.model_copy(update={"m": min(LARGEST_SIZE, next_power_of_two(problem.m))})
