"""`rms_norm_backward` as a `Kernel`: its problem, reference, configs and launcher."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar, Self

import torch
from pydantic import Field, model_validator

from warptune.kernels.common.dependent_launch import overlapping
from warptune.kernels.common.sizes import ceil_div, next_power_of_two
from warptune.kernels.core.dtypes import torch_dtype
from warptune.kernels.core.kernel import Choices, Cost, Exact, Kernel
from warptune.kernels.core.launching import device_of
from warptune.kernels.core.targets import target_of
from warptune.kernels.rowwise.backward.device import Plan, add_shares, rms_norm_backward
from warptune.kernels.rowwise.inputs import random_inputs
from warptune.kernels.rowwise.launch import conversions
from warptune.kernels.rowwise.problem import NormProblem, RowProblem, with_rounded_rows
from warptune.kernels.rowwise.reference import compiled, gradients
from warptune.kernels.rowwise.suites import BACKWARD_SUITES
from warptune.records import Config, Device, Scalar

LONGEST_ROW = 8192  # An SM's registers hold no longer one, with its gradients.
_MOST_THREADS = 1024
_MOST_VALUES = 32  # for each thread
_SHARES_TILE = 256, 16


class BackwardProblem(NormProblem, frozen=True, title="rms_norm_backward"):
    """The gradients of `rms_norm`'s normalised rows and weight, from those of its outputs."""

    n: Annotated[Exact, Field(gt=0, le=LONGEST_ROW)] = Field(description=f"Values in each row. Up to {LONGEST_ROW:,}")
    residual: bool = Field(default=False, description="The sum was an output too, so its gradient is added")
    frozen_weight: bool = Field(default=False, description="The weight needs no gradient")

    @model_validator(mode="after")
    def _expressible(self) -> Self:
        if self.frozen_weight and self.weight == "none":
            raise ValueError("frozen_weight needs a weight")
        return self

    @property
    def trains_weight(self) -> bool:
        return self.weight != "none" and not self.frozen_weight


class RmsNormBackward(Kernel):
    """The gradients of an RMS norm, for its input and its weight."""

    name = "rms_norm_backward"
    Problem = BackwardProblem
    parameter_descriptions: ClassVar = {
        "implementation": "One plain Triton kernel for every target",
        "block_m": "Whole rows that a program takes at a time",
        "num_warps": "Warps in each program",
        "programs_per_sm": "Each loops over its rows, and writes a share of the weight's gradient",
        "prefetch": "The next rows are loaded while these are reduced, which takes more registers",
    }

    def space(self, problem: BackwardProblem, device: Device) -> Choices:
        return {
            "implementation": ["portable"],
            "block_m": [1, 2, 4, 8, 16, 32],
            "num_warps": [1, 2, 4, 8, 16, 32],
            "programs_per_sm": [1, 2, 3, 4, 8],
            "prefetch": [False, True],
        }

    def rejects(self, problem: BackwardProblem, config: dict[str, Any], device: Device) -> str | None:
        threads = config["num_warps"] * target_of(device).warp_size
        if threads > _MOST_THREADS:
            return f"{threads} threads are more than a program can have"
        if config["block_m"] * next_power_of_two(problem.n) > min(LONGEST_ROW, _MOST_VALUES * threads):
            return f"the rows do not fit in the registers of {config['num_warps']} warps"
        return None

    def default(self, problem: BackwardProblem, device: Device) -> Config:
        """One program of 512 threads for each SM, which prefetches where the registers allow it."""
        length = next_power_of_two(problem.n)
        return {
            "implementation": "portable",
            "block_m": min(32, max(1, 4096 // length)),
            "num_warps": 512 // target_of(device).warp_size,
            "programs_per_sm": 1,
            "prefetch": length <= 4096,
        }

    def rounded(self, problem: BackwardProblem) -> RowProblem:
        return with_rounded_rows(problem)

    def inputs(self, problem: BackwardProblem, torch_device: torch.device) -> Sequence[Any]:
        """The normalised rows, the gradients of both outputs, the weight and the two numbers. All are dense."""
        forward, backward = (random_inputs(problem, torch.device(torch_device)) for _ in range(2))
        return forward.x, backward.x, backward.residual, forward.weight, forward.eps, forward.weight_offset

    def output(self, problem: BackwardProblem, torch_device: torch.device) -> tuple[torch.Tensor, ...]:
        grad_x = torch.empty(problem.m, problem.n, dtype=torch_dtype(problem.dtype), device=torch_device)
        if not problem.trains_weight:
            return (grad_x,)
        return grad_x, grad_x.new_empty(problem.n, dtype=torch_dtype(problem.weight))

    def reference(self, problem: BackwardProblem, *inputs: Any) -> list[torch.Tensor]:
        rows, grad_out, grad_sum, weight, eps, weight_offset = inputs
        return gradients(rows, grad_out, grad_sum, weight, eps, weight_offset, problem.trains_weight)

    def launch(self, problem: BackwardProblem, config: dict[str, Any], out: Any, *inputs: Any) -> None:
        (*tensors, eps, weight_offset), (grad_x, *others), m, n = inputs, out, problem.m, problem.n
        device = device_of(grad_x)
        programs = min(ceil_div(m, config["block_m"]), config["programs_per_sm"] * device.sm_count)
        shares = grad_x.new_empty(programs, n, dtype=torch.float32) if others else None
        plan = Plan(config["block_m"], next_power_of_two(n), **conversions(device), prefetch=config["prefetch"])
        rms_norm_backward[(programs,)](
            *tensors,
            grad_x,
            shares,
            m,
            n,
            eps,
            weight_offset,
            plan,
            num_warps=config["num_warps"],
            **overlapping(device),
        )
        if others:
            plan = Plan(*_SHARES_TILE, **conversions(device))
            add_shares[(ceil_div(n, _SHARES_TILE[1]),)](shares, others[0], programs, n, plan, **overlapping(device))

    def baselines(self, problem: BackwardProblem, *inputs: Any) -> dict[str, Callable[[], object]]:
        return {"torch.compile": partial(compiled(gradients), *inputs, trains_weight=problem.trains_weight)}

    def cost(self, problem: BackwardProblem) -> Cost:
        return Cost(0, (3 + problem.residual) * problem.m * problem.n * torch_dtype(problem.dtype).itemsize)

    def suites(self) -> dict[str, list[dict[str, Scalar]]]:
        return BACKWARD_SUITES

    def run_on_hardware(self, implementation: str, target: str) -> bool:
        return target == "sm_90"
