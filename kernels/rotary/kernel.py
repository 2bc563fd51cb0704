"""`rotary` as a `Kernel`."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from warptune.kernels.core.dtypes import torch_dtype
from warptune.kernels.core.implementations import Implementation, ImplementedKernel
from warptune.kernels.core.kernel import Cost, Tolerance
from warptune.kernels.rotary import configs, launch
from warptune.kernels.rotary.problem import RotaryProblem, Tensors
from warptune.records import Config, Scalar

_DESCRIPTIONS = {
    "implementation": "One plain Triton kernel for every size and target",
    "block_heads": "Heads for each program, which may be of several tokens",
    "num_warps": "Warps in each program",
}
_IMPLEMENTATIONS: dict[Scalar, Implementation] = {
    "portable": Implementation(launch.launch, configs, ran_on=("sm_90",), descriptions=_DESCRIPTIONS)
}


def rotated(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, inverse: bool = False) -> torch.Tensor:
    """In PyTorch, and in the tensors' own precision."""
    half = x.shape[-1] // 2
    (x1, x2), cos, sin = x.chunk(2, -1), cos[:, None], sin[:, None]
    sin1, sin2 = (-sin[..., -half:], -sin[..., :half]) if inverse else (sin[..., :half], sin[..., -half:])
    return torch.cat([x1 * cos[..., :half] - x2 * sin1, x2 * cos[..., -half:] + x1 * sin2], -1)


def _computed(problem: RotaryProblem, dtype: torch.dtype, *inputs: Any) -> tuple[torch.Tensor, ...]:
    converted: list[Any] = [x.to(dtype) if torch.is_tensor(x) else x for x in inputs]
    q, k, cos, sin, q_weight, k_weight, eps, offset = converted
    if problem.norm:
        q, k = (torch.rms_norm(x, x.shape[-1:], weight + offset, eps) for x, weight in ((q, q_weight), (k, k_weight)))
    return tuple(rotated(x, cos, sin, problem.inverse) for x in (q, k))


class Rotary(ImplementedKernel):
    """The rotary position embedding of queries and keys, optionally after an RMS norm of each head."""

    name = "rotary"
    Problem = RotaryProblem
    implementations = _IMPLEMENTATIONS

    def inputs(self, problem: RotaryProblem, torch_device: torch.device) -> Sequence[Any]:
        q, k = (x.normal_() for x in self.output(problem, torch_device))
        width = problem.head_dim // 2 if problem.half_tables else problem.head_dim
        cos, sin = (q.new_empty(1, problem.m, width).uniform_(-1, 1) for _ in range(2))
        weights = [q.new_empty(problem.head_dim).normal_(0, 0.3) if problem.norm else None for _ in range(2)]
        return q, k, cos, sin, *weights, 1e-6, 1.0

    def output(self, problem: RotaryProblem, torch_device: torch.device) -> tuple[torch.Tensor, ...]:
        new = partial(torch.empty, dtype=torch_dtype(problem.dtype), device=torch_device)
        return tuple(new(1, problem.m, n, problem.head_dim).transpose(1, 2) for n in (problem.heads, problem.kv_heads))

    def reference(self, problem: RotaryProblem, *inputs: Any) -> tuple[torch.Tensor, ...]:
        return _computed(problem, torch.float64, *inputs)

    def tolerance(self, problem: RotaryProblem) -> Tolerance:
        """One rounding of the output, and float32's of two products that may cancel."""
        return Tolerance(relative=torch.finfo(torch_dtype(problem.dtype)).eps, absolute=2**-17)

    def launch(self, problem: RotaryProblem, config: Config, out: Any, *inputs: Any) -> None:
        self.implementation(config).launch(problem, config, Tensors(*out, *inputs))

    def baselines(self, problem: RotaryProblem, *inputs: Any) -> dict[str, Callable[[], object]]:
        return {"eager": partial(_computed, problem, torch_dtype(problem.dtype), *inputs)}

    def cost(self, problem: RotaryProblem) -> Cost:
        rows = 2 * (problem.heads + problem.kv_heads) + (1 if problem.half_tables else 2)
        return Cost(0, problem.m * rows * problem.head_dim * torch_dtype(problem.dtype).itemsize)

    def suites(self) -> dict[str, list[dict[str, Scalar]]]:
        return {
            "selftest": [
                {"m": 5, "heads": 9, "kv_heads": 3, "head_dim": 80},
                {"m": 3, "heads": 2, "head_dim": 64, "norm": True, "half_tables": True, "dtype": "float16"},
            ],
            "llm": [{"m": m, "heads": 32, "kv_heads": 8, "head_dim": 128} for m in (1, 16, 1024, 8192)],
        }
