"""The layers of any model that transformers builds, fused and sharded as an inference engine would have them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import nn

from warptune.kernels.common.sizes import ceil_div
from warptune.kernels.models.dataflow import STREAM, Attending, Dataflow, Mixture, Node, Product, Unknown, trace
from warptune.kernels.models.hf_config import HfConfig
from warptune.kernels.models.layers import Attention, Layer, Linear, Parallelism, Uncovered
from warptune.kernels.models.meta_model import BATCH, LENGTH, MetaModel, cause, prompt, quietly, short_name
from warptune.kernels.models.quantisation import QuantisationConfig, fused_name
from warptune.kernels.models.sharding import divided, experts_share, fused, kv_share

_GATED = {"silu": "swiglu", "gelu_tanh": "geglu_tanh"}


def traced_layers(config: HfConfig, meta: MetaModel, model: Any, parallelism: Parallelism) -> list[Layer]:
    quantisation = QuantisationConfig(config)
    try:
        with quietly():
            flow = trace(model, prompt(model))
    except Exception as error:
        reason = f"it does not run on tokens alone without its weights ({cause(error)})"
        if parallelism != Parallelism():
            raise config.error(f"this model cannot be cut for --tp or --ep, as {reason}") from None
        return [*_untraced(model, quantisation), Uncovered(name="other layers", reason=reason)]
    return list(_Layers(flow, meta, model, quantisation, parallelism))


def _untraced(model: nn.Module, quantisation: QuantisationConfig) -> Iterator[Layer]:
    for path, module in model.named_modules():
        if isinstance(module, nn.Linear) and not re.search("vis(ion|ual)|audio|projector", path):
            n, k, bias = module.out_features, module.in_features, module.bias is not None
            yield Linear(name=short_name(path), n=n, k=k, bias=bias, quantisation=quantisation.of(path))


class _Layers:
    """Megatron's cuts, from the dataflow.

    A block ends in a product that joins the residual stream. What feeds that product or an attention is cut by columns,
    and what a cut tensor feeds is cut by rows. Each GPU holds the rest whole, such as routers.
    """

    def __init__(
        self, flow: Dataflow, meta: MetaModel, model: Any, quantisation: QuantisationConfig, parallelism: Parallelism
    ) -> None:
        self._nodes, self._meta, self._quantisation, self._split = flow.nodes, meta, quantisation, parallelism
        self._products = [node for node in flow.nodes if isinstance(node, Product)]
        head = model.get_output_embeddings()
        self._head = next((path for path, module in model.named_modules() if module is head), None)
        self._has_two_stacks = "decoder_input_ids" in prompt(model)
        # Some encoders' classes can generate too, if they are set to be decoders.
        causal = [node.causal for node in flow.nodes if isinstance(node, Attending)]
        self._generates = model.can_generate() and (any(causal) or not causal)
        # One GPU's n of each product that is cut by columns, and for an attention's the heads that it is cut by.
        self._columns: dict[Node, int | None] = {}
        self._rows: set[Node] = set()
        self._groups: dict[Node, list[Product]] = {}
        self._expanding: set[Node] = set()
        self._attentions = {node: self._attention(node) for node in flow.nodes if isinstance(node, Attending)}
        ends = [node for node in self._products if node in flow.in_stream and STREAM not in node.sources]
        self._cut(ends)
        self._epilogues: dict[Node, str] = {}
        for node in self._products:
            self._fuse_activation(node)
        self._own_mixers = {end for end in ends if _ends_own_mixer(end, model)}
        for end in self._own_mixers:
            if len(projections := [each for each in self._products if each in end.sources]) == 3:  # q, k and v
                self._group([*projections])

    def __iter__(self) -> Iterator[Layer]:
        for node in self._nodes:
            if node in self._own_mixers:
                reason = "the model mixes these tokens in code of its own, and not in an attention function"
                yield Uncovered(name=short_name(_parent(node)), reason=reason)
            if isinstance(node, Product):
                yield from self._linears(node)
            elif isinstance(node, Attending):
                yield self._attentions[node]
            elif isinstance(node, Mixture):
                sizes = node.experts, node.top_k, node.hidden, node.intermediate
                experts = experts_share(short_name(node.path), *sizes, self._split)
                first, down = self._quantisation.of_experts(node.path, "gate_proj" if node.is_gated else "up_proj")
                yield replace(experts, is_gated=node.is_gated, quantisation=first, down_quantisation=down)
            elif isinstance(node, Unknown):
                yield Uncovered(name=short_name(node.path), reason=f"no kernel does what {node.kind} does")

    def _attention(self, node: Attending) -> Layer:
        (_, all_heads, queries, width), (_, all_kv_heads, _, _), (*_, v_width) = node.shapes
        tp, (q, k, v) = self._split.tp, map(_last_product, node.operands)
        if q and q is k is v and q.n < all_heads * width + all_kv_heads * (width + v_width):  # They were repeated.
            all_kv_heads = max(1, (q.n - all_heads * width) // (width + v_width))
        heads, kv_heads = divided("num_attention_heads", all_heads, tp), kv_share(all_kv_heads, tp)
        if q and q is k is v:
            of_keys = min(q.n, all_kv_heads * (width + v_width))
            self._columns[q] = (q.n - of_keys) // tp + of_keys // all_kv_heads * kv_heads
        else:
            self._columns |= {each: each.n * kv_heads // all_kv_heads for each in (k, v) if each}
            self._columns |= {q: q.n // tp} if q else {}
        # Latent attention expands its keys and values from one narrow product, which also gives keys' columns directly.
        latent = None
        if v and v is k and (compressed := _last_product(v.sources)) and compressed in node.operands[1]:
            latent = compressed.n, v.k
            self._expanding.add(v)
            self._group([_last_product(q.sources) if q else None, compressed])
        else:
            self._group([q, k, v])
        if node.obstacle:
            return Uncovered(name=short_name(node.path), reason=f"no kernel takes this attention: {node.obstacle}")
        return Attention(
            name=short_name(node.path),
            heads=heads,
            kv_heads=kv_heads,
            head_dim=width,
            v_head_dim=v_width,
            window=self._meta.window_of(node.module),
            latent=latent,
            causal=node.causal,
            softcap=node.softcap,
            sinks=node.sinks,
            rows=self._which_rows(BATCH * queries) or "all",
            decodes=self._generates,
        )

    def _group(self, products: list[Product | None]) -> None:
        """Those of one input and one module become one product."""
        members = [each for each in dict.fromkeys(products) if each and each not in self._groups]
        for member in members:
            same = [each for each in members if each.input is member.input and _parent(each) == _parent(member)]
            self._groups[member] = same

    def _cut(self, ends: list[Product]) -> None:
        feeding = {source for end in ends for source in end.sources}
        for node in self._products:
            if node in self._columns or node.is_router or node.n == 1 or node.path == self._head:
                continue
            if STREAM not in node.sources and any(
                each in self._columns or isinstance(each, Attending) for each in node.sources
            ):
                self._rows.add(node)
            elif node in feeding and node not in ends and not self._is_latent(node):
                self._columns[node] = None

    def _is_latent(self, node: Product) -> bool:
        return any(node in each.sources for each in self._columns)

    def _fuse_activation(self, node: Product) -> None:
        if node.gate:
            activation, partner = node.gate
            self._group([node, partner])
            if partner in self._groups[node] and len(self._groups[node]) <= 2:
                self._epilogues[node] = _GATED.get(activation, "none")
        if (before := node.input).product and before.activation and before.is_whole:
            self._epilogues[before.product] = before.activation

    def _linears(self, node: Product) -> list[Layer]:
        group = self._groups.get(node, [node])
        if node is not min(group, key=self._products.index):
            return []
        name, rows = short_name(node.path), self._which_rows(node.rows)
        if rows is None or re.search(r"\bexperts\.(expert_)?\d+\.", node.path):
            return [Uncovered(name=re.sub(r"\d+\.(?=\w+$)", "*.", name), reason="its rows do not follow the tokens")]
        parts = [self._linear(each, rows) for each in group]
        if len(parts) == 1:
            return [replace(parts[0], epilogue=self._epilogues.get(node, "none"))]
        whole = ".".join(filter(None, [name.rpartition(".")[0], fused_name([_leaf(each) for each in group])]))
        return [*fused(whole, parts, self._epilogues.get(group[0], "none"))]

    def _linear(self, node: Product, rows: str) -> Linear:
        tp, name = self._split.tp, short_name(node.path)
        times = node.rows // (BATCH if rows == "last" else BATCH * LENGTH)
        linear = Linear(name=name, n=node.n, k=node.k, bias=node.bias, rows=rows, times=times)
        if node.path == self._head:
            rows = "last" if self._generates else rows
            return replace(linear, n=ceil_div(node.n, tp), rows=rows, quantisation=self._quantisation.of("lm_head"))
        if not node.is_router and node.n > 1:
            linear = replace(linear, quantisation=self._quantisation.of(node.path))
        if node in self._columns:
            n = self._columns[node] or divided(f"{name}'s width", node.n, tp)
            return replace(linear, n=n, sharded="n", rows="prompt" if node in self._expanding else rows)
        if node in self._rows:
            # Across GPUs the products are summed first, so the bias and the residual cannot be fused.
            k, alone = divided(f"{name}'s width", node.k, tp), tp == 1
            return replace(
                linear, k=k, sharded="k", bias=node.bias and alone, residual=node.is_added_to_stream and alone
            )
        return linear

    def _which_rows(self, rows: int) -> str | None:
        if rows % (BATCH * LENGTH) == 0:
            return "prompt" if self._has_two_stacks else "all"
        return "last" if rows == BATCH else None


def _ends_own_mixer(end: Product, model: nn.Module) -> bool:
    """As after a recurrence, linear attention, or an older model's attention in plain arithmetic."""
    is_named_so = re.search("attention|attn|mixer|mamba", _parent(end), re.IGNORECASE)
    is_mlp = "MLP" in type(model.get_submodule(_parent(end))).__name__
    return bool(is_named_so) and not is_mlp and all(isinstance(each, Product) for each in end.sources)


def _last_product(sources: frozenset[Node]) -> Product | None:
    """The widest of those that feed none of the others."""
    products = [each for each in sources if isinstance(each, Product) and STREAM not in sources]
    last = [each for each in products if not any(each in other.sources for other in products)]
    return max(last, key=lambda each: (each.n, each.path), default=None)


def _parent(node: Node) -> str:
    return node.path.rpartition(".")[0]


def _leaf(node: Node) -> str:
    return node.path.rpartition(".")[2]
