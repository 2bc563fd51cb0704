"""The kernel whose winner is in `autotuned.jsonl`."""

import triton
import triton.language as tl

STEP = tl.constexpr(1)


@triton.jit
def stepped(value):
    return value + STEP


@triton.jit
def count(x, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(x + at, stepped(tl.load(x + at, at < n)), at < n)
