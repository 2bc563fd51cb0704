"""What a matmul computes."""

from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, BeforeValidator, Field, field_validator, model_validator

from warptune.errors import unknown_name
from warptune.kernels.common import activations  # noqa: F401 (importing them registers them)
from warptune.kernels.common.addressing import VECTOR_BYTES
from warptune.kernels.common.sizes import LARGEST_SIZE
from warptune.kernels.core.dtypes import DType, canonical_dtype, torch_dtype
from warptune.kernels.core.epilogue import REGISTERED, Epilogue, StoringEpilogue

Size = Annotated[int, Field(gt=0, le=LARGEST_SIZE)]


def _list_epilogues(schema: dict[str, Any]) -> None:
    schema["enum"] = ["none", *REGISTERED]


class MatmulProblem(BaseModel, frozen=True, extra="forbid", title="matmul"):
    """out = epilogue(scale * (a[m, k] @ b[k, n]) + bias) + residual, accumulated in float32."""

    m: Size = Field(description="Rows of `a` and of the output: the tokens of a linear layer")
    n: Size = Field(description="Columns of `b`. With a gated epilogue it counts both halves, the gate's first")
    k: Size = Field(description="Columns of `a` and rows of `b`, over which the sum runs")
    dtype: Annotated[Literal["bfloat16", "float16", "float32", "tf32"], BeforeValidator(canonical_dtype)] = Field(
        default="bfloat16",
        description="The operands' type. `float32` has full precision; `tf32` is float32 data, with 10-bit mantissas",
    )
    layout: Literal["nt", "nn", "tn", "tt"] = Field(
        default="nt",
        description="A letter each for `a` and `b`: `n` is row-major, `t` is transposed. `nt` is `F.linear`'s",
    )
    epilogue: str = Field(
        default="none", description="The activation that is fused into the product", json_schema_extra=_list_epilogues
    )
    bias: bool = Field(default=False, description="Adds a vector of n")
    scale: bool = Field(default=False, description="Multiplies by one float32 in device memory")
    residual: bool = Field(default=False, description="Adds a matrix like the output")
    out_dtype: DType | None = Field(default=None, description="The output's type: the operands', unless given")
    aligned: bool = Field(
        default=True,
        description="Tensors start on 16 bytes, and any padding of rows is whole 16 bytes. `false` allows any strides",
    )

    @field_validator("epilogue")
    @classmethod
    def _registered(cls, name: str) -> str:
        for known in ("none", *REGISTERED):
            if name.lower() == known.lower():
                return known
        raise ValueError(unknown_name("epilogue", name, ["none", *REGISTERED]))

    @model_validator(mode="before")
    @classmethod
    def _one_spelling(cls, fields: Any) -> Any:
        """An output dtype that is the operands' own is the same problem as none."""
        if isinstance(fields, dict):
            operands = canonical_dtype(fields.get("dtype", "bfloat16"))
            if canonical_dtype(fields.get("out_dtype")) == ("float32" if operands == "tf32" else operands):
                return fields | {"out_dtype": None}
        return fields

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.gated and self.n % 2:
            raise ValueError(f"n must be even for {self.epilogue}: it counts the gate's half and its partner's")
        if self.stores_itself and (self.residual or self.out_dtype):
            raise ValueError(f"{self.epilogue} does its own storing, so residual and out_dtype do not apply")
        return self

    @property
    def fused(self) -> Epilogue | None:
        return REGISTERED.get(self.epilogue)

    @property
    def gated(self) -> bool:
        return self.fused is not None and self.fused.gated

    @property
    def stores_itself(self) -> bool:
        return isinstance(self.fused, StoringEpilogue)

    @property
    def parts(self) -> int:
        """How many accumulators an output tile has."""
        return 2 if self.gated else 1

    @property
    def width(self) -> int:
        """The output's columns."""
        return self.n // self.parts

    @property
    def element_bytes(self) -> int:
        return torch_dtype(self.dtype).itemsize

    @property
    def output_dtype(self) -> torch.dtype:
        return torch_dtype(self.out_dtype or self.dtype)

    @property
    def a_transposed(self) -> bool:
        return self.layout[0] == "t"

    @property
    def b_transposed(self) -> bool:
        return self.layout[1] == "t"

    @property
    def row_lengths(self) -> tuple[int, int]:
        """The extent of each operand's contiguous axis."""
        return self.m if self.a_transposed else self.k, self.k if self.b_transposed else self.width

    def tma_obstacle(self) -> str | None:
        """Why TMA cannot load the operands, or None."""
        if not self.aligned:
            return "TMA needs bases and strides that are multiples of 16 bytes, and the problem is not aligned"
        for extent in self.row_lengths:
            if extent * self.element_bytes % VECTOR_BYTES:
                return f"TMA needs rows that are multiples of 16 bytes, and one of {extent} elements is not"
        return None

    def tma_store_obstacle(self) -> str | None:
        if self.stores_itself:
            return f"{self.epilogue} does its own storing"
        if not self.aligned or self.width * self.output_dtype.itemsize % VECTOR_BYTES:
            return "a TMA store writes on to the next 16 bytes, and the output's rows do not end there"
        return None
