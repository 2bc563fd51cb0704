"""vLLM's Triton matmul for linear layers in FP8 with scales for blocks of 128×128."""

from typing import Any

import torch
from pydantic import BaseModel, Field, PositiveInt

from warptune.kernels import Cost, Tolerance
from warptune.kernels.engines.vllm.adapter import Adapter
from warptune.kernels.engines.vllm.config_files import device_label, format_label
from warptune.kernels.engines.vllm.operands import FP8, SCALE_BLOCK, Operand, product_tolerance, random_operand
from warptune.records import Config, Device, Scalar

_OUT_DTYPE = torch.bfloat16


class DenseProblem(BaseModel, frozen=True, title="vllm_block_fp8_matmul"):
    """out[m, n] = a[m, k] @ b[n, k].T, in bfloat16."""

    m: PositiveInt = Field(description="Tokens in the batch")
    n: PositiveInt = Field(description="The layer's outputs on one GPU")
    k: PositiveInt = Field(description="The layer's inputs on one GPU")

    @property
    def dtype(self) -> torch.dtype:
        return FP8

    @property
    def scale_block(self) -> int:
        return SCALE_BLOCK

    @property
    def rows_per_matrix(self) -> float:
        return self.m


class BlockFp8Matmul(Adapter):
    """The installed vLLM's Triton matmul for linear layers in block-scaled FP8."""

    name = "vllm_block_fp8_matmul"
    Problem = DenseProblem
    file = "model_executor/layers/quantization/utils/fp8_utils.py"
    function = "_w8a8_triton_block_scaled_mm"
    arguments = """
        A B C As Bs M N K group_n group_k
        stride_am stride_ak stride_bk stride_bn stride_cm stride_cn stride_As_m stride_As_k stride_Bs_k stride_Bs_n
        BLOCK_SIZE_M BLOCK_SIZE_N BLOCK_SIZE_K GROUP_SIZE_M A_LARGE B_LARGE C_LARGE
    """

    def file_name(self, problem: DenseProblem, device: Device) -> str:
        return f"N={problem.n},K={problem.k},device_name={device_label(device)}{format_label(SCALE_BLOCK)}.json"

    def rule_of_thumb(self, problem: DenseProblem, device: Device) -> Config:
        """vLLM has it inside its launcher, where it cannot be asked for."""
        tile = {"BLOCK_SIZE_M": 64, "BLOCK_SIZE_N": SCALE_BLOCK, "BLOCK_SIZE_K": SCALE_BLOCK}
        return {**tile, "GROUP_SIZE_M": 32, "num_warps": 4, "num_stages": 2}

    def skips(self, problem: DenseProblem, config: Any, device: Device) -> bool:
        nothing_to_group = problem.m <= config["BLOCK_SIZE_M"] and config["GROUP_SIZE_M"] > 1
        return nothing_to_group or super().skips(problem, config, device)

    def inputs(self, problem: DenseProblem, torch_device: torch.device) -> tuple[Any, ...]:
        a = random_operand((problem.m, problem.k), problem, torch_device, weights=False)
        return *a, *random_operand((problem.n, problem.k), problem, torch_device, weights=True)

    def output(self, problem: DenseProblem, torch_device: torch.device) -> torch.Tensor:
        return torch.empty(problem.m, problem.n, dtype=_OUT_DTYPE, device=torch_device)

    def reference(self, problem: DenseProblem, *inputs: Any) -> torch.Tensor:
        return Operand(*inputs[:2]).values(SCALE_BLOCK) @ Operand(*inputs[2:]).values(SCALE_BLOCK).T

    def tolerance(self, problem: DenseProblem) -> Tolerance:
        return product_tolerance(FP8, _OUT_DTYPE, problem.k)

    def launch(self, problem: DenseProblem, config: Any, out: torch.Tensor, *inputs: Any) -> None:
        a, a_scales, b, b_scales = inputs
        m, n, k = problem.m, problem.n, problem.k
        strides = [stride for matrix in (a, b.T, out, a_scales, b_scales.T) for stride in matrix.stride()]
        large = {"A_LARGE": m * k > 2**31, "B_LARGE": n * k > 2**31, "C_LARGE": m * n > 2**31}
        programs = -(-m // config["BLOCK_SIZE_M"]) * -(-n // config["BLOCK_SIZE_N"])
        run = self.triton_kernel()[(programs,)]
        run(a, b, out, a_scales, b_scales, m, n, k, SCALE_BLOCK, SCALE_BLOCK, *strides, **large, **config)

    def cost(self, problem: DenseProblem) -> Cost:
        m, n, k = problem.m, problem.n, problem.k
        return Cost(2 * m * n * k, (m + n) * k + m * n * _OUT_DTYPE.itemsize)

    def suites(self) -> dict[str, list[dict[str, Scalar]]]:
        return {"selftest": [{"m": 40, "n": 136, "k": 272}]}
