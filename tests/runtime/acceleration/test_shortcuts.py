"""A warm layer skips its checks and views, and must start what they would. A stand-in takes the launches."""

import gc
import weakref

import pytest
import torch
from support.cases.accelerated import small_model
from support.emulator.driver import recording_driver
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from warptune.runtime import accelerate
from warptune.runtime.acceleration import linear, weights
from warptune.runtime.acceleration.patch import IN_TRAINING, NOT_JOINED
from warptune.runtime.ops.launch_replay import LaunchReplay
from warptune.runtime.ops.op import shortcuts
from warptune.runtime.routing import route

pytestmark = pytest.mark.compiles


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setenv("WARPTUNE_ROUTING", "always")
    monkeypatch.setattr(route.Route, "_must_repeat", lambda *given: True)  # So that no builder process is needed.
    monkeypatch.setattr(weights, "_may_move", lambda parameters: True)
    monkeypatch.setattr("warptune.runtime.ops.op.LINE_BYTES", 64)  # A CPU's allocations start on no more.
    with recording_driver() as driver, torch.no_grad():
        yield driver
    route.forget_choices()


def tensor_address(descriptor):
    """A clipping descriptor's base lies before its tensor, where a weight may happen to start."""
    shift = 256 * (descriptor.strides[0] + 1) if list(descriptor.shape[2:]) == [256, 256] else 0
    return descriptor.base.data_ptr() + shift * descriptor.base.dtype.itemsize


def addresses(started):
    leaves = tree_leaves([each.arguments for each in started])
    return [tensor_address(each) if hasattr(each, "block_shape") else each for each in leaves]


@pytest.mark.parametrize(("family", "changes"), [("llama", {}), ("qwen3", {"attention_bias": True})])
def test_a_warm_model_starts_the_same_kernels_on_its_own_layers_weights(gpu, monkeypatch, family, changes):
    model, tokens = accelerate(small_model(family, **changes).bfloat16()), torch.ones(1, 9, dtype=torch.long)
    names = {each.data_ptr(): name for name, each in model.named_parameters()}

    def launched():
        started = gpu.watch(lambda: model(tokens))[1]
        return [(*each[:3], [names.get(at) for at in addresses([each]) if type(at) is int]) for each in started]

    launched()
    with monkeypatch.context() as patch:
        patch.setattr(shortcuts, "get", lambda signature: None)
        expected = launched()
    for name in "linear.joined", "norms.rms_norm", "norms.rotary":
        monkeypatch.setattr(f"warptune.runtime.acceleration.{name}", None)
    assert launched() == expected
    assert any("model.layers.1.self_attn.q_proj.weight" in each[-1] for each in expected)


@pytest.fixture
def warm(gpu):
    """An input, and three joined layers that have a shortcut for it."""
    layers = tuple(accelerate(nn.Linear(64, 64, dtype=torch.bfloat16)) for _ in range(3))
    weights.join(layers)
    linear.fused(x := torch.ones(9, 64, dtype=torch.bfloat16), layers)
    assert [type(each) for each in shortcuts.values()] == [LaunchReplay]
    return x, layers


def test_weights_that_have_moved_are_read_where_they_lie_and_the_old_ones_are_freed(gpu, warm):
    x, layers = warm
    old = weakref.ref(layers[0].weight.untyped_storage())
    weights.join(layers)
    found = addresses(gpu.watch(lambda: linear.fused(x, layers))[1])
    assert layers[0].weight.data_ptr() in found
    assert layers[0].bias.data_ptr() in found
    gc.collect()
    assert old() is None


@pytest.mark.parametrize(
    ("name", "changed", "reason"),
    [
        ("weight", torch.clone, NOT_JOINED),
        ("bias", torch.clone, NOT_JOINED),
        ("weight", torch.t, NOT_JOINED),
        ("weight", lambda weight: weight.view(torch.float16), NOT_JOINED),
        ("bias", lambda bias: None, linear.NOT_PLAIN),
    ],
    ids=["weight", "bias", "transposed", "retyped", "no bias"],
)
def test_a_replaced_parameter_is_noticed(warm, name, changed, reason):
    x, layers = warm
    new = changed(getattr(layers[2], name))
    setattr(layers[2], name, None if new is None else nn.Parameter(new))
    assert linear.fused(x, layers) == reason


def test_so_are_weights_that_are_only_neighbours(warm):
    x, layers = warm
    for layer in layers:
        layer.weight = nn.Parameter(torch.from_dlpack(layer.weight.detach()))
    assert linear.fused(x, layers) == NOT_JOINED


def test_so_is_all_else_that_rules_a_fusion_out(warm):
    class Watching(TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), options=None):
            return function(*arguments, **options or {})

    x, layers = warm
    assert linear.fused(x, layers[::-1]) == NOT_JOINED
    assert "sparse" in linear.fused(x.to_sparse(), layers)
    assert linear.fused(x.as_subclass(type("Other", (torch.Tensor,), {})), layers) == route.TRACED
    with Watching():
        assert linear.fused(x, layers) == route.TRACED
    with torch.autograd.forward_ad.dual_level():
        assert linear.fused(x, layers) == route.TRACED
    with torch.autocast("cpu", torch.float16):
        assert "autocast" in linear.fused(x, layers)
    layers[0].requires_grad_(False)
    with torch.enable_grad():
        assert linear.fused(x, layers) == IN_TRAINING
    with layers[1].register_forward_hook(print):
        assert linear.fused(x, layers) == linear.NOT_PLAIN
    layers[1].__class__ = type("Computed", (nn.Linear,), {"weight": property(lambda self: torch.ones_like(x))})
    assert linear.fused(x, layers) == NOT_JOINED


def test_a_shortcut_ends_with_the_choice_that_made_it(warm, monkeypatch):
    for mode, kind in ("never", str), ("always", torch.Tensor):
        monkeypatch.setenv("WARPTUNE_ROUTING", mode)
        route.forget_choices()
        assert [type(linear.fused(*warm)) for _ in range(2)] == [kind] * 2
