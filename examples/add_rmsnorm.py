"""A kernel of your own: a residual add fused with RMSNorm, in place and with two outputs.

warptune tune add_rmsnorm rows=64 width=1024 --kernels examples/add_rmsnorm.py
"""

from collections.abc import Callable
from typing import Any

import pydantic
import torch
import triton
import triton.language as tl

from warptune import Device
from warptune.kernels import Cost, DType, Kernel, target_of, torch_dtype

EPSILON = 1e-6


@triton.jit
def add_rmsnorm(x, weight, residual, normed, rows, width, epsilon, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, WIDTH)[None, :]
    at, inside = row * width + column, (row < rows) & (column < width)
    total = tl.load(x + at, inside, 0.0).to(tl.float32) + tl.load(residual + at, inside, 0.0).to(tl.float32)
    tl.store(residual + at, total, inside)
    scale = tl.rsqrt(tl.sum(total * total, axis=1, keep_dims=True) / width + epsilon)
    tl.store(normed + at, total * scale * tl.load(weight + column, column < width).to(tl.float32), inside)


class Rows(pydantic.BaseModel):
    rows: pydantic.PositiveInt
    width: int = pydantic.Field(gt=0, le=65536)
    dtype: DType = "bfloat16"


class AddRmsNorm(Kernel):
    """residual += x, then normed = rmsnorm(residual) * weight."""

    name = "add_rmsnorm"
    Problem = Rows

    def space(self, problem: Rows, device: Device) -> dict[str, list[int]]:
        return {"rows_per_program": [1, 2, 4, 8], "num_warps": [1, 2, 4, 8, 16]}

    def rejects(self, problem: Rows, config: dict[str, Any], device: Device) -> str | None:
        threads = config["num_warps"] * target_of(device).warp_size
        if config["rows_per_program"] * triton.next_power_of_2(problem.width) > 128 * threads:
            return "the rows do not fit in registers"
        return None

    def inputs(self, problem: Rows, torch_device: torch.device) -> list[torch.Tensor]:
        shapes = [(problem.rows, problem.width), (problem.width,), (problem.rows, problem.width)]
        return [torch.randn(shape, dtype=torch_dtype(problem.dtype), device=torch_device) for shape in shapes]

    def output(self, problem: Rows, torch_device: torch.device) -> tuple[torch.Tensor, ...]:
        shape, dtype = (problem.rows, problem.width), torch_dtype(problem.dtype)
        return tuple(torch.empty(shape, dtype=dtype, device=torch_device) for _ in ("residual", "normed"))

    def initial(self, problem: Rows, x: torch.Tensor, weight: torch.Tensor, start: torch.Tensor) -> Any:
        """The residual is updated in place, so every run starts from the same values. `normed` is only written."""
        return start, None

    def reference(self, problem: Rows, x: torch.Tensor, weight: torch.Tensor, start: torch.Tensor) -> Any:
        total = x.double() + start.double()
        return total, total * torch.rsqrt(total.square().mean(dim=1, keepdim=True) + EPSILON) * weight.double()

    def launch(self, problem: Rows, config: dict[str, Any], out: Any, *inputs: torch.Tensor) -> None:
        (x, weight, _), (residual, normed) = inputs, out
        block = config["rows_per_program"], triton.next_power_of_2(problem.width)
        add_rmsnorm[(triton.cdiv(problem.rows, block[0]),)](
            x, weight, residual, normed, problem.rows, problem.width, EPSILON, *block, num_warps=config["num_warps"]
        )

    def baselines(self, problem: Rows, *inputs: torch.Tensor) -> dict[str, Callable[[], object]]:
        x, weight, start = inputs
        return {"torch": lambda: torch.rms_norm(start + x, [problem.width], weight, EPSILON)}

    def cost(self, problem: Rows) -> Cost:
        elements = problem.rows * problem.width
        return Cost(flops=5 * elements, bytes_moved=4 * elements * torch_dtype(problem.dtype).itemsize)

    def suites(self) -> dict[str, list[dict[str, int]]]:
        return {"selftest": [{"rows": 37, "width": 200}]}
