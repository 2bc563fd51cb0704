"""A trial run's products, attention and experts, and which of them feeds which. No module's name is relied on."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional

from warptune.kernels.models.weightless import Weightless, tensors_in

_SAME_VALUES = {"view", "reshape", "contiguous", "to", "type", "type_as", "float", "clone", "detach", "dropout"}
_SAME_VALUES |= {"flatten", "unflatten", "squeeze", "unsqueeze", "transpose", "permute", "t", "__get__", "view_as"}
_PIECES = {"chunk", "split", "split_with_sizes", "narrow", "__getitem__"}
_SUMS, _PRODUCTS = {"add", "add_", "__add__", "__radd__", "__iadd__"}, {"mul", "mul_", "__mul__", "__imul__"}
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}


@dataclass(eq=False, kw_only=True)
class Node:
    """`sources` are the nearest nodes that its input depends on."""

    path: str
    sources: frozenset["Node"] = frozenset()


# The tokens' embeddings, and so everything that the residual stream has been added to.
STREAM = Node(path="")


@dataclass(frozen=True, eq=False)
class Value:
    """What is known of a tensor. Views and copies share theirs."""

    sources: frozenset[Node] = frozenset()
    # The parameter that it is.
    parameter: str | None = None
    # The product whose output it is, or a piece of that, perhaps after an activation.
    product: "Product | None" = None
    is_whole: bool = True
    activation: str | None = None


@dataclass(eq=False, kw_only=True)
class Product(Node):
    """With a weight of n×k."""

    rows: int
    n: int
    k: int
    bias: bool
    input: Value
    # The gate's activation and the product that it multiplies, which is this one if it has both halves.
    gate: "tuple[str, Product] | None" = None
    is_added_to_stream: bool = False
    is_router: bool = False


@dataclass(eq=False, kw_only=True)
class Attending(Node):
    """`shapes` and `operands` are of q, k and v: their [batch, heads, length, dim] and their sources."""

    module: nn.Module
    shapes: list[torch.Size]
    operands: list[frozenset[Node]]
    causal: bool
    softcap: float = 0.0
    sinks: bool = False
    obstacle: str | None = None


@dataclass(eq=False, kw_only=True)
class Mixture(Node):
    experts: int
    top_k: int
    hidden: int
    intermediate: int
    is_gated: bool


@dataclass(eq=False, kw_only=True)
class Unknown(Node):
    """A module that ran with matrices of its own, but not as any of the above."""

    kind: str


@dataclass
class Dataflow:
    nodes: list[Node] = field(default_factory=list)
    # The nodes whose outputs join the residual stream.
    in_stream: set[Node] = field(default_factory=set)


def trace(model: Any, inputs: dict[str, Any]) -> Dataflow:
    tracer = _Tracer(model, inputs)
    with tracer.watching(), torch.no_grad(), tracer:
        model(**inputs)
    return tracer.flow


class _Tracer(Weightless):
    def __init__(self, model: nn.Module, inputs: dict[str, Any]) -> None:
        super().__init__()
        self.flow, self._model = Dataflow(), model
        # By a tensor's id. The tensor is kept, so that no other gets its id.
        self._values: dict[int, tuple[torch.Tensor, Value]] = {}
        self._stack: list[tuple[str, nn.Module, int]] = []
        # Above 0 inside something that is one node, or one activation, as a whole.
        self._depth = 0
        self._top_k = 0
        for name, parameter in model.named_parameters():
            self._note(parameter, Value(parameter=name))
        for tokens in inputs.values():
            self._note(tokens, Value(frozenset({STREAM})))

    @contextmanager
    def watching(self) -> Iterator[None]:
        from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

        with ExitStack() as stack:
            for path, module in self._model.named_modules():
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, path)))
                stack.enter_context(module.register_forward_hook(self._leave, with_kwargs=True))
            for name in "eager", "sdpa":
                ALL_ATTENTION_FUNCTIONS[name] = self._attend
                stack.callback(ALL_ATTENTION_FUNCTIONS.__delitem__, name)
            yield

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        outputs = [args[0]] if name == "__setitem__" else list(tensors_in(result))
        if outputs and not self._depth and (tensors := list(tensors_in((args, kwargs)))):
            value = self._value_after(name, tensors, kwargs, outputs[0])
            for output in outputs:
                self._note(output, value)
                if output is tensors[0] and output._base is not None and value.sources:  # It was changed in place.
                    self._note(output._base, self._mixed([output._base, output]))
        return result

    def _value_after(self, name: str, tensors: list[torch.Tensor], options: Any, output: torch.Tensor) -> Value:
        values = [self._value(tensor) for tensor in tensors]
        first = values[0]
        if name in _SAME_VALUES or (first.parameter and output is tensors[0]):  # RWKV rescales its weights in place.
            return first
        if name.startswith("new_") or name.endswith("_like"):
            return Value()
        if name in _PIECES and len(tensors) == 1:
            return first if output.numel() == tensors[0].numel() else replace(first, parameter=None, is_whole=False)
        if name in ("linear", "matmul", "__matmul__", "mm", "addmm"):
            x, weight, *bias = tensors[1:] + tensors[:1] if name == "addmm" else tensors
            if self._value(weight).parameter and weight.dim() == 2:
                return self._product(x, weight, x.shape[-1], bool(bias))
            if self._value(x).parameter and x.dim() == 2 and weight.dim() > 1:  # The weight stands on the left.
                return self._product(weight, x, x.shape[1], bias=False)
        if name == "scaled_dot_product_attention" and tensors[0].dim() == 4:
            path, module, _ = self._stack[-1]
            return self._attention(path, module, tensors[:3], tensors[3:], getattr(module, "is_causal", False), options)
        if name in _ACTIVATIONS:
            return self._activated(first, name + "_tanh" * (options.get("approximate") == "tanh"))
        if name == "topk":
            self._top_k = output.shape[-1]
            if len(first.sources) == 1 and isinstance(router := next(iter(first.sources)), Product):
                router.is_router = True
        if len(values) == 2:
            for (one, other), tensor in ((values, tensors[1]), (values[::-1], tensors[0])):
                if one.product and name in _PRODUCTS and one.activation and other.product and not other.activation:
                    if one.is_whole == other.is_whole == (one.product is not other.product):
                        one.product.gate = one.activation, other.product
                elif one.product and name in _SUMS and one.is_whole and not one.activation:
                    if other.parameter and tensor.shape == (one.product.n,) and tensors[0].dtype == tensors[1].dtype:
                        one.product.bias = True
                        return one
                    one.product.is_added_to_stream |= STREAM in other.sources
        mixed = self._mixed(tensors)
        if STREAM in mixed.sources:
            self.flow.in_stream |= mixed.sources
        return mixed

    def _product(self, x: torch.Tensor, weight: torch.Tensor, k: int, bias: bool) -> Value:
        """A tied weight goes by the module that runs it."""
        (path, module, _), given, parameter = self._stack[-1], self._value(x), str(self._value(weight).parameter)
        if all(self._value(own).parameter != parameter for own in module.parameters(recurse=False)):
            path = parameter.removesuffix(".weight")
        rows, n = x.numel() // k, weight.numel() // k
        node = Product(path=path, sources=given.sources, rows=rows, n=n, k=k, bias=bias, input=given)
        self.flow.nodes.append(node)
        return Value(frozenset({node}), product=node)

    def _attend(self, module: Any, query: Any, key: Any, value: Any, attention_mask: Any = None, **options: Any) -> Any:
        """In place of the functions of transformers' `AttentionInterface`."""
        causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
        masks = list(tensors_in([attention_mask, options.get("position_bias")]))
        found = self._attention(self._stack[-1][0], module, [query, key, value], masks, causal, options)
        shape = query.shape[0], query.shape[2], query.shape[1], value.shape[3]
        self._note(out := torch.empty(shape, dtype=query.dtype, device="meta"), found)
        return out, None

    def _attention(
        self, path: str, module: nn.Module, tensors: list[Any], masks: list[Any], causal: bool, options: Any
    ) -> Value:
        operands = [self._value(tensor).sources for tensor in tensors]
        node = Attending(
            path=path,
            sources=self._mixed(tensors).sources,
            module=module,
            shapes=[tensor.shape for tensor in tensors],
            operands=operands,
            causal=bool(causal or options.get("is_causal")),
            softcap=float(options.get("softcap") or 0),
            sinks=options.get("s_aux") is not None,
        )
        if self._mixed(masks).sources - {STREAM}:
            node.obstacle = "it chooses the keys that each query sees, or weighs them"
        elif any(mask.dim() == 4 and mask.shape[1] > 1 for mask in masks):
            node.obstacle = "it has a position bias"
        self.flow.nodes.append(node)
        return Value(frozenset({node}))

    def _enter(self, path: str, module: nn.Module, args: Any) -> None:
        self._stack.append((path, module, len(self.flow.nodes)))
        self._depth += _is_activation(module) or _has_experts(module)

    def _leave(self, module: Any, args: Any, kwargs: Any, result: Any) -> None:
        path, _, start = self._stack.pop()
        tensors, value = list(tensors_in((args, kwargs))), None
        if _is_activation(module):
            value = self._activated(self._value(tensors[0]), _activation_of(module))
            self._depth -= 1
        elif _has_experts(module):
            value = self._mixture(path, module, tensors)
            self._depth -= 1
        elif not self._depth and _has_matrices(module) and all(n.path != path for n in self.flow.nodes[start:]):
            self.flow.nodes.append(Unknown(path=path, kind=type(module).__name__))
        for output in tensors_in(result) if value and not self._depth else ():
            self._note(output, value or Value())

    def _mixture(self, path: str, module: Any, tensors: list[torch.Tensor]) -> Value:
        x, down = tensors[0], module.down_proj
        chosen = next((tensor.shape[-1] for tensor in tensors if tensor.dtype == torch.int64), self._top_k)
        node = Mixture(
            path=path,
            sources=self._value(x).sources,
            experts=len(down),
            top_k=chosen,
            hidden=x.shape[-1],
            intermediate=down.shape[1] * down.shape[2] // x.shape[-1],
            is_gated=hasattr(module, "gate_up_proj") or hasattr(module, "gate_proj"),
        )
        self.flow.nodes.append(node)
        return Value(frozenset({node}))

    def _activated(self, value: Value, name: str | None) -> Value:
        return replace(value, activation=name) if name and not value.activation else Value(value.sources)

    def _mixed(self, tensors: list[torch.Tensor]) -> Value:
        return Value(frozenset().union(*(self._value(tensor).sources for tensor in tensors)))

    def _value(self, tensor: torch.Tensor) -> Value:
        found = self._values.get(id(tensor))
        return found[1] if found else Value()

    def _note(self, tensor: torch.Tensor, value: Value) -> None:
        self._values[id(tensor)] = tensor, value


def _is_activation(module: nn.Module) -> bool:
    is_listed = type(module).__module__ in ("transformers.activations", "torch.nn.modules.activation")
    return is_listed and not module._parameters and not module._modules


def _activation_of(module: nn.Module) -> str | None:
    """Many classes compute the same function, so it is tried on a few numbers."""
    x = torch.linspace(-12, 12, 96, dtype=torch.float32, device="cpu")
    y = module.forward(x.clone())
    same = (name for name, own in _ACTIVATIONS.items() if y.shape == x.shape and torch.allclose(y, own(x), atol=1e-5))
    return next(same, None)


def _has_experts(module: nn.Module) -> bool:
    down = module._parameters.get("down_proj")
    return down is not None and down.dim() == 3


def _has_matrices(module: nn.Module) -> bool:
    """Tables, convolutions and the small matrices of a recurrence are not the ops' business."""
    if isinstance(module, nn.Embedding | nn.modules.conv._ConvNd):
        return False
    return any(each.dim() > 1 and min(each.shape[-2:]) >= 32 for each in module.parameters(recurse=False))
