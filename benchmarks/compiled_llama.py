"""Races `torch.compile(backend="warptune")` against plain `torch.compile` on a Hugging Face Llama of 8B's widths.

    python benchmarks/compiled_llama.py [--layers 8] [--only decode:1 decode:16 prefill train] [--seed 0]

decode:B  64 steps at batch B in CUDA graphs, after 512 tokens in a static cache of 1,024
padded:B  the same as `generate` runs it: the mask is an input, and the prompts are padded on the left
prefill   prompts of drawn lengths with dynamic sizes. Each fills a cache, and waits for its last token's logits
train     the loss and the gradients of 4 × 1,024 tokens

Each case has a process, in which both back ends compile one model. The processes compile side by side. Then they race
one after another, with the back ends taking turns. All times are the wall clock's.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from functools import partial
from typing import Any

import torch
from accelerated_llama import VOCABULARY, llama, prompts, seconds
from torch._dynamo.utils import counters
from transformers import StaticCache

from warptune.runtime import wait_for_builds

PROMPT, STEPS, CACHE = 512, 64, 1024
BACKENDS = "inductor", "warptune"
CASES = ["decode:1", "decode:16", "prefill", "train"]
# Gives a round's seconds, and a tensor by which to compare the back ends.
Work = Callable[[], tuple[float, torch.Tensor]]
_works: list[Work] = []  # Of this process's case.


@torch.no_grad()
def decoding(model: Any, backend: str, batch: int, is_padded: bool) -> Work:
    tokens = torch.randint(VOCABULARY, (batch, PROMPT + STEPS), device="cuda")
    cache, places = StaticCache(model.config, max_cache_len=CACHE), torch.arange(CACHE, device="cuda")
    is_real = places >= torch.randint(PROMPT // 4 if is_padded else 1, (batch, 1), device="cuda")
    model(tokens[:, :PROMPT], attention_mask=is_real[:, :PROMPT], past_key_values=cache, logits_to_keep=1)
    compiled = torch.compile(model, backend=backend, mode="reduce-overhead", dynamic=False, fullgraph=True)
    steps = [
        {"input_ids": tokens[:, place, None].clone(memory_format=torch.contiguous_format)}
        | ({"attention_mask": (is_real & (places <= place))[:, None, None]} if is_padded else {})
        for place in range(PROMPT, PROMPT + STEPS)
    ]

    @torch.no_grad()
    def work() -> tuple[float, torch.Tensor]:
        last: dict[str, torch.Tensor] = {}
        for layer in cache.layers:
            layer.cumulative_length.fill_(PROMPT)  # type: ignore[attr-defined]

        def run() -> None:
            for step in steps:
                last["logits"] = compiled(**step, past_key_values=cache).logits

        return seconds(run), last["logits"].clone()

    return work


def prefilling(model: Any, backend: str, options: argparse.Namespace) -> Work:
    compiled, inputs = torch.compile(model, backend=backend, fullgraph=True), prompts(options, options.seed)
    for each in inputs:
        torch._dynamo.maybe_mark_dynamic(each, 1)

    @torch.no_grad()
    def work() -> tuple[float, torch.Tensor]:
        logits: list[torch.Tensor] = []

        def run(prompt: torch.Tensor) -> None:
            logits.append(compiled(prompt, logits_to_keep=1).logits)

        return sum(seconds(partial(run, each)) for each in inputs), torch.cat(logits)

    return work


def training(model: Any, backend: str) -> Work:
    compiled = torch.compile(model, backend=backend, dynamic=False, fullgraph=True)
    tokens = torch.randint(VOCABULARY, (4, 1024), device="cuda")

    def work() -> tuple[float, torch.Tensor]:
        model.zero_grad()
        taken = seconds(lambda: compiled(tokens, labels=tokens, use_cache=False).loss.backward())
        return taken, model.model.layers[0].self_attn.k_proj.weight.grad

    return work


def work_of(name: str, model: Any, backend: str, options: argparse.Namespace) -> Work:
    torch.manual_seed(options.seed)
    kind, _, batch = name.partition(":")
    if kind in ("decode", "padded"):
        return decoding(model, backend, int(batch), kind == "padded")
    return prefilling(model, backend, options) if kind == "prefill" else training(model, backend)


def prepare(name: str, options: argparse.Namespace) -> None:
    model = llama(options.layers)
    _works[:] = [work_of(name, model, each, options) for each in BACKENDS]
    for work in _works * 3:
        work()
        wait_for_builds()
    if counters["inductor"]["cudagraph_skips"]:
        raise RuntimeError("Inductor made no CUDA graph")
    torch.cuda.empty_cache()  # For the other processes.


def race(rounds: int) -> str:
    theirs, own = (work()[1].float() for work in _works)
    difference = (own - theirs).norm() / theirs.norm()
    plain, ours = map(statistics.median, zip(*([work()[0] for work in _works] for _ in range(rounds)), strict=True))
    times = f"plain {plain * 1e3:.2f} ms, ours {ours * 1e3:.2f} ms, {plain / ours:.3f} times as fast"
    return f"{times} on {torch.cuda.get_device_name()}; the results differ by {difference:.4f} of their norm"


def main(options: argparse.Namespace) -> bool:
    """Whether every case ran."""
    cores = len(os.sched_getaffinity(0))
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(max(1, cores // len(options.only))))
    children = {name: ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) for name in options.only}
    prepared = {name: child.submit(prepare, name, options) for name, child in children.items()}
    wait(prepared.values())
    has_failed = False
    for name, child in children.items():
        try:
            prepared[name].result()
            print(f"{name}: {child.submit(race, options.rounds).result()}", flush=True)
        except Exception:  # The other cases' figures are still wanted.
            print(f"{name} failed: {traceback.format_exc()}", file=sys.stderr, flush=True)
            has_failed = True
    return not has_failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for option, default in {"layers": 8, "prompts": 40, "longest": 2048, "seed": 0, "rounds": 7}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    parser.add_argument("--only", nargs="+", choices=[*CASES, "padded:1", "padded:16"], default=CASES)
    sys.exit(not main(parser.parse_args()))
