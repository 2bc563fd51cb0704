"""A model as one GPU sees it. Every size is that GPU's share."""

from dataclasses import dataclass, field
from typing import Literal

from warptune.errors import InvalidInput
from warptune.kernels.models.meta_model import MetaModel
from warptune.kernels.models.quantisation import Quantisation, QuantisationConfig


@dataclass(frozen=True)
class Parallelism:
    """`tp` GPUs share each layer, and `ep` GPUs share the experts.

    If `ep` is the smaller, each expert is also cut in `tp / ep`. If it is the larger, `ep / tp` copies of the other
    layers, each with tokens of its own, feed the same experts.
    """

    tp: int = 1
    ep: int = 1

    def __post_init__(self) -> None:
        if min(self.tp, self.ep) < 1 or max(self.tp, self.ep) % min(self.tp, self.ep):
            raise InvalidInput(f"one of --tp {self.tp} and --ep {self.ep} must be a multiple of the other", "ep")

    @property
    def expert_tp(self) -> int:
        return max(1, self.tp // self.ep)

    @property
    def copies(self) -> int:
        return max(1, self.ep // self.tp)


@dataclass(frozen=True, kw_only=True)
class Layer:
    name: str
    # How many of the model's layers are like this one.
    count: int = 1


@dataclass(frozen=True, kw_only=True)
class Linear(Layer):
    """A weight of n×k."""

    n: int
    k: int
    bias: bool = False
    quantisation: Quantisation | None = None
    # As `matmul` names it. With a gated one, n counts a gate and its partner.
    epilogue: str = "none"
    residual: bool = False
    # Which rows reach it: all, each sequence's last, or a prompt's alone.
    rows: str = "all"
    # Its rows for each of those, as where it is applied to each head.
    times: int = 1
    # Which of n and k tensor parallelism cuts in a decoder layer.
    sharded: Literal["n", "k"] | None = None
    # The n of each projection, if several are fused.
    parts: tuple[int, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Experts(Layer):
    """Each expert has a gate and an up projection of intermediate×hidden, and a down projection back."""

    experts: int
    all_experts: int
    top_k: int
    hidden: int
    intermediate: int
    # Without a gate there is only the up projection.
    is_gated: bool = True
    quantisation: Quantisation | None = None
    down_quantisation: Quantisation | None = None


@dataclass(frozen=True, kw_only=True)
class Attention(Layer):
    heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    window: int = 0
    # Multi-head latent attention decodes against one compressed head: these are its keys' and its values' widths.
    latent: tuple[int, int] | None = None
    causal: bool = True
    softcap: float = 0.0
    sinks: bool = False
    # Which rows are its queries, as for a `Linear`.
    rows: str = "all"
    # In a model that is only an encoder, every step is whole sequences.
    decodes: bool = True


@dataclass(frozen=True, kw_only=True)
class Uncovered(Layer):
    reason: str


@dataclass(frozen=True)
class Model:
    model_type: str
    dtype: str
    parallelism: Parallelism
    layers: tuple[Layer, ...]
    # The most tokens of a sequence, where learnt positions limit them. 0 for no limit.
    longest: int = 0
    # With transformers, what builds the model.
    meta: MetaModel | None = field(default=None, compare=False)
    quantisation: QuantisationConfig | None = field(default=None, compare=False)
