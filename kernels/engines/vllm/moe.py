"""vLLM's Triton kernel for mixtures of experts. One config serves both of a layer's products, so both are timed."""

import math
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import BaseModel, Field, PositiveInt, model_validator

from warptune.kernels import Cost, DType, Exact, Tolerance, target_of, torch_dtype
from warptune.kernels.engines.vllm.adapter import FROM_FOLDER, Adapter
from warptune.kernels.engines.vllm.config_files import FOLDER_VARIABLE, device_label, format_label
from warptune.kernels.engines.vllm.installed import load_function, unsupported
from warptune.kernels.engines.vllm.moe_launch import (
    ARGUMENTS,
    Assignment,
    Product,
    assign,
    launch_product,
    random_routing,
)
from warptune.kernels.engines.vllm.operands import FP8, SCALE_BLOCK, Operand, product_tolerance, random_operand
from warptune.records import Config, Device, Scalar

_FINEST_SCALE_BLOCK = 32
DEFAULT_FUNCTION = "get_default_config"


class MoeProblem(BaseModel, frozen=True, title="vllm_fused_moe"):
    """Both products of a gated layer: each token by [2n, k] at each of its experts, and the activations by [k, n]."""

    m: PositiveInt = Field(description="Tokens in the batch")
    n: PositiveInt = Field(description="An expert's intermediate size on one GPU: the N of vLLM's file names")
    k: PositiveInt = Field(description="The model's hidden size")
    experts: Annotated[Exact, Field(gt=0, description="Experts on one GPU")]
    top_k: Annotated[Exact, Field(gt=0, description="Experts for each token")]
    format: Annotated[Literal["bfloat16", "float16", "fp8_block"], *DType.__metadata__] = Field(
        default="bfloat16", description="How the weights and activations are encoded"
    )

    @model_validator(mode="after")
    def _routable(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError(f"top_k is {self.top_k}, but there are only {self.experts} experts")
        return self

    @property
    def dtype(self) -> torch.dtype:
        return FP8 if self.format == "fp8_block" else torch_dtype(self.format)

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.dtype == FP8 else self.dtype

    @property
    def scale_block(self) -> int:
        """Where tensor parallelism cuts through the checkpoint's blocks, vLLM splits them into smaller ones."""
        if self.dtype != FP8:
            return 0
        finer = math.gcd(SCALE_BLOCK, self.n, self.k)
        return finer if self.n % SCALE_BLOCK and finer >= _FINEST_SCALE_BLOCK else SCALE_BLOCK

    @property
    def rows_per_matrix(self) -> float:
        return self.m * self.top_k / self.experts


class FusedMoe(Adapter):
    """The installed vLLM's Triton fused-MoE kernel, in 16 bits or block-scaled FP8: both products of a layer."""

    name = "vllm_fused_moe"
    Problem = MoeProblem
    file = "model_executor/layers/fused_moe/fused_moe.py"
    function = "fused_moe_kernel"
    arguments = ARGUMENTS

    def file_name(self, problem: MoeProblem, device: Device) -> str:
        label = device_label(device)
        if "H200" in label.split("_"):  # vLLM has one file for the family
            label = "NVIDIA_H200"
        return f"E={problem.experts},N={problem.n},device_name={label}{format_label(problem.scale_block)}.json"

    def folders(self) -> dict[str, Path]:
        own = os.environ.get(FOLDER_VARIABLE)
        return ({} if own is None else {FROM_FOLDER: Path(own)}) | super().folders()

    def rule_of_thumb(self, problem: MoeProblem, device: Device) -> Config:
        rule = _default_rule(on_amd=target_of(device).backend == "hip")
        scaling = ("fp8_w8a8", [problem.scale_block] * 2) if problem.dtype == FP8 else (None, None)
        try:
            config = rule(problem.m, problem.experts, problem.n, problem.k, problem.top_k, *scaling)
        except Exception as error:
            raise unsupported(f"its {DEFAULT_FUNCTION} failed ({error})") from None
        return {name: value for name, value in config.items() if name != "SPLIT_K"}  # its launcher overrides that

    def skips(self, problem: MoeProblem, config: Any, device: Device) -> bool:
        """Grouping lets an expert's blocks share its weights, and with so few rows each expert has one block."""
        nothing_to_group = 2 * problem.rows_per_matrix <= config["BLOCK_SIZE_M"] and config["GROUP_SIZE_M"] > 1
        return nothing_to_group or super().skips(problem, config, device)

    def inputs(self, problem: MoeProblem, torch_device: torch.device) -> tuple[Any, ...]:
        """The second product has activations of its own: what lies between the two does not depend on the config."""
        m, n, k, experts, top_k = problem.m, problem.n, problem.k, problem.experts, problem.top_k
        shapes = (m, k), (experts, 2 * n, k), (m * top_k, n), (experts, k, n)
        operands = [random_operand(shape, problem, torch_device, weights=len(shape) == 3) for shape in shapes]
        return *random_routing(m, experts, top_k, torch_device), *(part for operand in operands for part in operand)

    def output(self, problem: MoeProblem, torch_device: torch.device) -> tuple[torch.Tensor, ...]:
        shapes = [(problem.m, problem.top_k, width) for width in (2 * problem.n, problem.k)]
        return tuple(torch.empty(shape, dtype=problem.out_dtype, device=torch_device) for shape in shapes)

    def reference(self, problem: MoeProblem, *inputs: Any) -> list[torch.Tensor]:
        """One expert at a time: all of them in float32 might not fit."""
        chosen, routing_weights, *operands = inputs
        slots_of = {expert: (chosen.view(-1) == expert).nonzero()[:, 0] for expert in chosen.unique().tolist()}
        outputs = []
        for activations, weights, block, readers, factors in products_of(problem, operands, routing_weights):
            out = torch.empty(*chosen.shape, weights.data.shape[1], device=chosen.device)
            for expert, slots in slots_of.items():
                out.flatten(0, 1)[slots] = activations.values(block, slots // readers) @ weights.values(block, expert).T
            outputs.append(out if factors is None else out.mul_(factors[..., None]))
        return outputs

    def tolerance(self, problem: MoeProblem) -> list[Tolerance]:
        return [product_tolerance(problem.dtype, problem.out_dtype, summed) for summed in (problem.k, problem.n)]

    def prepare(self, problem: MoeProblem, config: Any, *inputs: Any) -> tuple[Any, ...]:
        """vLLM sorts the tokens in a CUDA kernel of its own, which is left out of the time."""
        chosen, *rest = inputs
        return *assign(chosen, problem.experts, config["BLOCK_SIZE_M"]), *rest

    def launch(self, problem: MoeProblem, config: Config, out: Any, *inputs: Any) -> None:
        slots, expert_of_block, padded_rows, routing_weights, *operands = inputs
        assignment = Assignment(slots, expert_of_block, padded_rows)
        for result, product in zip(out, products_of(problem, operands, routing_weights), strict=True):
            launch_product(self.triton_kernel(), config, result, product, assignment)

    def cost(self, problem: MoeProblem) -> Cost:
        """The bytes count as many experts' weights as are expected to get a token."""
        m, n, k, slots = problem.m, problem.n, problem.k, problem.m * problem.top_k
        busy = problem.experts * (1 - (1 - problem.top_k / problem.experts) ** m)
        read, written = busy * 3 * n * k + m * k + slots * n, slots * (2 * n + k)
        return Cost(6 * slots * n * k, read * problem.dtype.itemsize + written * problem.out_dtype.itemsize)

    def suites(self) -> dict[str, list[dict[str, Scalar]]]:
        return {
            "selftest": [
                {"m": 20, "n": 40, "k": 72, "experts": 3, "top_k": 2, "format": "float16"},
                {"m": 1, "n": 40, "k": 72, "experts": 8, "top_k": 2, "format": "float16"},
                {"m": 20, "n": 128, "k": 256, "experts": 3, "top_k": 2, "format": "fp8_block"},
                {"m": 3, "n": 64, "k": 128, "experts": 3, "top_k": 2, "format": "fp8_block"},
            ]
        }


def products_of(problem: MoeProblem, operands: Sequence[Any], routing_weights: torch.Tensor) -> list[Product]:
    """Gate and up, then down. `operands` has each matrix followed by its scales."""
    tokens, gate_up, hidden, down = map(Operand, operands[::2], operands[1::2])
    block = problem.scale_block
    return [Product(tokens, gate_up, block, problem.top_k, None), Product(hidden, down, block, 1, routing_weights)]


@cache
def _default_rule(on_amd: bool) -> Any:
    """For the device that was asked about, which need not be in this machine."""
    platform, settings = SimpleNamespace(is_rocm=lambda: on_amd), SimpleNamespace(VLLM_BATCH_INVARIANT=False)
    return load_function(FusedMoe.file, DEFAULT_FUNCTION, {"current_platform": platform, "envs": settings})
