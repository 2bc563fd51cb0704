"""The statements that are fused or routed where a `forward` has them, and the patch that runs the rewritten copy."""

import re
from typing import Any

import torch
from torch import nn

from warptune.runtime.acceleration import attention, linear, norms, weights
from warptune.runtime.acceleration.patch import Patch, may_bypass, patch_of
from warptune.runtime.acceleration.source import Rewritten, Rule, body_of, rewritten
from warptune.runtime.routing.route import listeners

_HEADS = r"self\.(?P<{}>\w+)\(hidden_states\)\.view\(\*?hidden_shape\)"
_TURNED = r"query_states, key_states = apply_rotary_pos_emb\(query_states, key_states, cos, sin\)"
_NORMED_AND_TURNED = (
    "cos, sin = position_embeddings\nquery_states, key_states = _patch.norm_and_turn("
    "apply_rotary_pos_emb, query_states, key_states, cos, sin, self.q_norm, self.k_norm, by_token={})"
)

RULES = (
    # This one alone changes the order of the statements.
    Rule(
        ("norms and rotary",),
        r"^query_states = self\.q_norm\((self\.q_proj\(hidden_states\)\.view\(hidden_shape\))\)(\.transpose\(1, 2\))\n"
        r"key_states = self\.k_norm\((self\.k_proj\(hidden_states\)\.view\(hidden_shape\))\)\2\n"
        r"(value_states = self\.v_proj\(hidden_states\)\.view\(hidden_shape\)\2)\n"
        rf"cos, sin = position_embeddings\n{_TURNED}$",
        r"query_states = \1\2\nkey_states = \3\2\n\4\n" + _NORMED_AND_TURNED.format(True),
    ),
    Rule(
        ("norms and rotary",),
        r"^query_states = self\.q_norm\(query_states\)\nkey_states = self\.k_norm\(key_states\)\n"
        rf"cos, sin = position_embeddings\n{_TURNED}$",
        _NORMED_AND_TURNED.format(False),
    ),
    Rule(("rotary",), r"= apply_rotary_pos_emb\((\w+, \w+, cos, sin)\)$", r"= _patch.turn(apply_rotary_pos_emb, \1)"),
    # A slice of the joint product can be viewed like this, as `hidden_shape` only splits the last axis.
    Rule(
        ("qkv",),
        r"^(?P<shape>hidden_shape = \(\*input_shape, -1, self\.\w+\))\n"
        + "".join(rf"(?P<{x}_name>\w+) = {_HEADS.format(x)}\.transpose\(1, 2\)\n" for x in "qkv"),
        r"\g<shape>\n\g<q_name>, \g<k_name>, \g<v_name> = _patch.project("
        r"hidden_states, self.\g<q>, self.\g<k>, self.\g<v>)\n"
        + "".join(rf"\g<{x}_name> = \g<{x}_name>.view(hidden_shape).transpose(1, 2)\n" for x in "qkv"),
        joined=("q", "k", "v"),
    ),
    # The mask is read once for each pass, so it must be the one that all the layers get.
    Rule(
        ("attention",),
        r"(?s)\A((?:(?!\battention_mask = (?!encoder_attention_mask\n)).)*)"
        r"= attention_interface\((self, \w+, \w+, \w+), "
        r"(?:attention_mask=)?(attention_mask|None)(?=, \w+=|, \*\*|\))",
        r"\1= _patch.attend(attention_interface, \2, \3",
    ),
    Rule(
        ("attention",),
        r"(?<![\w.])(?<!def )((?:\w+\.)*scaled_dot_product_attention)\(",
        r"_patch.sdpa(\1, ",
    ),
    Rule(
        ("gate and up",),
        r"(?<=\w)\((self\.\w+|[\w.]+\.silu)\(self\.(?P<gate>\w+)\((\w+)\)\) \* self\.(?P<up>\w+)\(\3\)\)",
        r"(_patch.gated(\1, self.\g<gate>, self.\g<up>, \3))",
        joined=("gate", "up"),
    ),
    Rule(
        ("activation",),
        r"^(\w+) = (self\.(?:dense|fc1|c_fc|dense_h_to_4h))\((\w+)\)\n\1 = (self\.\w*(?:act|gelu)\w*)\(\1\)$",
        r"\1 = _patch.activated(\4, \2, \3)",
    ),
    Rule(
        ("residual and norm",),
        r"^hidden_states = residual \+ hidden_states\nresidual = hidden_states\n"
        r"hidden_states = (self\.\w*norm\w*)\(hidden_states\)$",
        r"hidden_states, residual = _patch.add_and_norm(\1, hidden_states, residual)",
    ),
    Rule(
        ("down and residual",),
        r"^hidden_states = self\.mlp\(hidden_states\)\nhidden_states = residual \+ hidden_states$",
        "hidden_states = _patch.add_mlp(self.mlp, hidden_states, residual)",
    ),
)
_MLP = re.compile(
    r"(down_proj =|return) self\.down_proj\(self\.act_fn\(self\.gate_proj\((\w+)\)\) \* self\.up_proj\(\2\)\)\n"
    r"(return down_proj\n)?"
)


class Fusions(Patch):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self._function, self.parts, self._joined = rewritten(self.stock, RULES) or Rewritten(None, (), ())
        in_order = rewritten(self.stock, RULES[1:]) if "norms and rotary" in self.parts else None
        self._in_order = in_order and in_order.function
        self.is_mlp = bool(_MLP.fullmatch(body_of(self.stock)))

    def run(self, module: Any, /, *arguments: Any, **options: Any) -> Any:
        if not self._function:
            return type(module).forward(module, *arguments, **options)
        # A checkpoint matches saved tensors by their order, and its second pass may run the stock code.
        if self._in_order and torch._C._autograd._top_saved_tensors_default_hooks(True):
            return self._in_order(self, module, *arguments, **options)
        return self._function(self, module, *arguments, **options)

    def join_weights(self) -> None:
        for names in () if listeners else self._joined:
            layers: list[Any] = [getattr(self._module(), name, None) for name in names]
            if all(isinstance(patch_of(layer), linear.Linear) for layer in layers):
                weights.join(layers)

    def add_mlp(self, mlp: Any, x: Any, residual: Any) -> Any:
        patch = patch_of(mlp)
        if not (may_bypass(mlp, Fusions) and patch.is_mlp):
            self.took("down and residual", linear.NOT_PLAIN)
            return residual + mlp(x)
        inner, down = patch.gated(mlp.act_fn, mlp.gate_proj, mlp.up_proj, x), mlp.down_proj
        outcome: Any = "its residual is of another type"
        if type(residual) is type(inner) is torch.Tensor and residual.dtype is inner.dtype:
            outcome = linear.fused(inner, (down,), residual=residual)
        return outcome if self.took("down and residual", outcome) else residual + linear.unfused(outcome, down, inner)

    project, gated, activated = linear.project, linear.gated, linear.activated
    turn, norm_and_turn, add_and_norm = norms.turn, norms.norm_and_turn, norms.add_and_norm
    attend, sdpa = attention.attend, attention.sdpa
