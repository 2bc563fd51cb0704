"""How fast `attention` reads an FP8 or latent cache in decode, against a kernel that only reads.

The problems are those of the suites `fp8` and `latent`, and the same with uneven lengths of the same mean.
"""

import argparse
import statistics
from collections.abc import Callable, Iterator
from functools import partial

import torch
import triton
import triton.language as tl

from warptune import runtime
from warptune.kernels.attention.cost import key_bytes
from warptune.kernels.attention.kernel import Attention
from warptune.kernels.attention.problem import AttentionProblem
from warptune.kernels.attention.tensors import Tensors
from warptune.kernels.core.launching import gpu_device
from warptune.records import Problem
from warptune.tuner.measure.timer import GpuTimer

KERNEL = Attention()
READ_WORDS, BLOCK = 2**29, 8192


@triton.jit
def read(words, sums, BLOCK: tl.constexpr):
    tl.store(sums + tl.program_id(0), tl.sum(tl.load(words + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK))))


def problems() -> Iterator[Problem]:
    for fields in KERNEL.suites()["fp8"] + KERNEL.suites()["latent"]:
        yield fields
        yield fields | {"kv_len": 2 * fields["kv_len"], "lengths": True}


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    listed = list(problems())
    answers = runtime.warmup({"attention": listed})[-len(listed) :]
    device, timer, gpu = gpu_device(0), GpuTimer(), torch.device("cuda")

    def microseconds(call: Callable[[], object]) -> float:
        call()
        return statistics.median(timer.samples(call, lambda: None, 9))

    words = torch.randint(2**31 - 1, [READ_WORDS], dtype=torch.int32, device=gpu)
    sums = words.new_empty(READ_WORDS // BLOCK)
    peak = words.nbytes / microseconds(partial(read[(len(sums),)], words, sums, BLOCK)) / 1e3
    print(f"{device.name} reads {words.nbytes >> 30} GiB at {peak:,.0f} GB/s", flush=True)
    for fields, answer in zip(listed, answers, strict=True):
        problem = AttentionProblem(**fields)
        inputs, out = KERNEL.inputs(problem, gpu), KERNEL.output(problem, gpu)
        tensors, keys = Tensors(out, None, *inputs), problem.batch * problem.kv_len
        if problem.lengths:  # A sequence with no query reads nothing.
            keys = int((tensors.kv_lengths * tensors.q_lengths).sum())
        time_us = microseconds(partial(KERNEL.launch, problem, answer.config, out, *inputs))
        rate = keys * problem.kv_heads * key_bytes(problem) / time_us / 1e3
        label = f"{'latent' if problem.latent else 'fp8':6} batch={problem.batch:<3} kv_len={problem.kv_len:<5}"
        label += f" page_size={problem.page_size:<2} lengths={problem.lengths!s:5}"
        print(f"{label} {time_us:6.1f} µs {rate:6,.0f} GB/s  {rate / peak:.2f}", flush=True)


if __name__ == "__main__":
    main()
