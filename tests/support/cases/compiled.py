"""The compile back end against eager PyTorch. Each case takes the device, and needs `WARPTUNE_ROUTING=always`."""

import os
import re
import tempfile
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.cases.accelerated import assert_within_rounding, launches
from torch._dynamo.utils import counters
from torch._inductor import config
from torch._inductor.utils import run_and_get_code
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from transformers.activations import NewGELUActivation

from warptune.records import Device
from warptune.runtime import load_snapshot, save_snapshot
from warptune.runtime.inductor import choices
from warptune.runtime.inductor.graphs import is_static
from warptune.runtime.lookup.resolver import Configs, configs, use
from warptune.runtime.ops.operands import dtype_name
from warptune.runtime.routing.route import forget_choices

sdpa = functional.scaled_dot_product_attention


def compiled(function, device, is_cached=False, **arguments):
    """With the list of the ops that are left after our passes."""
    torch.compiler.reset()
    left, options = [], arguments.pop("options", {})
    if device == "cpu":  # C++ is slow to build, so Inductor calls ATen.
        config.fallback_by_default = True
        config.cpp.vec_isa_ok, config.cpp_cache_precompile_headers = False, False
    if not is_cached:
        options["post_grad_custom_post_pass"] = lambda graph: left.extend(map(_described, graph.nodes))
    return torch.compile(function, backend="warptune", fullgraph=True, options=options, **arguments), left


def _described(node):
    """An op that could have been ours comes with its operands, in which ? is a dynamic size."""
    if not in_pytorch([name := str(node.target)]):
        return name
    tensors = [each for source in node.all_input_nodes if torch.is_tensor(each := source.meta.get("val"))]
    shapes = [", ".join(str(size) if is_static(size) else "?" for size in each.shape) for each in tensors]
    return " ".join(
        [name, *(f"{dtype_name(each.dtype)}[{shape}]" for each, shape in zip(tensors, shapes, strict=True))]
    )


def in_pytorch(left):
    return [name for name in left if name.startswith(("aten.mm", "aten.addmm", "aten._scaled_dot", "aten._grouped"))]


def _epilogue(kernel, problem):
    return " ".join([problem.epilogue, *(name for name in ("bias", "residual") if getattr(problem, name))])


def _used_twice(x, w, u, b, r):
    return functional.silu(product := x @ w.T) + product


# For each function of x, two weights, a bias and a residual: the products that it must become.
EPILOGUES = [
    (lambda x, w, u, b, r: functional.linear(x, w, b).relu() + r, ["relu bias residual"]),
    (lambda x, w, u, b, r: functional.gelu(x @ w.T + b), ["gelu bias"]),
    (lambda x, w, u, b, r: NewGELUActivation()(x @ w.T), ["gelu_tanh"]),
    (lambda x, w, u, b, r: (y := x @ w.T) * y.sigmoid(), ["silu"]),
    (lambda x, w, u, b, r: (x @ u.T) * functional.silu(x @ w.T), ["swiglu"]),
    (lambda x, w, u, b, r: functional.gelu(x @ w.T, approximate="tanh") * (x @ u.T), ["geglu_tanh"]),
    (lambda x, w, u, b, r: x @ w.T + x @ u.T, ["none residual", "none"]),
    # These only look like epilogues.
    (lambda x, w, u, b, r: functional.silu(x @ w.T) * (x.flip(0) @ u.T), ["silu", "none"]),
    (lambda x, w, u, b, r: (y := x @ w.T) * (1.702 * y).sigmoid(), ["none"]),
    (lambda x, w, u, b, r: torch.add(x @ w.T, r, alpha=2), ["none"]),
    (lambda x, w, u, b, r: x @ w.T + r[:1], ["none"]),
    (lambda x, w, u, b, r: x @ w.T + r.float(), ["none"]),
    (_used_twice, ["none"]),
]


def operands(device):
    shapes = (2, 5, 32), (48, 32), (48, 32), (48,), (2, 5, 48)
    return [torch.randn(shape, device=device).mul(0.5).half() for shape in shapes]


@torch.no_grad()
def epilogues(device):
    def each_on_its_own(given):
        return [function(*tensors) for (function, _), tensors in zip(EPILOGUES, given, strict=True)]

    given = [operands(device) for _ in EPILOGUES]
    exact = each_on_its_own([[each.float() for each in tensors] for tensors in given])
    with launches(_epilogue) as seen:
        found = compiled(each_on_its_own, device)[0](given)
    for number, results in enumerate(zip(found, each_on_its_own(given), exact, strict=True)):
        assert results[0].dtype == results[1].dtype
        assert_within_rounding(*results, number)
    assert seen == Counter(name for _, names in EPILOGUES for name in names), seen


def experts(device):
    def run(function, dtype):
        x, w = (each.to(dtype).requires_grad_() for each in (rows, weights))
        (out := function(x, w)).backward(grad.to(dtype))
        return out.detach(), x.grad, w.grad

    def by_expert(x, w):
        return torch.cat([part @ matrix.T for part, matrix in zip(x.split([7, 0, 17]), w, strict=True)])

    rows, weights, grad = (
        torch.randn(each, device=device).bfloat16().float() for each in ((24, 32), (3, 48, 32), (24, 48))
    )
    ends = torch.tensor([7, 7, 24], dtype=torch.int32, device=device)
    ours, _ = compiled(lambda x, w: torch._grouped_mm(x, w.mT, ends), device)
    with launches() as seen:
        found = run(ours, torch.bfloat16)
    for results in zip(found, run(by_expert, torch.bfloat16), run(by_expert, torch.float32), strict=True):
        assert_within_rounding(*results, "experts")
    assert seen == {"grouped_matmul": 2}, seen


def attention_that_ours_can_and_cannot_express(device):
    def calls(q, k, v, mask):
        behind = torch.arange(12, device=device)[:, None] - torch.arange(12, device=device)
        repeated = [each[:, :2].repeat_interleave(2, 1) for each in (k, v)]
        return torch.cat(
            [
                sdpa(q, k, v, attn_mask=(behind >= 0) & (behind < 5), scale=0.3),
                checkpoint(partial(sdpa, is_causal=True), q, *repeated, use_reentrant=False),
                sdpa(q[:, :, :7], k, v, is_causal=True),
                sdpa(q, k, v, attn_mask=mask),
            ],
            2,
        )

    def run(function, dtype):
        heads = [each.to(dtype).requires_grad_() for each in given]
        (out := function(*heads, mask)).backward(grad.to(dtype))
        return out.detach(), *(each.grad for each in heads)

    given, grad = (torch.randn(each, device=device).half().float() for each in ((3, 1, 4, 12, 32), (1, 4, 43, 32)))
    mask = (torch.rand(12, 12, device=device) < 0.5) | torch.eye(12, dtype=torch.bool, device=device)
    ours, left = compiled(calls, device)
    with launches() as seen:
        found = run(ours, torch.float16)
    for number, results in enumerate(zip(found, run(calls, torch.float16), run(calls, torch.float32), strict=True)):
        assert_within_rounding(*results, number)
    assert seen == {"attention": 3, "attention_backward": 2}, seen  # The checkpoint runs again.
    assert len(in_pytorch(left)) == 4, in_pytorch(left)


def the_ops_that_attention_is_on_a_gpu(device):
    """A CPU can trace them, and has no kernel for any that is left in the graph."""

    def in_parts(x):
        q, k, v = (each.transpose(1, 2) for each in x.split([2, 1, 1], 2))
        return q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)

    def calls(x):
        places, aten = torch.arange(12, device=device), torch.ops.aten
        bias = torch.where(places[:, None] >= places, 0.0, torch.scalar_tensor(-65504, dtype=x.dtype, device=device))
        padded = functional.pad(bias, (0, 4))[:, :12].expand(1, 2, 12, 12)
        found = [
            aten._scaled_dot_product_flash_attention(*in_parts(x), is_causal=True),
            aten._scaled_dot_product_cudnn_attention(*in_parts(x), bias[None, None], True),
            aten._scaled_dot_product_efficient_attention(*in_parts(x), padded, True),
        ]
        return torch.cat([each[0] for each in found])

    def usual(x):
        return sdpa(*in_parts(x), is_causal=True).repeat(3, 1, 1, 1)

    def run(function, dtype):
        (out := function(x := given.to(dtype).requires_grad_())).backward(grad.to(dtype))
        return out.detach(), x.grad

    given, grad = (torch.randn(each, device=device).half().float() for each in ((1, 12, 4, 32), (3, 2, 12, 32)))
    with launches() as seen:
        found = run(compiled(calls, device)[0], torch.float16)
    for number, results in enumerate(zip(found, run(usual, torch.float16), run(usual, torch.float32), strict=True)):
        assert_within_rounding(*results, number)
    assert set(seen) == {"attention", "attention_backward"}, seen


@torch.no_grad()
def a_mask_that_is_broadcast_over_the_keys(device):
    """As BERT's is. Given it so, PyTorch spells attention out on a GPU, though not on a CPU."""

    def calls(q):
        mask = (torch.arange(12, device=device) >= 0)[:, None].expand(12, 12)
        return sdpa(q, q, q, mask) + checkpoint(partial(sdpa, attn_mask=mask), 2 * q, q, q, use_reentrant=False)

    def note(graph):
        for node in (node for module in graph.owning_module.modules() for node in module.graph.nodes):
            if node.target is sdpa:
                strides.append(node.kwargs.get("attn_mask", node.args[-1]).meta["example_value"].stride())

    strides, q = [], torch.randn(1, 2, 12, 32, device=device).half()
    ours, left = compiled(calls, device, options={"pre_grad_custom_pass": note})
    with launches() as seen:
        assert_within_rounding(ours(q), calls(q), calls(q.float()), "attention")
    assert set(strides) == {(12, 1)}, strides
    assert seen == {"attention": 2}, (seen, left)


@contextmanager
def routing(mode):
    use(Configs())
    forget_choices()
    try:
        with mock.patch.dict(os.environ, WARPTUNE_ROUTING=mode):
            yield
    finally:
        use(Configs())
        forget_choices()


@torch.no_grad()
def the_caches_follow_the_routing(device):
    def is_ours_and_cached():
        counters.clear()
        with launches() as seen:
            compiled(torch.mm, device, is_cached=True)[0](a, a)
        return bool(seen), bool(counters["inductor"]["fxgraph_cache_hit"])

    a = torch.randn(40, 40, device=device)  # Untuned, float32 is PyTorch's on any device.
    with tempfile.TemporaryDirectory() as folder:
        with routing("auto"):
            assert is_ours_and_cached() == (False, False)
            declined = configs().choices()
            assert [each.ours for each in declined] == [False]
        with routing("always"):
            assert is_ours_and_cached() == (True, False)
            assert is_ours_and_cached() == (True, True)
            save_snapshot(Path(folder, "pins.json"))
        with routing("auto"):
            assert is_ours_and_cached() == (False, True)
            assert configs().choices() == declined  # So a snapshot has them though no pass ran.
            load_snapshot(Path(folder, "pins.json"))
            assert is_ours_and_cached() == (True, False)


@torch.no_grad()
def a_declined_call_runs_in_pytorch(device):
    def fused(x, w, u, b, r):
        heads = x.view(2, -1, 1, 32).transpose(1, 2)
        behind = torch.arange(5, device=device)[:, None] - torch.arange(5, device=device)
        attended = [
            sdpa(heads, heads, heads, is_causal=True),
            sdpa(heads, heads, heads, attn_mask=(behind >= 0) & (behind < 2)),
            sdpa(heads[:, :, 3:], heads, heads, attn_mask=behind[3:] >= 0),
            sdpa(heads[:, :, 4:], heads, heads, attn_mask=behind[4:] >= 0),
        ]
        return EPILOGUES[0][0](x, w, u, b, r), EPILOGUES[4][0](x, w, u, b, r), *attended

    (ours, left), given = compiled(fused, device), operands(device)
    ours(*given)
    assert not in_pytorch(left), in_pytorch(left)
    with routing("never"), launches() as seen:
        for results in zip(ours(*given), fused(*given), fused(*(each.float() for each in given)), strict=True):
            assert_within_rounding(*results, "declined")
    assert not seen, seen


def a_declined_gradient_keeps_its_type_under_autocast(device):
    (x, w), grad = operands(device)[1:3], torch.randn(48, 48, device=device).half()
    ours, _ = compiled(torch.mm, device)
    torch.autograd.grad(ours(x.requires_grad_(), w.T), x, grad)  # This compiles the backward graph, with ours in it.
    out = ours(x, w.T)
    with routing("never"), torch.autocast(device, torch.bfloat16):
        out.backward(grad)
    torch.testing.assert_close(x.grad, grad @ w)


@torch.no_grad()
def modes_and_options_pass_through(device):
    def note(graph):
        seen.append(
            (config.triton.cudagraphs, [str(node.target) for node in graph.nodes if node.op == "call_function"])
        )

    seen, a = [], torch.randn(24, 24, device=device).half()
    compiled(torch.mm, device, options={"post_grad_custom_pre_pass": note})[0](a, a)
    torch.compiler.reset()
    with config.patch(post_grad_custom_post_pass=note):
        torch.compile(torch.mm, backend="warptune", mode="reduce-overhead")(a, a)
    assert seen[0] == (False, ["aten.mm.default"])
    assert seen[1][0]
    assert "warptune_routed.matmul.default" in seen[1][1]
    assert not getattr(config.triton, "enable_pdl", False)
    with pytest.raises(RuntimeError, match="Unexpected optimization option no_such"):
        compiled(torch.mm, device, options={"no_such": 1})[0](a, a)


@torch.no_grad()
def results_are_in_the_caches_key(device):
    def key(shipped):
        with mock.patch.dict(os.environ, WARPTUNE_SHIPPED=shipped), routing("auto"):
            return choices.Choices(torch.fx.symbolic_trace(lambda a: a)).key

    cards = [Device(name=name, target="sm_90", sm_count=132) for name in ("NVIDIA H100 80GB HBM3", "NVIDIA H200")]
    with mock.patch.object(choices, "_gpus", return_value=cards):
        assert key("") != key("none")
        assert key("none") == key("none")


@torch.no_grad()
def a_size_that_depends_on_data_is_left_alone(device):
    def chosen_rows(x, w, u, b, r):
        return x[x[..., 0] > 0] @ w.T

    given = operands(device)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        ours, left = compiled(chosen_rows, device)
        torch.testing.assert_close(ours(*given), chosen_rows(*given))
    assert in_pytorch(left) == ["aten.mm.default float16[?, 32] float16[32, 48]"], in_pytorch(left)


@torch.no_grad()
def inductors_kernels_overlap_ours_and_wait_first(device):
    def dropped(x, w, u, b, r):
        return functional.dropout(x @ w.T).softmax(-1) @ u

    def kernels(**options):
        ours, _ = compiled(dropped, device, options={"triton.cudagraphs": True, **options})
        (code,) = run_and_get_code(ours, *operands(device))[1]
        return re.findall(r"^def triton_.*?^'''", code, re.MULTILINE | re.DOTALL)

    found = kernels()
    assert found
    for kernel in found:
        assert kernel.index("gdc_wait") < kernel.index("gdc_launch_dependents") < kernel.index("tl.load")
    assert not any("gdc_wait" in kernel for kernel in kernels(**{"triton.enable_pdl": False}))


CASES = [
    epilogues,
    experts,
    attention_that_ours_can_and_cannot_express,
    the_ops_that_attention_is_on_a_gpu,
    a_mask_that_is_broadcast_over_the_keys,
    the_caches_follow_the_routing,
    results_are_in_the_caches_key,
    a_declined_call_runs_in_pytorch,
    a_declined_gradient_keeps_its_type_under_autocast,
    a_size_that_depends_on_data_is_left_alone,
    modes_and_options_pass_through,
]
