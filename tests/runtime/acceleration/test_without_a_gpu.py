"""With no GPU and no interpreter: the model is PyTorch's, and its problems can be listed."""

import copy
import importlib.util
from collections import Counter

import pytest
import torch
from support.cases.accelerated import batches, gradients_of, logits_of, small_model, taken

from warptune import InvalidInput
from warptune.runtime import accelerate, acceleration_report
from warptune.runtime.acceleration.source import Rule, rewritten
from warptune.runtime.routing import route


@pytest.fixture(autouse=True)
def process():
    yield
    route.forget_choices()


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "gemma3_text", "gpt_oss", "bert"])
def test_what_is_left_to_pytorch_is_the_stock_computation_bit_for_bit(family):
    stock, batch = small_model(family).bfloat16(), batches("cpu")["left"]
    ours = accelerate(copy.deepcopy(stock))
    with route.listing(lambda *problem: None):  # Otherwise the patches step aside at their first call.
        assert torch.equal(logits_of(ours, batch), logits_of(stock, batch))
    assert torch.equal(logits_of(ours, batch), logits_of(stock, batch))
    torch.testing.assert_close(gradients_of(ours, batch), gradients_of(stock, batch), rtol=0, atol=0)
    assert not taken(ours)
    assert "PyTorch: its tensors are not on a GPU" in str(acceleration_report(ours))
    assert not route._running


def test_where_nothing_can_be_ours_the_patches_step_aside_until_the_model_moves():
    model = accelerate(small_model("llama"))
    logits_of(model, batches("cpu")["whole"])
    assert not any("forward" in vars(module) for module in model.modules())
    assert "forward" in vars(model.bfloat16().lm_head)
    assert not any("_apply" in vars(module) for module in accelerate(model, undo=True).modules())


def listed(run):
    seen = Counter()

    def note(kernel, problem):
        fields = ("m", "n", "k", "layout", "epilogue", "residual") if kernel == "matmul" else ()
        seen[kernel, *(problem[name] for name in fields)] += 1

    with route.listing(note):
        run(accelerate(small_model("llama", vocab_size=80).bfloat16()), batches("cpu")["whole"])
    return seen


def test_inference_lists_the_fused_problems():
    assert listed(logits_of) == {
        ("matmul", 22, 128, 64, "nt", "none", False): 2,
        ("matmul", 22, 64, 64, "nt", "none", False): 2,
        ("matmul", 22, 192, 64, "nt", "swiglu", False): 2,
        ("matmul", 22, 64, 96, "nt", "none", True): 2,
        ("matmul", 22, 80, 64, "nt", "none", False): 1,
        **{("attention",): 2, ("rotary",): 2, ("rms_norm",): 5},
    }


def test_training_lists_the_backward_problems_too():
    seen = listed(gradients_of)
    assert Counter(key[4] for key in seen.elements() if key[0] == "matmul") == {"nt": 15, "nn": 15, "tn": 15}
    assert seen["matmul", 80, 64, 22, "tn", "none", False] == 1
    counts = {"rotary": 4, "attention": 2, "attention_backward": 2, "rms_norm": 5, "rms_norm_backward": 5}
    assert {key[0]: count for key, count in seen.items() if key[0] != "matmul"} == counts


def test_a_source_file_that_changed_after_its_import_is_not_trusted(tmp_path):
    (file := tmp_path / "edited.py").write_text("def first(x):\n    return x + 1\ndef second(x):\n    return x * 2\n")
    spec = importlib.util.spec_from_file_location("edited", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    file.write_text(file.read_text().replace("x + 1", "x - 1"))
    rules = (Rule(("doubled",), "return x", "return 2 * x"),)
    assert rewritten(module.first, rules) is None
    assert rewritten(module.second, rules).function(None, 3) == 12


def test_only_a_module_is_taken():
    with pytest.raises(InvalidInput, match=r"torch\.nn\.Module, not function"):
        accelerate(lambda x: x)
