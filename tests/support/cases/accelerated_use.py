"""What works on a stock model works on an accelerated one. As in `accelerated`, each case takes the device."""

import copy
import io
import tempfile
import weakref
from collections import Counter
from functools import partial, wraps

import peft
import pytest
import safetensors.torch
import torch
import transformers
from support.cases.accelerated import (
    assert_within_rounding,
    batches,
    built,
    forget_calls,
    gradients_of,
    launches,
    logits_of,
    small_model,
    taken,
    three_of,
)
from torch import nn
from torch.nn import functional

from warptune.runtime import accelerate, acceleration_report
from warptune.runtime.routing import route


def one_layer(device, family="llama", **changes):
    kinds = {"layer_types": ["full_attention"]} if family in ("gpt_oss", "gemma2") else {}
    return three_of(small_model(family, num_hidden_layers=1, **kinds | changes), device)


def short(device, padding="whole"):
    return batches(device, torch.randint(3, 64, (2, 6)))[padding]


def check_logits(models, batch, device):
    built(device, partial(logits_of, models[0], batch))
    forget_calls(models[0])
    assert_within_rounding(*(logits_of(model, batch) for model in models), "logits")


def reasons(model, part):
    return {entry.reason for entry in acceleration_report(model) if entry.part == part and entry.calls}


def memory_of(model):
    return sum(
        {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in model.parameters()}.values()
    )


def the_weights_stay_what_they_were(device):
    stock = small_model("llama", num_hidden_layers=1, attention_bias=True).to(device).half()
    model = copy.deepcopy(stock)
    parameters, kinds = list(model.parameters()), [type(each) for each in model.modules()]
    assert accelerate(accelerate(model)) is model
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert [type(each) for each in model.modules()] == kinds
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert memory_of(model) == memory_of(stock)
    state = model.state_dict()
    assert all(state[name].data_ptr() == each.data_ptr() for name, each in model.named_parameters())
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        safetensors.torch.save_model(model, f"{folder}/whole")
        loaded = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device)
    for each in (model, loaded):
        torch.testing.assert_close(each.state_dict(), stock.state_dict(), rtol=0, atol=0)
    accelerate(model, undo=True)
    assert [vars(each).keys() for each in model.modules()] == [vars(each).keys() for each in stock.modules()]
    assert all(each.untyped_storage().nbytes() == each.nbytes for each in model.parameters())
    assert torch.equal(logits_of(model, batch := short(device)), logits_of(stock, batch))


def new_weights_and_moves_reach_the_fused_ops(device):
    ours, other, batch = one_layer(device)[0], one_layer(device), short(device)
    ours.load_state_dict(other[1].state_dict())
    check_logits((ours.float().half(), *other[1:]), batch, device)
    assert {"qkv", "gate and up"} <= taken(ours)
    ours.load_state_dict(copy.deepcopy(other[1]).state_dict(), assign=True)
    check_logits((ours, *other[1:]), batch, device)
    assert "not side by side" in reasons(ours, "qkv").pop()


def copies_are_independent_and_nothing_keeps_a_model_alive(device):
    ours, stock, exact = one_layer(device)
    torch.save(ours, file := io.BytesIO())
    copies = copy.deepcopy(ours), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    layer = weakref.ref(ours.model.layers[0])
    assert "forward" not in vars(layer()._replicate_for_data_parallel())
    del ours
    assert layer() is None
    for each in copies:
        check_logits((each, stock, exact), short(device), device)
        assert "attention" in taken(each)


def hooks_run_and_may_change_values(device):
    models, calls = one_layer(device), Counter()

    def doubled(name, module, inputs, output):
        calls[name] += 1
        return output * 2

    names = "self_attn.k_proj", "mlp", "mlp.act_fn", "mlp.down_proj", "post_attention_layernorm"
    for model in models:
        for name in names:
            model.model.layers[0].get_submodule(name).register_forward_hook(partial(doubled, name))
    check_logits(models, short(device), device)
    assert calls.keys() == set(names)
    assert len(set(calls.values())) == 1


def lora_adapters_train_and_merge(device):
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj", "up_proj"], init_lora_weights=False)
    models, batch = [], short(device)
    for model in one_layer(device):
        torch.manual_seed(1)
        models.append(peft.get_peft_model(model, copy.deepcopy(config)))
    built(device, partial(gradients_of, models[0], batch))
    found = [gradients_of(model, batch) for model in models]
    assert len(found[0]) == 7
    for key in found[0]:
        assert_within_rounding(*(each[key] for each in found), key)
    check_logits(models, batch, device)
    merged = [model.merge_and_unload() for model in models]
    check_logits(merged, batch, device)
    assert {"qkv", "gate and up"} <= taken(merged[0])


def generate_gives_the_stock_scores(device):
    models, batch = one_layer(device), short(device, "left")
    forced = torch.randint(3, 64, (9,)).tolist()  # Rounding must not choose another token.
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True, "disable_compile": True}
    options |= {"prefix_allowed_tokens_fn": lambda _, so_far: [forced[len(so_far)]]}
    for cache in ("dynamic", "static"):
        runs = [partial(model.generate, **batch, **options, cache_implementation=cache) for model in models]
        built(device, runs[0])
        forget_calls(models[0])
        assert_within_rounding(
            *(torch.stack(run().logits).half() for run in runs[:2]), torch.stack(runs[2]().logits), cache
        )
        assert reasons(models[0], "attention") == {None}


def what_ours_cannot_express_is_left_with_the_reason(device):
    models, batch = one_layer(device, attention_dropout=0.5), short(device)
    mask = (torch.rand(2, 1, 6, 6) < 0.5) | torch.eye(6, dtype=torch.bool)
    check_logits(models, batch | {"attention_mask": mask.to(device)}, device)
    assert "more than padding" in reasons(models[0], "attention").pop()
    forget_calls(models[0])
    logits_of(models[0].train(), batch)
    assert reasons(models[0], "attention") == {"it has dropout"}
    with torch.no_grad():
        assert one_layer(device, "gpt_oss")[0](**batch, output_attentions=True).attentions[0].shape == (2, 2, 6, 6)


def a_cap_on_the_scores_is_kept(device):
    exact = small_model("gemma2", num_hidden_layers=1, attn_logit_softcapping=0.05)
    exact.set_attn_implementation("eager")
    check_logits(models := three_of(exact, device), short(device, "right"), device)
    assert reasons(models[0], "attention") == {None}


def gpt2s_transposed_layers_are_taken(device):
    config = transformers.GPT2Config(vocab_size=64, n_embd=64, n_head=2, n_layer=1, n_inner=64, initializer_range=0.1)
    check_logits(
        models := three_of(transformers.GPT2LMHeadModel(config).eval().half().float(), device), short(device), device
    )
    assert {entry.reason for entry in acceleration_report(models[0]) if entry.calls and entry.part != "activation"} == {
        None
    }
    assert "left" not in str(acceleration_report(models[0]))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.w1, self.w2, self.w3 = (nn.Linear(64, width) for width in (192, 64, 64, 64))
        self.pool = nn.MultiheadAttention(64, 2, batch_first=True)

    def forward(self, x, causal=True):
        q, k, v = self.qkv(x).view(len(x), -1, 3, 2, 32).permute(2, 0, 3, 1, 4)
        x = x + functional.scaled_dot_product_attention(q, k, v, is_causal=causal).transpose(1, 2).flatten(2)
        x = self.w2(functional.silu(self.w1(x)) * self.w3(x)).relu_()
        return self.pool(x, x, x)[0]


def any_module_is_taken(device):
    models, x = three_of(Block().half().float(), device), torch.randn(2, 7, 64, device=device).half()
    with torch.no_grad():
        built(device, partial(models[0], x))
        assert_within_rounding(models[0](x), models[1](x), models[2](x.float()), "out")
    assert taken(models[0]) == {"linear", "attention", "gate and up"}
    assert "MultiheadAttention's code is not of a known form" in str(acceleration_report(models[0]))
    built(device, lambda: models[0](x).sum().backward())
    with torch.autocast(device, torch.bfloat16):
        assert accelerate(copy.deepcopy(models[2]))(x.float()).dtype == torch.bfloat16


def what_the_rule_leaves_is_remembered_until_the_choices_change(device):
    layer, x = accelerate(nn.Linear(64, 64).to(device).half()), torch.randn(4, 64, device=device).half()

    def refused(self, bucket, call):
        bucket.refuse("it is slower")
        return bucket

    route.forget_choices()
    with pytest.MonkeyPatch.context() as patch, torch.no_grad():
        patch.setattr(route.Route, "_opened", refused)
        expected = layer(x)
        patch.setattr(type(layer.forward), "run", None)
        assert torch.equal(layer(x), expected)
    assert acceleration_report(layer) == [("", "linear", 2, "it is slower")]
    route.forget_choices()
    with torch.no_grad():
        built(device, partial(layer, x))
    assert taken(layer) == {"linear"}


def a_compiled_model_traces_the_stock_code(device):
    ours, stock, _ = one_layer(device)
    with launches() as seen:
        found = logits_of(torch.compile(ours, backend="eager", fullgraph=True), batch := short(device))
    torch.testing.assert_close(found, logits_of(stock, batch), rtol=0, atol=0.01)
    assert not seen


def a_build_may_arrive_between_a_checkpoints_two_passes(device):
    models, batch = one_layer(device), short(device)
    for model in models:
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
    route.forget_choices()

    def unbuilt(*arguments):
        raise route.Declined("it is being built", is_final=False)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(route.Route, "_when_built", unbuilt)
        loss = models[0](**batch).logits.float().square().mean()
    loss.backward()
    del loss
    built(device, partial(gradients_of, models[0], batch))
    found = [gradients_of(model, batch) for model in models]
    assert {"linear", "rotary"} <= taken(models[0])
    for key in found[0]:
        assert_within_rounding(*(each[key] for each in found), key)


def the_patches_may_step_aside_between_a_checkpoints_two_passes(device):
    """As on a card for which nothing is tuned. Qwen3's fusion moves its norms past a projection."""
    ours, stock, _ = one_layer(device, "qwen3", num_key_value_heads=2)
    batch = short(device)
    for model in (ours, stock):
        model.train().gradient_checkpointing_enable({"use_reentrant": False})
    route.forget_choices()

    def unbuilt(*arguments):
        raise route.Declined(route.BUILDING, is_final=False)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(route.Route, "_when_built", unbuilt)
        losses = [model(**batch).logits.float().square().sum() for model in (ours, stock)]
    accelerate(ours, undo=True)
    torch.testing.assert_close(*map(torch.autograd.grad, losses, ([*ours.parameters()], [*stock.parameters()])))


class Gated(nn.Module):
    def __init__(self, gates):
        super().__init__()
        self.gate, self.up, self.down = nn.Linear(32, gates), nn.Linear(32, 63), nn.Linear(63, 8)

    def forward(self, x):
        return self.down(functional.silu(self.gate(x)) * self.up(x))


def a_gate_that_is_broadcast_and_a_computed_weight_are_not_fused(device):
    x, computed, uses = torch.randn(4, 32, device=device).half(), Gated(63), []
    nn.utils.parametrize.register_parametrization(computed.up, "weight", step := nn.Tanh())
    step.register_forward_hook(lambda *_: uses.append(None))  # A spectral norm would iterate at each use.
    for exact in (Gated(1), computed):
        models = three_of(exact.half().float(), device)
        with torch.no_grad():
            built(device, partial(models[0], x))
            uses.clear()
            assert_within_rounding(models[0](x), models[1](x), models[2](x.float()), "out")
        assert taken(models[0]) == {"linear"}
    assert len(uses) == 3


def tracers_get_the_stock_code(device):
    stock, x = nn.Sequential(Gated(63)).to(device).half(), torch.randn(4, 32, device=device).half()
    ours = accelerate(copy.deepcopy(stock))
    assert torch.fx.symbolic_trace(ours).code == torch.fx.symbolic_trace(stock).code
    assert torch.equal(torch.export.export(ours[0], (x,)).module()(x), stock(x))


def float32_weights_train_under_autocast(device):
    exact, batch = small_model("llama", num_hidden_layers=1, mlp_bias=True).to(device), short(device)
    models = accelerate(copy.deepcopy(exact)), copy.deepcopy(exact)
    for model in models:
        model.forward = torch.autocast(device, torch.float16)(model.forward)
    built(device, partial(gradients_of, models[0], batch))
    forget_calls(models[0].model)
    found = [gradients_of(model, batch) for model in (*models, exact)]
    assert reasons(models[0].model, "linear") == {None}
    for key in found[0]:
        assert_within_rounding(found[0][key].half(), found[1][key], found[2][key], key)


class Doubled(nn.Linear):
    def forward(self, x):
        return super().forward(x) * 2


def a_shallow_copy_and_a_class_that_is_changed_later_run_their_own_code(device):
    x = torch.randn(4, 32, device=device).half()

    def changed(model):
        other = copy.copy(model)
        other._modules = model._modules | {"gate": model.up, "up": model.gate}
        model.up.__class__ = Doubled
        return partial(other, x.to(model.up.weight.dtype))

    with torch.no_grad():
        runs = [changed(model) for model in three_of(Gated(63).half().float(), device)]
        assert_within_rounding(*(built(device, run) for run in runs), "out")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(nn.Linear, "forward", wraps(nn.Linear.forward)(lambda self, x: x))
        assert accelerate(nn.Linear(32, 8).to(device).half())(x) is x


CASES = [
    the_weights_stay_what_they_were,
    new_weights_and_moves_reach_the_fused_ops,
    copies_are_independent_and_nothing_keeps_a_model_alive,
    hooks_run_and_may_change_values,
    lora_adapters_train_and_merge,
    generate_gives_the_stock_scores,
    what_ours_cannot_express_is_left_with_the_reason,
    a_cap_on_the_scores_is_kept,
    gpt2s_transposed_layers_are_taken,
    any_module_is_taken,
    what_the_rule_leaves_is_remembered_until_the_choices_change,
    a_compiled_model_traces_the_stock_code,
    a_build_may_arrive_between_a_checkpoints_two_passes,
    the_patches_may_step_aside_between_a_checkpoints_two_passes,
    a_gate_that_is_broadcast_and_a_computed_weight_are_not_fused,
    tracers_get_the_stock_code,
    float32_weights_train_under_autocast,
    a_shallow_copy_and_a_class_that_is_changed_later_run_their_own_code,
]
