"""Checks of the tuned ops. Each takes a device, and runs in a child: in the interpreter, or on a GPU."""

import math
import runpy
import sys

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from warptune import InvalidInput
from warptune.kernels import dequantise, quantise
from warptune.runtime import attention, grouped_matmul, matmul, scaled_matmul
from warptune.runtime.lookup.resolver import Configs, use
from warptune.runtime.ops.op import forget_signatures

HALF = torch.float16


def random(device, *shape, dtype=HALF, deviation=0.5):
    return (torch.randn(shape) * deviation).to(device, dtype)


def close(found, expected, dtype=HALF, within=2**-9):
    assert found.dtype == dtype, found.dtype
    torch.testing.assert_close(found.double(), expected.double(), rtol=within, atol=within)


def thrice(call):
    """On a GPU the launcher serves the first call, the second is recorded, and the third is replayed."""
    first, *later = (call() for _ in range(3 if torch.cuda.is_available() else 1))
    for each in later:
        torch.testing.assert_close(each, first, rtol=0, atol=0)
    return first


def sdpa(q, k, v, mask=None, scale=None):
    wide = (each.double() for each in (q, k, v))
    return functional.scaled_dot_product_attention(*wide, attn_mask=mask, scale=scale, enable_gqa=True)


def matmul_fuses_its_epilogue(device):
    a, weight, bias, residual = (random(device, *shape) for shape in [(2, 9, 64), (48, 64), (48,), (2, 9, 24)])
    scale = torch.tensor(0.5, device=device)
    gate, partner = (0.5 * a.double() @ weight.double().T + bias).chunk(2, -1)
    found = thrice(lambda: matmul(a, weight.T, bias=bias, epilogue="swiglu", residual=residual, scale=scale))
    close(found, functional.silu(gate) * partner + residual)
    close(matmul(a[0, 0], weight.T, out_dtype=torch.float32), weight.double() @ a[0, 0].double(), torch.float32)


def matmul_takes_odd_strides(device):
    pool = random(device, 96, 131)
    lefts = [pool[:16, 1:33], pool[:32, :16].T, pool[:32:2, :64:2], pool[:1, :32].expand(16, 32), pool[:1, :64:2]]
    rights = [pool[3:35, 5:29], pool[:24, :32].T, pool[:64:2, :72:3], pool[:32, :1].expand(32, 24), pool[:32, 7:8]]
    for a, b in zip(lefts, rights, strict=True):
        bias, residual = pool[: b.shape[1], 9], pool[:1, : b.shape[1]].expand(len(a), -1)
        found = thrice(lambda a=a, b=b, bias=bias, residual=residual: matmul(a, b, bias=bias, residual=residual))
        close(found, a.double() @ b.double() + bias + residual)
    negated = torch.full((1, 1), 1 + 2j, device=device).conj().imag  # Its memory holds 2.
    assert thrice(lambda: matmul(negated, torch.ones(1, 1, device=device))).item() == -2


def matmul_has_a_gradient(device):
    shapes = {"a": (2, 8, 32), "weight": (32, 32), "bias": (32,), "residual": (2, 8, 16), "scale": ()}
    ours = [random(device, *shape, dtype=torch.float32).requires_grad_() for shape in shapes.values()]
    theirs = [each.detach().double().requires_grad_() for each in ours]
    a, weight, bias, residual, scale = ours
    found = matmul(a, weight.T, bias=bias, epilogue="swiglu", residual=residual, scale=scale)
    found.square().sum().backward()
    matmul(a, weight).sum().backward()
    a, weight, bias, residual, scale = theirs
    gate, partner = (scale * a @ weight.T + bias).chunk(2, -1)
    ((functional.silu(gate) * partner + residual).square().sum() + (a @ weight).sum()).backward()
    for found, expected in zip(ours, theirs, strict=True):
        close(found.grad, expected.grad, torch.float32, 2**-13)


def matmul_follows_autocast(device):
    a, b = random(device, 16, 32, dtype=torch.float32), random(device, 32, 16, dtype=torch.float32)
    with torch.autocast(device, HALF):
        close(matmul(a, b), a.half().double() @ b.half().double())


def a_given_config_is_checked_and_used(device):
    a, b = random(device, 16, 256), random(device, 32, 256).T
    config = {"implementation": "portable", "split_k": 2, "block_k": 32, "persistent": False}
    close(thrice(lambda: matmul(a, b, config=config)), a.double() @ b.double())
    with pytest.raises(InvalidInput, match="block_k cannot be '33'"):
        matmul(a, b, config={"block_k": 33})


def empty_tensors_give_what_pytorch_gives(device):
    for m, n, k in [(0, 8, 8), (8, 0, 8), (8, 8, 0)]:
        a, b, bias = (random(device, *shape).requires_grad_() for shape in [(m, k), (k, n), (n,)])
        close(found := matmul(a, b, bias=bias, epilogue="relu"), expected := (a @ b + bias).relu())
        for pair in zip(*(torch.autograd.grad(each.sum(), (a, b, bias)) for each in (found, expected)), strict=True):
            close(*pair)
        offsets = torch.tensor([0, m], dtype=torch.int32, device=device)
        close(grouped_matmul(a, b.expand(2, k, n), offsets), a @ b)
        narrow, scales = (each.to(torch.float8_e4m3fn) for each in (a, b)), (a.new_ones(m, 1), a.new_ones(1, n))
        found = scaled_matmul(*narrow, *(each.float() for each in scales), format="fp8_row", bias=bias, out_dtype=HALF)
        close(found, bias.expand(m, n))
        for name in ("fp8_block", "nvfp4"):
            rows, weights = quantise(a, name), quantise(b, name, weights=True)
            close(scaled_matmul(rows, weights, bias=bias, out_dtype=HALF), bias.expand(m, n))
            rows, weights = quantise(a, name, offsets=offsets), quantise(b.expand(2, k, n), name, weights=True)
            close(grouped_matmul(rows, weights, offsets, out_dtype=HALF), a @ b)
    for batch, q_len, kv_len in [(0, 4, 4), (1, 0, 4), (1, 4, 0)]:
        q, k = random(device, batch, 2, q_len, 32), random(device, batch, 2, kv_len, 32)
        found, lse = attention(q, k, k, lse=True)
        close(found, sdpa(q, k, k))
        assert lse.shape == q.shape[:3]
        assert (lse == -math.inf).all()
    assert attention(q, q, q[..., :0]).shape == (1, 2, 4, 0)


def scaled_matmul_takes_quantised_operands_and_tensors(device):
    x, weight, bias = random(device, 20, 256), random(device, 40, 256, deviation=0.1), random(device, 40)
    for name in ("fp8_block", "nvfp4"):
        a, b = quantise(x, name), quantise(weight.T, name, weights=True)
        found = thrice(lambda a=a, b=b: scaled_matmul(a, b, bias=bias, out_dtype=HALF))
        close(found, dequantise(a) @ dequantise(b) + bias, within=2**-7)
    a, b = quantise(x, "fp8_row"), quantise(weight.T, "fp8_row", weights=True)
    shifted = torch.empty(20, 259, dtype=a.data.dtype, device=device)[:, 3:].copy_(a.data)
    found = thrice(lambda: scaled_matmul(shifted, b.data, a.scale, b.scale, format="fp8_row", out_dtype=HALF))
    close(found, dequantise(a) @ dequantise(b), within=2**-7)


def by_expert(a, b, ends):
    return torch.cat([a[start:end] @ each for start, end, each in zip([0, *ends], ends, b, strict=False)])


def grouped_matmul_follows_its_offsets(device):
    x, weights, ends = random(device, 40, 128), random(device, 3, 48, 128, deviation=0.1).mT, [7, 7, 40]
    offsets = torch.tensor(ends, dtype=torch.int32, device=device)
    for b in (weights, weights.contiguous(), weights[:, :, 3:35]):
        close(thrice(lambda b=b: grouped_matmul(x, b, offsets)), by_expert(x.double(), b.double(), ends))
    a, b = quantise(x, "mxfp8", offsets=offsets), quantise(weights, "mxfp8", weights=True)
    found = thrice(lambda: grouped_matmul(a, b, offsets, out_dtype=HALF))
    close(found, by_expert(dequantise(a), dequantise(b), ends), within=2**-7)
    with pytest.raises(InvalidInput, match="give `quantise` the offsets"):
        grouped_matmul(quantise(x, "mxfp8"), b, offsets)


def attention_takes_views_of_one_projection(device):
    q, k, v = random(device, 1, 40, 8, 64).transpose(1, 2).split([4, 2, 2], 1)
    mask = torch.ones(40, 40, dtype=torch.bool, device=device).tril()
    found = thrice(lambda: attention(q, k, v, causal=True))
    close(found, sdpa(q, k, v, mask))
    assert found.transpose(1, 2).is_contiguous()
    odd = random(device, 1, 4, 8, 131)[..., 1:129:2]
    found, lse = thrice(lambda: attention(odd, k, v[:, :1].expand_as(k), scale=0.3, lse=True))
    close(found, sdpa(odd, k, v[:, :1].expand_as(k), scale=0.3))
    close(lse, (0.3 * odd.double() @ k.double().repeat_interleave(2, 1).mT).logsumexp(-1), torch.float32)


def attention_reads_a_paged_cache(device):
    q, k, v = random(device, 2, 4, 1, 64), random(device, 4, 2, 16, 64), random(device, 4, 2, 16, 64)
    pages, lengths = (torch.tensor(each, dtype=torch.int32, device=device) for each in ([[3, 0], [1, 2]], [20, 9]))
    keys, values = (each[pages].transpose(1, 2).flatten(2, 3) for each in (k, v))
    mask = torch.arange(32, device=device) < lengths[:, None, None, None]
    close(thrice(lambda: attention(q, k, v, kv_lengths=lengths, pages=pages)), sdpa(q, keys, values, mask))


def the_other_ops_refuse_a_gradient(device):
    x, offsets = random(device, 16, 32).requires_grad_(), torch.tensor([16], dtype=torch.int32, device=device)
    a, b = quantise(x.detach(), "fp8_row"), quantise(x.detach().T, "fp8_row", weights=True)
    routed = quantise(x.detach(), "fp8_row", offsets=offsets)
    outputs = [
        ("grouped_matmul", grouped_matmul(x, x.T[None], offsets)),
        ("scaled_matmul", scaled_matmul(a, b, bias=x[0, :16], out_dtype=HALF)),
        ("scaled_matmul", scaled_matmul(quantise(x, "fp8_row"), b)),
        ("scaled_matmul", scaled_matmul(quantise(x.detach(), "nvfp4"), quantise(x.T, "nvfp4", weights=True))),
        ("grouped_matmul", grouped_matmul(routed, quantise(x.T[None], "fp8_row", weights=True), offsets)),
    ]
    for name, output in outputs:
        with pytest.raises(NotImplementedError, match=f"warptune's {name} has no gradient"):
            output.sum().backward()


def a_forward_mode_gradient_is_refused(device):
    a, b = random(device, 16, 32), random(device, 32, 16)
    with forward_ad.dual_level():
        close(matmul(a, b), a.double() @ b.double())
        with pytest.raises(NotImplementedError, match="no forward-mode gradient"):
            matmul(forward_ad.make_dual(a, a), b)


def a_mode_sees_the_op(device):
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen.append(str(func))
            return func(*args, **(kwargs or {}))

    a, b, seen = random(device, 16, 32), random(device, 32, 16), []
    with Watching():
        found = [matmul(a, b) for _ in range(3)]
    assert seen == ["warptune.matmul.default"] * 3
    close(found[-1], a.double() @ b.double())
    assert matmul(a.to("meta"), b.to("meta"), epilogue="swiglu").shape == (16, 8)


def all_ops(x, weight, experts, offsets, a, b):
    hidden = matmul(x, weight.T, epilogue="gelu") + grouped_matmul(x, experts, offsets)
    heads = hidden.view(1, -1, 2, 64).transpose(1, 2)
    mixed = attention(heads, heads, heads, causal=True).transpose(1, 2).flatten(2)
    return mixed, scaled_matmul(a, b, config={"implementation": "portable"})


def inputs_of_all_ops(device, m):
    x, weight, experts = random(device, m, 128), *(random(device, *s, 128, 128, deviation=0.1) for s in [(), (2,)])
    offsets = torch.tensor([5, m], dtype=torch.int32, device=device)
    return x, weight, experts.mT, offsets, quantise(x, "fp8_block"), quantise(weight.T, "fp8_block", weights=True)


def compiled(device, function, **options):
    """Inductor's code for a CPU would take longer to build than all these tests to run."""
    torch.compiler.reset()
    return torch.compile(function, fullgraph=True, backend="aot_eager" if device == "cpu" else "inductor", **options)


def every_op_compiles_into_one_graph(device):
    function = compiled(device, all_ops, dynamic=True)
    for m, stance in [(24, "default"), (40, "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            found = function(*(inputs := inputs_of_all_ops(device, m)))
        torch.testing.assert_close(found, all_ops(*inputs), rtol=0, atol=0)


def quantised_parameters_serve_a_compiled_function_with_no_gradient(device):
    x, weight = random(device, 16, 128), torch.nn.Parameter(random(device, 32, 128))
    b = quantise(weight.T, "fp8_block", weights=True)
    with torch.no_grad():
        found = compiled(device, scaled_matmul)(a := quantise(x, "fp8_block"), b)
        torch.testing.assert_close(found, scaled_matmul(a, b), rtol=0, atol=0)


def the_gradient_compiles(device):
    def loss(a, weight, bias):
        return matmul(a, weight.T, bias=bias, epilogue="gelu").square().sum()

    inputs = [random(device, *shape, dtype=torch.float32).requires_grad_() for shape in [(16, 32), (24, 32), (24,)]]
    expected = torch.autograd.grad(functional.gelu(functional.linear(*inputs)).square().sum(), inputs)
    for pair in zip(torch.autograd.grad(compiled(device, loss)(*inputs), inputs), expected, strict=True):
        close(*pair, torch.float32, 2**-13)


def run_afresh(script, *arguments):
    """With no config chosen yet, but with the slow imports done."""
    use(Configs())
    forget_signatures()
    sys.argv = [str(each) for each in (script, *arguments)]
    runpy.run_path(str(script), run_name="__main__")


CASES = [
    matmul_fuses_its_epilogue,
    matmul_takes_odd_strides,
    matmul_has_a_gradient,
    matmul_follows_autocast,
    a_given_config_is_checked_and_used,
    empty_tensors_give_what_pytorch_gives,
    scaled_matmul_takes_quantised_operands_and_tensors,
    grouped_matmul_follows_its_offsets,
    attention_takes_views_of_one_projection,
    attention_reads_a_paged_cache,
    the_other_ops_refuse_a_gradient,
    a_forward_mode_gradient_is_refused,
    a_mode_sees_the_op,
    every_op_compiles_into_one_graph,
    quantised_parameters_serve_a_compiled_function_with_no_gradient,
    the_gradient_compiles,
]
