"""Accelerated models against stock ones. Each case takes the device, and runs where `WARPTUNE_ROUTING` is `always`."""

import copy
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers
from support.cases import pytorch_program
from torch import nn
from torch.utils._pytree import tree_leaves

from warptune.kernels.core.problems import problem_fields
from warptune.runtime import accelerate, acceleration_report, wait_for_builds
from warptune.runtime.lookup.resolver import registry
from warptune.runtime.ops import op
from warptune.runtime.ops.launch_replay import LaunchReplay

SMOL = Path(__file__).parents[3] / ".venv/SmolLM2-135M"
_SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 2, "initializer_range": 0.1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_GROUPED = {"num_key_value_heads": 1, "head_dim": 32}
_WINDOWED = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_LATENT = {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_nope_head_dim": 32, "qk_rope_head_dim": 16, "v_head_dim": 32}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_DENSE = {"qkv", "attention", "gate and up", "norm", "linear"}
_LLAMA = _DENSE | {"rotary", "residual and norm", "down and residual"}
# For each model type: its config, and the parts that must run on our kernels.
FAMILIES = {
    "llama": (_GROUPED | {"tie_word_embeddings": True}, _LLAMA),
    "qwen3_moe": (
        _GROUPED | _EXPERTS | {"num_experts": 4},
        {"qkv", "norms and rotary", "attention", "residual and norm", "experts"},
    ),
    "gemma3_text": (_GROUPED | _WINDOWED, _DENSE | {"norms and rotary"}),
    "gpt_oss": (
        _GROUPED | _WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2},
        {"qkv", "rotary", "attention", "residual and norm", "experts"},
    ),
    "deepseek_v3": (
        _LATENT
        | _EXPERTS
        | {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 2},
        {"linear", "norm", "attention", "residual and norm", "gate and up", "experts"},
    ),
    "bert": ({"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}, {"qkv", "attention", "activation"}),
}


def small_model(family, **changes):
    config = transformers.AutoConfig.for_model(family, **_SIZES | FAMILIES.get(family, [_GROUPED])[0] | changes)
    auto = transformers.AutoModelForMaskedLM if family == "bert" else transformers.AutoModelForCausalLM
    model = auto.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.dim() == 1 or "bias" in name:  # Ones and zeros would hide a lost weight, bias or sink.
                parameter += torch.randn_like(parameter) * 0.2
    return model.half().float()


def batches(device, tokens=None):
    """Whole, padded on the left and padded on the right. The padding has labels too."""
    tokens = torch.randint(3, 64, (2, 11)) if tokens is None else tokens
    mask = torch.ones_like(tokens)
    mask[0, :4] = 0
    masks = {"whole": None, "left": mask.to(device), "right": mask.flip(1).to(device)}
    return {name: {"input_ids": tokens.to(device), "attention_mask": each} for name, each in masks.items()}


@contextmanager
def launches(label=lambda kernel, problem: kernel.name):
    """Counts the calls that run our kernels: through a launcher or a replay, and not as a dry run that loads them."""
    seen, record, replay = Counter(), op.record, LaunchReplay.__call__

    def counted(kernel, launch, problem, config, *tensors):
        launch(problem, config, *tensors)
        if not any(isinstance(each, torch.Tensor) and each.is_meta for each in tree_leaves(tensors)):
            seen[label(kernel, problem)] += 1

    def recorded(*arguments):
        before = seen.copy()
        outputs, made = record(*arguments)
        if made:
            made.counts = seen - before
        return outputs, made

    def replayed(made, addresses):
        if outputs := replay(made, addresses):
            seen.update(made.counts)
        return outputs

    op.forget_signatures()  # Earlier replays have no counts.
    with pytest.MonkeyPatch.context() as patch:
        for kernel in registry():
            patch.setattr(kernel, "launch", partial(counted, kernel, kernel.launch))
        patch.setattr(op, "record", recorded)
        patch.setattr(LaunchReplay, "__call__", replayed)
        yield seen


def built(device, run):
    """What `run` gives once its kernels are there. Some calls are only reached when others are ours."""
    for _ in range(3 if device == "cuda" else 0):
        run()
        assert wait_for_builds(200)
    return run()


def taken(model):
    return {entry.part for entry in acceleration_report(model) if entry.reason is None}


def forget_calls(model):
    for module in model.modules():
        if "forward" in vars(module):
            module.forward.calls.clear()


def assert_within_rounding(ours, stock, exact, what):
    """At most twice as far from the float32 model as the stock 16-bit one is."""
    error, usual = ((each.float() - exact).norm().item() for each in (ours, stock))
    assert error <= 2 * usual + torch.finfo(ours.dtype).eps * exact.norm().item(), (what, error, usual)


def logits_of(model, batch):
    with torch.no_grad():
        return model(**batch).logits


def gradients_of(model, batch):
    model.zero_grad()
    logits = model(**batch).logits
    # Summed, so that the gradients stay above float16's least normal number.
    nn.functional.cross_entropy(logits.float().flatten(0, 1), batch["input_ids"].flatten(), reduction="sum").backward()
    found = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return found | {"logits": logits.detach()}


def of_each(run, models, batch):
    """Rounding can send a token to another expert, so all the models take the experts that the last one chose."""
    chosen, topk = [], torch.topk

    def recording(*arguments, **options):
        chosen.append(found := topk(*arguments, **options))
        return found

    def replaying(earlier, scores, *arguments, **options):
        indices = next(earlier).indices
        return scores.gather(-1, indices), indices

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "topk", recording)
        found = [run(models[-1], batch)]
        for model in models[:-1]:
            patch.setattr(torch, "topk", partial(replaying, iter(chosen)))
            found.insert(-1, run(model, batch))
    return found


def three_of(exact, device, dtype=torch.float16):
    stock = copy.deepcopy(exact.to(device)).to(dtype)
    return accelerate(copy.deepcopy(stock)), stock, exact


def check_model(models, inputs, parts, device):
    ours = models[0]
    for name, batch in inputs.items():
        built(device, partial(logits_of, ours, batch))
        forget_calls(ours)
        with launches() as seen:
            assert_within_rounding(*of_each(logits_of, models, batch), name)
        assert parts <= taken(ours), (name, str(acceleration_report(ours)))
        assert {"matmul", "attention"} | ({"grouped_matmul"} if "experts" in parts else set()) <= set(seen)


def check_gradients(models, inputs, parts, device):
    ours = models[0]
    for name, batch in inputs.items():
        built(device, partial(gradients_of, ours, batch))
        forget_calls(ours)
        with launches() as seen:
            found = of_each(gradients_of, models, batch)
        assert found[0].keys() == found[1].keys()
        for key in found[0]:
            if not key.endswith("key.bias"):  # Its gradient is zero, and so all rounding.
                assert_within_rounding(*(each[key] for each in found), (name, key))
        assert parts & {"linear", "rotary", "experts", "attention", "norm", "residual and norm"} <= taken(ours), str(
            acceleration_report(ours)
        )
        assert {"matmul", "attention", "attention_backward"} <= set(seen)


def same_logits(family, device):
    check_model(three_of(small_model(family), device), batches(device), FAMILIES[family][1], device)


def same_gradients(family, paddings, device):
    inputs = {name: batch for name, batch in batches(device).items() if name in paddings}
    check_gradients(three_of(small_model(family), device), inputs, FAMILIES[family][1], device)


def a_wider_llama_in_bfloat16(device):
    """Long and wide enough for Hopper's own kernels. The interpreter would truncate where a GPU rounds."""
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 4, "head_dim": 128}
    models = three_of(small_model("llama", **sizes, initializer_range=0.04), device, torch.bfloat16)
    inputs = batches(device, torch.randint(3, 64, (2, 333)))
    check_model(models, inputs, _LLAMA, device)
    check_gradients(models, inputs, _LLAMA, device)


def the_real_smollm2(device):
    """`make test` has fetched it."""
    exact = transformers.AutoModelForCausalLM.from_pretrained(SMOL, num_hidden_layers=2, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    texts = ["The quick brown fox jumps over the lazy dog.", "Gravity is the force by which a planet draws bodies in."]
    tokens = torch.tensor([each[:8] for each in tokenizer(texts)["input_ids"]])
    models, inputs = three_of(exact, device), {"left": batches(device, tokens)["left"]}
    # The interpreter would take minutes for the 49,152 columns, and for the large weights' gradients.
    accelerate(models[0].lm_head, undo=True)
    for name, parameter in (each for model in models for each in model.named_parameters()):
        parameter.requires_grad_(parameter.dim() == 1 or "k_proj" in name)
    check_model(models, inputs, _LLAMA - {"linear"}, device)
    check_gradients(models, inputs, _LLAMA, device)


def problems_launched(family):
    """With their counts, for the program's work on an accelerated model."""
    seen = Counter()

    def counted(kernel, launch, problem, *arguments):
        seen[kernel.name, *problem_fields(problem).items()] += 1
        launch(problem, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        for kernel in registry():
            patch.setattr(kernel, "launch", partial(counted, kernel, kernel.launch))
        pytorch_program.work(accelerate(pytorch_program.model_of(family)))
    return seen
