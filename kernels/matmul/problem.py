"""What a matmul computes."""

from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, Field

from warptune.kernels.dtypes import canonical_dtype, torch_dtype
from warptune.kernels.parts.matrices import VECTOR_BYTES

# Leaves room for a tile's overhang in 32-bit coordinates.
Size = Annotated[int, Field(gt=0, le=2**31 - 2**16)]


class MatmulProblem(BaseModel, frozen=True, extra="forbid", title="matmul"):
    """out[m, n] = a[m, k] @ b[k, n], accumulated in float32."""

    m: Size
    n: Size
    k: Size
    dtype: Annotated[Literal["bfloat16", "float16", "float32", "tf32"], BeforeValidator(canonical_dtype)] = Field(
        default="bfloat16", description="tf32 is float32 data, multiplied with 10-bit mantissas"
    )
    layout: Literal["nt", "nn", "tn", "tt"] = Field(
        default="nt", description="A letter each for A and B: n is row-major, t is transposed. nt is F.linear's"
    )
    aligned: bool = Field(
        default=True,
        description="Tensors start on 16 bytes and any padding of rows is whole 16 bytes. Else any strides",
    )

    @property
    def element_bytes(self) -> int:
        return torch_dtype(self.dtype).itemsize

    @property
    def a_transposed(self) -> bool:
        return self.layout[0] == "t"

    @property
    def b_transposed(self) -> bool:
        return self.layout[1] == "t"

    def tma_obstacle(self) -> str | None:
        """Why TMA cannot load the operands, or None."""
        if not self.aligned:
            return "TMA needs bases and strides that are multiples of 16 bytes, and the problem is not aligned"
        for name in ("m" if self.a_transposed else "k", "k" if self.b_transposed else "n"):
            if getattr(self, name) * self.element_bytes % VECTOR_BYTES:
                return f"TMA needs rows that are multiples of 16 bytes, and {name}={getattr(self, name)} is not"
        return None
