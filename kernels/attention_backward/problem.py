"""What an attention's backward pass computes."""

from typing import Self

from pydantic import Field, model_validator

from warptune.kernels.attention.problem import AttentionProblem

WIDEST_HEAD = 256
LONGEST = 2**29  # so that positions, and a mask's two sides together, fit in 32 bits


class BackwardProblem(AttentionProblem, frozen=True, extra="forbid", title="attention_backward"):
    """The gradients of `attention` for q, k, v and the sinks. A row that sees no key has and gives zeros."""

    lse: bool = Field(default=False, description="The log-sum-exp has a gradient too")
    deterministic: bool = Field(default=False, description="Only configs whose results repeat bit for bit are legal")

    @model_validator(mode="after")
    def _differentiable(self) -> Self:
        if self.page_size:
            raise ValueError("a paged cache has no gradient")
        if self.fp8:
            raise ValueError("an FP8 cache has no gradient")
        if self.head_dim > WIDEST_HEAD:
            raise ValueError(f"the gradient needs a head_dim of at most {WIDEST_HEAD}, not {self.head_dim}")
        if max(self.q_len, self.kv_len) > LONGEST:
            raise ValueError(f"the gradient needs lengths of at most {LONGEST:,}")
        return self
