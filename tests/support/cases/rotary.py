"""The op `rotary` against transformers' formula. It takes a device, and runs in the interpreter or on a GPU."""

import random

import torch

from warptune.runtime.ops.rotary import rotary


def expected(x, cos, sin, weight):
    x = x if weight is None else torch.rms_norm(x, x.shape[-1:], weight.double() + 1, 1e-6)
    cos, sin = (table.double().repeat(1, 1, x.shape[-1] // table.shape[-1])[:, None] for table in (cos, sin))
    first, second = x.chunk(2, -1)
    return x * cos + torch.cat([-second, first], -1) * sin


def any_heads_are_turned_and_turned_back(device):
    chance = random.Random(0)
    for dtype, dim in zip([torch.bfloat16, torch.float16, torch.float32] * 2, (2, 64, 80, 128, 6, 256), strict=True):
        batch, length, heads, kv_heads = (chance.randint(1, most) for most in (3, 9, 5, 3))
        joint = torch.randn(batch, length, heads + 2 * kv_heads, dim).to(device, dtype).transpose(1, 2)
        q, k = joint[:, :heads], joint[:, heads : heads + kv_heads].contiguous()
        cos, sin = torch.randn(2, chance.choice([1, batch]), length, dim // chance.choice([1, 2])).to(device, dtype)
        sin = sin.mT.contiguous().mT  # As gpt-oss has its tables.
        weights = torch.randn(2, dim).to(device, dtype)
        close = {"rtol": torch.finfo(dtype).eps, "atol": 2e-5, "check_dtype": False}
        for norm in (None, (*weights, 1e-6, 1.0)):
            for ours, x, weight in zip(rotary(q, k, cos, sin, norm=norm), (q, k), norm or [None] * 2, strict=False):
                torch.testing.assert_close(ours, expected(x.double(), cos, sin, weight), **close)
        for ours, x in zip(rotary(q, k, cos, sin, inverse=True), (q, k), strict=True):
            leaf = x.double().requires_grad_()
            torch.testing.assert_close(ours, *torch.autograd.grad(expected(leaf, cos, sin, None), leaf, x), **close)
