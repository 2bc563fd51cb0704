"""Attention, MLP and MoE blocks, sharded for tensor and expert parallelism as Megatron shards them."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from warptune.errors import InvalidInput
from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.models.hf_config import HfConfig
from warptune.kernels.models.layers import Attention, Experts, Layer, Linear, Parallelism
from warptune.kernels.models.quantisation import QuantisationConfig


class Blocks:
    """Each method takes `at`, the path of a decoder layer in the checkpoint, by which its quantisation is found."""

    def __init__(self, config: HfConfig, parallelism: Parallelism) -> None:
        self._config, self._parallelism, self._quantisation = config, parallelism, QuantisationConfig(config)
        self._hidden = config.size("hidden_size")

    def attention(self, at: str, qkv_bias: bool, out_bias: bool, window: int) -> Iterator[Layer]:
        config, tp = self._config, self._parallelism.tp
        all_heads, heads = config.size("num_attention_heads"), self._share("num_attention_heads")
        kv_heads = kv_share(config.size("num_key_value_heads", all_heads), tp)
        width = config.size("head_dim", self._hidden // all_heads)
        parts = {"q_proj": heads * width, "k_proj": kv_heads * width, "v_proj": kv_heads * width}
        whole = Linear(name="self_attn.qkv_proj", n=0, k=self._hidden, bias=qkv_bias, sharded="n")
        yield from self._fused(at, whole, parts)
        yield Attention(
            name="self_attn", heads=heads, kv_heads=kv_heads, head_dim=width, v_head_dim=width, window=window
        )
        yield self._back_to_hidden(at, "self_attn.o_proj", heads * width, out_bias)

    def latent_attention(self, at: str, bias: bool) -> Iterator[Layer]:
        config, heads = self._config, self._share("num_attention_heads")
        plain, rotary, values = map(config.size, ("qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"))
        q_rank, rank, width = config.size("q_lora_rank", 0, least=0), config.size("kv_lora_rank"), plain + rotary
        # Every GPU holds the whole of the projections to the latent spaces.
        parts = ({"q_a_proj": q_rank} if q_rank else {}) | {"kv_a_proj_with_mqa": rank + rotary}
        yield from self._fused(at, Linear(name="self_attn.fused_qkv_a_proj", n=0, k=self._hidden, bias=bias), parts)
        queries = "self_attn.q_b_proj" if q_rank else "self_attn.q_proj"
        yield self._quantised(at, Linear(name=queries, n=heads * width, k=q_rank or self._hidden, sharded="n"))
        # Decoding absorbs this weight into the queries and the output.
        expanding = Linear(name="self_attn.kv_b_proj", n=heads * (plain + values), k=rank, rows="prompt", sharded="n")
        yield self._quantised(at, expanding)
        latent = rank + rotary, rank
        yield Attention(name="self_attn", heads=heads, kv_heads=heads, head_dim=width, v_head_dim=values, latent=latent)
        yield self._back_to_hidden(at, "self_attn.o_proj", heads * values, bias)

    def mlp(self, at: str, name: str, size_field: str, times: int = 1, residual: bool = True) -> Iterator[Layer]:
        config, size = self._config, self._share(size_field, times)
        bias = config.get("mlp_bias", False)
        epilogue = "swiglu" if config.get("hidden_act", "silu") in ("silu", "swish") else "none"
        whole = Linear(name=f"{name}.gate_up_proj", n=0, k=self._hidden, bias=bias, epilogue=epilogue, sharded="n")
        yield from self._fused(at, whole, {"gate_proj": size, "up_proj": size})
        yield self._back_to_hidden(at, f"{name}.down_proj", size, bias, residual)

    def experts(self, at: str, name: str, count_field: str, size_field: str) -> Iterator[Layer]:
        config, name_of_all = self._config, f"{name}.experts"
        total, top_k = config.size(count_field), config.size("num_experts_per_tok")
        if top_k > total:
            raise config.error(f"num_experts_per_tok is {top_k}, but there are only {total} experts")
        yield self.router(f"{name}.gate", total)
        sizes = total, top_k, self._hidden, config.size(size_field)
        experts = experts_share(name_of_all, *sizes, self._parallelism, fields=(count_field, size_field))
        first, down = self._quantisation.of_experts(f"{at}.{name_of_all}", "gate_proj")
        yield replace(experts, quantisation=first, down_quantisation=down)

    def router(self, name: str, n: int) -> Linear:
        """Engines neither cut nor quantise one."""
        return Linear(name=name, n=n, k=self._hidden)

    def head(self) -> Linear:
        n = ceil_div(self._config.size("vocab_size"), self._parallelism.tp)
        return Linear(name="lm_head", n=n, k=self._hidden, quantisation=self._quantisation.of("lm_head"), rows="last")

    def _fused(self, at: str, whole: Linear, parts: Mapping[str, int]) -> list[Linear]:
        parent = whole.name.rpartition(".")[0]
        each = [replace(whole, name=f"{parent}.{name}", n=n, epilogue="none") for name, n in parts.items()]
        return fused(whole.name, [self._quantised(at, part) for part in each], whole.epilogue)

    def _back_to_hidden(self, at: str, name: str, k: int, bias: bool, residual: bool = True) -> Linear:
        """Across GPUs the products are summed first, so the bias and the residual cannot be fused."""
        alone = self._parallelism.tp == 1
        return self._quantised(
            at, Linear(name=name, n=self._hidden, k=k, bias=bias and alone, residual=residual and alone, sharded="k")
        )

    def _quantised(self, at: str, linear: Linear) -> Linear:
        return replace(linear, quantisation=self._quantisation.of(f"{at}.{linear.name}"))

    def _share(self, field: str, times: int = 1) -> int:
        return divided(field, times * self._config.size(field), self._parallelism.tp)


def fused(name: str, parts: list[Linear], epilogue: str) -> list[Linear]:
    """Projections of one input are one matmul, unless they are quantised differently."""
    if len(parts) == 1 or len({part.quantisation for part in parts}) > 1:
        return parts
    sizes, bias = tuple(part.n for part in parts), any(part.bias for part in parts)
    return [replace(parts[0], name=name, n=sum(sizes), parts=sizes, bias=bias, epilogue=epilogue)]


def experts_share(
    name: str,
    total: int,
    top_k: int,
    hidden: int,
    width: int,
    split: Parallelism,
    fields: tuple[str, str] = ("count of experts", "experts' width"),
) -> Experts:
    """One GPU's share of them. `fields` name `total` and `width` in an error."""
    own = divided(fields[0], total, split.ep, f"--ep {split.ep}")
    width = divided(fields[1], width, split.expert_tp, f"--tp {split.tp}")
    return Experts(name=name, experts=own, all_experts=total, top_k=top_k, hidden=hidden, intermediate=width)


def kv_share(kv_heads: int, tp: int) -> int:
    """With more GPUs than key heads, each holds a copy of one."""
    return 1 if tp % kv_heads == 0 else divided("num_key_value_heads", kv_heads, tp)


def divided(field: str, size: int, parts: int, option: str | None = None) -> int:
    if size % parts:
        fault = f"its {field}, {size}, cannot be cut in {parts}"
        raise InvalidInput(f"{option or f'--tp {parts}'} does not fit this model: {fault}", "model")
    return size // parts
