"""Epilogues of your own for `matmul`, one of each kind.

warptune tune matmul m=64 n=192 k=64 epilogue=causal_softcap,split_heads --kernels examples/epilogues.py
"""

from typing import Any

import torch
import triton
import triton.language as tl

from warptune.kernels import Epilogue, StoringEpilogue

# A constant, since dividing by a run-time number takes dozens of instructions for each column.
HEAD_DIM = tl.constexpr(64)


@triton.jit
def causal_softcap(values, rows, columns, inside, extras):
    caps, tokens = extras
    cap = tl.load(caps + rows, rows < tokens, 1.0)
    capped = cap * (2 * tl.sigmoid(2 * values / cap) - 1)
    return tl.where(columns <= rows, capped, float("-inf"))


class CausalSoftcap(Epilogue):
    """Maps values: squeezes each row's scores under that row's cap, and masks those above the diagonal."""

    name = "causal_softcap"
    function = causal_softcap

    def inputs(self, problem: Any, torch_device: torch.device) -> tuple[torch.Tensor, int]:
        return torch.empty(problem.m, device=torch_device).uniform_(1, 2), problem.m

    def reference(self, problem: Any, values: torch.Tensor, caps: torch.Tensor, tokens: int) -> torch.Tensor:
        capped = caps[:, None] * torch.tanh(values / caps[:, None])
        return capped.masked_fill(torch.ones_like(values, dtype=torch.bool).triu(1), -torch.inf)


@triton.jit
def split_heads(values, rows, columns, inside, out, extras):
    (tokens,) = extras
    head, within = columns // HEAD_DIM, columns % HEAD_DIM
    tl.store(out + (head * tokens + rows) * HEAD_DIM + within, values, inside)


class SplitHeads(StoringEpilogue):
    """Does the storing: writes a projection as [heads, tokens, head_dim], which saves attention a transpose."""

    name = "split_heads"
    function = split_heads

    def inputs(self, problem: Any, torch_device: torch.device) -> tuple[int]:
        return (problem.m,)

    def output(self, problem: Any, torch_device: torch.device) -> torch.Tensor:
        heads, rest = divmod(problem.n, HEAD_DIM.value)
        if rest:
            raise ValueError(f"n must be a multiple of {HEAD_DIM.value}")
        return torch.empty(heads, problem.m, HEAD_DIM.value, dtype=problem.output_dtype, device=torch_device)

    def reference(self, problem: Any, values: torch.Tensor, tokens: int) -> torch.Tensor:
        return values.reshape(tokens, -1, HEAD_DIM.value).transpose(0, 1)
