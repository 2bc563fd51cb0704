"""transformers' models under the compile back end. Each case takes the device, and needs `WARPTUNE_ROUTING=always`."""

import copy
from functools import partial
from unittest import mock

import torch
import transformers
from support.cases import accelerated
from support.cases.accelerated import assert_within_rounding, batches, built, gradients_of, launches, logits_of
from support.cases.compiled import compiled, in_pytorch
from torch._dynamo.utils import counters

from warptune.runtime import wait_for_builds
from warptune.runtime.lookup.resolver import configs

_ALL_EXPERTS = {"num_experts_per_tok": 4}  # Rounding could send a token to other experts.
_WINDOWED = {"layer_types": ["sliding_attention"]}
_CHANGES = {
    "llama": {"num_attention_heads": 4, "num_key_value_heads": 2},
    "qwen3_moe": _ALL_EXPERTS,
    "gemma3_text": _WINDOWED,
    # Each head has a sink, and the rounding errors of only two gradients would compare by chance.
    "gpt_oss": _WINDOWED | _ALL_EXPERTS | {"num_attention_heads": 16, "head_dim": 8},
    "deepseek_v3": _ALL_EXPERTS | {"first_k_dense_replace": 0},
    "bert": {},
}
FAMILIES = list(_CHANGES)


def models(family, device):
    """Of one layer, in 16 bits and in 32. PyTorch compiles experts only in bfloat16."""
    changes = _CHANGES[family]
    if (family, device) == ("deepseek_v3", "cpu"):  # There PyTorch spells attention out unless v is as wide as k.
        changes = changes | {"v_head_dim": 48}
    exact = accelerated.small_model(family, num_hidden_layers=1, **changes).to(device)
    stock = copy.deepcopy(exact).to(torch.bfloat16 if _has_experts(family) else torch.float16)
    exact.load_state_dict(stock.state_dict())
    return stock, exact


def _has_experts(family):
    return "num_experts_per_tok" in _CHANGES[family]


def tokens(device, *shape):
    return torch.randint(3, 64, shape, device=device)


def _compare(run, ours, stock, exact, batch):
    """Gives the kernels that ours launched."""

    def results(model):
        found = run(model, batch | {"use_cache": False})
        return (
            {"logits": found} if run is logits_of else {name.replace("_orig_mod.", ""): found[name] for name in found}
        )

    with launches() as seen:
        found = results(ours)
    usual, precise = results(stock), results(exact)
    assert found.keys() == usual.keys()
    for name in found:
        if not name.endswith("key.bias"):  # Its gradient is zero, and so all rounding.
            assert_within_rounding(found[name], usual[name], precise[name], name)
    return set(seen)


def a_family(family, trains, is_padded, device):
    stock, exact = models(family, device)
    ours, left = compiled(stock, device, dynamic=False)
    attends = not is_padded and family != "gpt_oss"  # That model spells its attention out.
    wanted = {"grouped_matmul": _has_experts(family), "attention": attends, "attention_backward": attends and trains}
    sides = ("left", "right") if family == "llama" else ("left",)  # Both run one graph, in which PyTorch has the mask.
    for side in sides if is_padded else ("whole",):
        seen = _compare(gradients_of if trains else logits_of, ours, stock, exact, batches(device)[side])
        assert seen == {"matmul", *filter(wanted.get, wanted)}, (seen, left)
    assert not any(name.startswith(("aten.mm.", "aten.addmm.")) for name in left), in_pytorch(left)


def the_real_smollm2(device):
    load = partial(transformers.AutoModelForCausalLM.from_pretrained, accelerated.SMOL, num_hidden_layers=2)
    stock, exact = (load(dtype=dtype).to(device) for dtype in (torch.float16, torch.float32))
    text = transformers.AutoTokenizer.from_pretrained(accelerated.SMOL)("The quick brown fox jumps over the lazy dog.")
    # The interpreter would take minutes for the 49,152 columns, and for the large weights' gradients.
    for name, parameter in (each for model in (stock, exact) for each in model.named_parameters()):
        parameter.requires_grad_(parameter.dim() == 1 or "k_proj" in name)
    ours = copy.deepcopy(stock)
    ours.model, _ = compiled(ours.model, device, dynamic=False)
    batch = {"input_ids": torch.tensor([text["input_ids"]], device=device)}
    assert _compare(gradients_of, ours, stock, exact, batch) == {"matmul", "attention", "attention_backward"}


@torch.no_grad()
def decoding(has_holes, device):
    """In CUDA graphs. `generate` passes a mask as an input, and so it may hide any keys."""
    (stock, exact), prompt, steps = models("llama", device), tokens(device, 2, 9), tokens(device, 4, 2, 1)
    ours, left = compiled(stock, device, dynamic=False, options={"triton.cudagraphs": device == "cuda"})
    places = torch.arange(24, device=device)
    kept = (torch.rand(2, 1, 1, 24, device=device) < 0.6) | (places == 5)

    def logits(model, step):
        model(prompt, past_key_values=(cache := transformers.StaticCache(model.config, max_cache_len=24)))
        masks = [kept & (places <= 9 + number) if has_holes else None for number in range(len(steps))]
        run = partial(step, past_key_values=cache)
        return torch.cat([run(new, attention_mask=mask).logits.clone() for new, mask in zip(steps, masks, strict=True)])

    counters.clear()
    with launches() as seen:
        assert_within_rounding(logits(stock, ours), logits(stock, stock), logits(exact, exact), "logits")
    assert set(seen) == {"matmul", "attention"}, seen
    assert not in_pytorch(left), in_pytorch(left)
    assert not counters["inductor"]["cudagraph_skips"]


@torch.no_grad()
def prefill_at_dynamic_lengths(device):
    stock, exact = models("llama", device)
    ours, left = compiled(stock, device)
    for length in 11, 37:
        torch._dynamo.mark_dynamic(prompt := tokens(device, 2, length), 1)
        if device == "cuda":
            built(device, partial(ours, prompt))
        with launches() as seen:
            assert_within_rounding(*(model(prompt).logits for model in (ours, stock, exact)), length)
        assert seen == {"attention": 1, "matmul": 7}, (seen, left)  # Gate and up are one.
    assert left.count("warptune_routed.gated_matmul.default") == 1, left  # So it was compiled once.
    # The rotary embedding's frequencies times its positions is a `bmm` of one batch, which Inductor makes an `mm` on a
    # GPU. It is PyTorch's, as ours take no dynamic number of columns.
    angles = ["aten.mm.default float32[16, 1] float32[1, ?]"] if device == "cuda" else []
    assert in_pytorch(left) == angles, in_pytorch(left)


@torch.no_grad()
def a_growing_cache_is_looked_up_once(device):
    (stock, exact), prompt, steps = models("llama", device), tokens(device, 1, 40), tokens(device, 6, 1, 1)
    ours, left = compiled(stock, device)

    def decoder(model, step):
        cache = model(prompt).past_key_values
        return lambda some: torch.cat([step(new, past_key_values=cache).logits for new in some])

    decoders = decoder(stock, ours), decoder(stock, stock), decoder(exact, exact)
    for each in decoders:  # The second length makes it dynamic.
        each(steps[:3])
    assert wait_for_builds(200)
    graphs = len(left)
    with mock.patch.object(configs(), "answer", side_effect=AssertionError), launches() as seen:
        assert_within_rounding(*(each(steps[3:]) for each in decoders), "logits")
    assert seen["attention"], seen
    assert len(left) == graphs
    assert not in_pytorch(left), in_pytorch(left)
