"""vLLM's Triton kernel for mixtures of experts. One config serves both of a layer's products, so both are timed."""

import os
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from warptune.kernels import Cost, Tolerance, target_of
from warptune.kernels.engines.vllm.adapter import FROM_FOLDER, Adapter
from warptune.kernels.engines.vllm.installed import load_function, unsupported
from warptune.kernels.engines.vllm.moe_launch import ARGUMENTS, launch_product
from warptune.kernels.engines.vllm.moe_problem import MoeProblem, products_of
from warptune.kernels.engines.vllm.operands import FP8, product_tolerance, random_operand
from warptune.kernels.engines.vllm.routing import Assignment, assign, random_routing
from warptune.kernels.engines.vllm.tables import FOLDER_VARIABLE, device_label, format_label
from warptune.records import Config, Device, Scalar

DEFAULT_FUNCTION = "get_default_config"


class FusedMoe(Adapter):
    """The installed vLLM's Triton fused-MoE kernel, in 16 bits or block-scaled FP8: both products of a layer."""

    name = "vllm_fused_moe"
    Problem = MoeProblem
    file = "model_executor/layers/fused_moe/fused_moe.py"
    function = "fused_moe_kernel"
    arguments = ARGUMENTS

    def file_name(self, problem: MoeProblem, device: Device) -> str:
        label = device_label(device.name)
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


@cache
def _default_rule(on_amd: bool) -> Any:
    """For the device that was asked about, which need not be in this machine."""
    platform, settings = SimpleNamespace(is_rocm=lambda: on_amd), SimpleNamespace(VLLM_BATCH_INVARIANT=False)
    return load_function(FusedMoe.file, DEFAULT_FUNCTION, {"current_platform": platform, "envs": settings})
