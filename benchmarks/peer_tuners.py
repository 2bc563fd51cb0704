"""One peer tunes some bfloat16 matmuls, whose winners then race cuBLAS. `peers.py` starts it."""

import itertools
import json
import sys
import time
from functools import partial

import torch
import triton
import triton.language as tl

CONFIGS = [
    triton.Config({"ROWS": rows, "COLUMNS": columns, "DEPTH": depth}, num_warps=warps, num_stages=stages)
    for (rows, columns, warps), depth, stages in itertools.product(
        [(16, 32, 2), (16, 64, 4), (32, 64, 4), (64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 128, 8), (128, 256, 8)],
        [32, 64, 128],
        [3, 4, 5],
    )
]


@triton.autotune(CONFIGS, key=["m", "n", "k"])
@triton.jit
def pointer_matmul(x, weight, out, m, n, k, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    """The usual kernel: pointer loads, and tiles in bands of eight rows."""
    band, inside = tl.program_id(0) // (8 * tl.cdiv(n, COLUMNS)), tl.program_id(0) % (8 * tl.cdiv(n, COLUMNS))
    height = tl.minimum(tl.cdiv(m, ROWS) - 8 * band, 8)
    rows = (8 * band + inside % height) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = inside // height * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for first in range(0, k, DEPTH):
        depths = first + tl.arange(0, DEPTH)
        left = tl.load(x + rows % m * k + depths[None, :], depths[None, :] < k, 0.0)
        total = tl.dot(left, tl.load(weight + columns % n * k + depths[:, None], depths[:, None] < k, 0.0), total)
    tl.store(out + rows * n + columns, total, (rows < m) & (columns < n))


def autotuned(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    (m, k), n = x.shape, len(weight)
    out = x.new_empty(m, n)
    pointer_matmul[lambda tile: (triton.cdiv(m, tile["ROWS"]) * triton.cdiv(n, tile["COLUMNS"]),)](
        x, weight, out, m, n, k
    )
    return out


def main(tuner: str, sizes: list[list[int]]) -> None:
    linear = autotuned
    if tuner == "Inductor":
        options = {"max_autotune": True, "max_autotune_gemm_backends": "TRITON"}
        linear = torch.compile(lambda x, weight: x @ weight.T, dynamic=False, options=options)
    operands = [
        [torch.randn(rows, k, dtype=torch.bfloat16, device="cuda") * k**-0.25 for rows in (m, n)] for m, n, k in sizes
    ]
    outputs = [linear(*pair) for pair in operands]
    torch.cuda.synchronize()
    tuned_at = time.time()

    from warptune.kernels.matmul import Matmul
    from warptune.tuner.measure.timer import GpuTimer, Timing, time_in_rounds

    ratios, timer = [], GpuTimer()
    for (m, n, k), (x, weight), out in zip(sizes, operands, outputs, strict=True):
        torch.testing.assert_close(out.float(), x.float() @ weight.float().T, rtol=2**-7, atol=2**-8)
        baselines = Matmul().baselines(Matmul.Problem(m=m, n=n, k=k), x, weight.T, None, None, None)
        timings = [Timing(call) for call in (partial(linear, x, weight), *baselines.values())]
        time_in_rounds(timings, 21, lambda timing: timer.samples(timing.subject, lambda: None, 6))
        own, *rivals = (timing.time_us for timing in timings)
        ratios.append(min(rivals) / own)
    print(json.dumps({"tuned_at": tuned_at, "ratios": ratios}))


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))
