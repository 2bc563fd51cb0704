"""The tensors of an attention's backward pass."""

from typing import NamedTuple

import torch

from warptune.kernels.attention.tensors import Tensors


class Gradients(NamedTuple):
    """The kernel's outputs: dense, in either layout, and zeros for padding. `sinks` is float32 [heads]."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    sinks: torch.Tensor | None = None


class Inputs(NamedTuple):
    """`d_out` and `d_lse` follow the rules for `out` and `lse`, which `forward` holds. Padding may be NaN in all."""

    d_out: torch.Tensor
    d_lse: torch.Tensor | None
    forward: Tensors

    @classmethod
    def of(cls, d_out: torch.Tensor, d_lse: torch.Tensor | None, *forward: object) -> "Inputs":
        return cls(d_out, d_lse, Tensors(*forward))  # type: ignore[arg-type]
