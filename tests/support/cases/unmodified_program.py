"""A program that knows nothing of warptune. Its `do_bench` favours the block in `sys.argv`, and awaits a line."""

import functools
import json
import sys

import torch
import triton
import triton.language as tl
from triton.runtime.autotuner import Autotuner

tried, timed = [], []


def do_bench(call, quantiles):
    if not timed:
        print("missed", flush=True)
        sys.stdin.readline()
    call()
    timed.append(tried[-1])
    return [1e5 if tried[-1] == int(sys.argv[1]) else 2e5] * 3


def grid(meta):
    tried.append(meta["BLOCK"])
    return (128 // meta["BLOCK"],)


@triton.jit
def increment(x, mode: tl.constexpr, BLOCK: tl.constexpr):
    at = x + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(at, tl.load(at) + 1)


class Subclass(Autotuner):
    def run(self, *args, **kwargs):
        return super().run(*args, **kwargs)


# Libraries wrap the method too.
Autotuner.run = functools.partialmethod(Autotuner.run)

configs = [triton.Config({"BLOCK": block}) for block in (32, 64, 128)]
plain = triton.autotune(configs, key=["mode"], do_bench=do_bench)(increment)
derived = Subclass(increment, increment.arg_names, configs, ["mode"], None, None, do_bench=do_bench)
x = torch.zeros(128)
plain[grid](x, True)
derived[grid](x, (1, "a", None))
chosen = [kernel.best_config.kwargs["BLOCK"] for kernel in (plain, derived)]
print(json.dumps({"x": x.unique().tolist(), "chosen": chosen, "timed": len(timed)}))
