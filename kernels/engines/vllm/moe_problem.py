"""One mixture-of-experts layer on one GPU, and its tensors."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple, Self

import torch
from pydantic import BaseModel, Field, PositiveInt, model_validator

from warptune.kernels import DType, Exact, torch_dtype
from warptune.kernels.engines.vllm.operands import FP8, SCALE_BLOCK, Operand

_FINEST_SCALE_BLOCK = 32


class MoeProblem(BaseModel, frozen=True, title="vllm_fused_moe"):
    """Both products of a gated layer: each token by [2n, k] at each of its experts, and the activations by [k, n]."""

    m: PositiveInt = Field(description="Tokens in the batch")
    n: PositiveInt = Field(description="An expert's intermediate size on one GPU: the N of vLLM's file names")
    k: PositiveInt = Field(description="The model's hidden size")
    experts: Annotated[Exact, Field(gt=0)]
    top_k: Annotated[Exact, Field(gt=0, description="Experts for each token")]
    format: Annotated[Literal["bfloat16", "float16", "fp8_block"], *DType.__metadata__] = "bfloat16"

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


class Product(NamedTuple):
    activations: Operand
    weights: Operand
    scale_block: int
    # How many slots read each row of the activations.
    readers: int
    # What each slot's result is multiplied by.
    routing_weights: torch.Tensor | None


def products_of(problem: MoeProblem, operands: Sequence[Any], routing_weights: torch.Tensor) -> list[Product]:
    """Gate and up, then down. `operands` has each matrix followed by its scales."""
    tokens, gate_up, hidden, down = map(Operand, operands[::2], operands[1::2])
    block = problem.scale_block
    return [Product(tokens, gate_up, block, problem.top_k, None), Product(hidden, down, block, 1, routing_weights)]
