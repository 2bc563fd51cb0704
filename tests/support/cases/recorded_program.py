"""A plain Triton program. It prints each kernel's launches and config, and checks its results."""

import json
import sys

import torch
import triton
import triton.language as tl

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
FACTOR = tl.constexpr(2)


@triton.jit
def scaled(values):
    return values * FACTOR


@triton.autotune(
    [triton.Config({"BLOCK": block, "FAULT": ""}) for block in (32, 64)]
    + [triton.Config({"BLOCK": 64, "FAULT": fault}) for fault in ("wrong", "crash")],
    key=["width"],
)
@triton.heuristics({"EVEN": lambda args: args["width"] % args["BLOCK"] == 0})
@triton.jit
def gather(table, rows, out, width, BLOCK: tl.constexpr, FAULT: tl.constexpr, EVEN: tl.constexpr):
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = None if EVEN else columns < width
    row = tl.load(rows + tl.program_id(0))
    if FAULT == "crash":
        row += 1 << 50
    values = scaled(tl.load(table + row * width + columns, mask))
    if FAULT == "wrong":
        values += 1
    tl.store(out + tl.program_id(0) * width + columns, values, mask)


def main(width):
    launches = []
    kernel = gather.fn.fn
    launch = kernel.run
    kernel.run = lambda *args, **options: launches.append(not options["warmup"]) or launch(*args, **options)
    table, rows = torch.randn(50, width, device=DEVICE), torch.tensor([41, 7, 23], device=DEVICE)
    out = torch.empty(len(rows), width, device=DEVICE)
    gather[lambda meta: (len(rows), triton.cdiv(width, meta["BLOCK"]))](table, rows, out, width)
    assert torch.equal(out, 2 * table[rows])
    print(json.dumps({"launches": sum(launches), "config": gather.best_config.kwargs}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
