"""Races a Hugging Face Llama of 8B's widths under `accelerate` against the stock one, on prompts of random lengths.

    python benchmarks/accelerated_llama.py [--layers 8] [--prompts 40] [--longest 2048] [--seed 0] [--report]

A first pass runs in a new process with empty caches, and for ours it includes the call of `accelerate`. Once its
builds have arrived, the two models take turns in that process. All times are the wall clock's, and each prompt
waits for its logits.
"""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

from warptune.runtime import accelerate, acceleration_report, wait_for_builds

WIDTHS = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
VOCABULARY = 128_256
CACHES = "TRITON_CACHE_DIR", "CUDA_CACHE_PATH", "XDG_CACHE_HOME", "XDG_DATA_HOME"


def llama(layers: int) -> Any:
    sizes: Any = WIDTHS | {"vocab_size": VOCABULARY, "num_hidden_layers": layers, "max_position_embeddings": 8192}
    config = transformers.LlamaConfig(**sizes)
    with torch.device("cuda"):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def prompts(options: argparse.Namespace, seed: int) -> list[torch.Tensor]:
    chance = random.Random(seed)
    lengths = [chance.randint(1, options.longest) for _ in range(options.prompts)]
    return [torch.randint(VOCABULARY, (1, length), device="cuda") for length in lengths]


def seconds(work: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    started = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - started


@torch.no_grad()
def one_pass(model: Any, inputs: list[torch.Tensor]) -> list[float]:
    return [seconds(partial(model, each)) for each in inputs]


def decode(model: Any, prompt: torch.Tensor) -> list[float]:
    return [seconds(partial(model.generate, prompt, do_sample=False, min_new_tokens=64, max_new_tokens=64))]


def train(model: Any, batch: torch.Tensor) -> list[float]:
    model.zero_grad()
    return [seconds(lambda: model(batch, labels=batch, use_cache=False).loss.backward())]


def first_pass(options: argparse.Namespace, who: str) -> tuple[Any, float]:
    model, inputs = llama(options.layers), prompts(options, options.seed)
    setup = seconds(partial(accelerate, model)) if who == "ours" else 0.0
    times = one_pass(model, inputs)
    total = setup + sum(times)
    print(f"first pass, {who}: {total:.3f} s; the longest prompt after the first {max(times[1:]):.3f} s", flush=True)
    if who == "ours":
        started, later = time.perf_counter(), []
        while not wait_for_builds(1) or not later:
            later += one_pass(model, inputs)
        waited = time.perf_counter() - started
        print(f"accelerate took {setup:.3f} s of that. Builds took {waited:.1f} s more", end="")
        print(f", and the longest prompt meanwhile {max(later):.3f} s", flush=True)
    return model, total


def empty_caches(folder: str) -> dict[str, str]:
    return {name: f"{folder}/{name}" for name in CACHES}


def cold(options: argparse.Namespace, folder: str) -> Any:
    """The stock model's pass is another process's, which imports while this one does. It gives our model, built."""
    command, environment = [sys.executable, *sys.argv, "--stock"], os.environ | empty_caches(f"{folder}/stock")
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as child:
        _ = transformers.LlamaForCausalLM
        printed = child.communicate()[0]
    if child.returncode:
        sys.exit(child.returncode)
    *lines, theirs = printed.splitlines()
    print(*lines, sep="\n")
    model, own = first_pass(options, "ours")
    print(f"first pass: ours takes {own / float(theirs):.2f} times as long", flush=True)
    return model


def race(name: str, stock: Any, ours: Any, work: Callable[[Any], list[float]], rounds: int) -> None:
    work(stock)
    work(ours)
    while not wait_for_builds(0):  # Some calls are only reached once others are ours.
        wait_for_builds()
        work(ours)
    work(ours)
    times = [[sum(work(model)) for model in (stock, ours)] for _ in range(rounds)]
    theirs, own = map(statistics.median, zip(*times, strict=True))
    print(f"{name}: stock {theirs * 1e3:.1f} ms, ours {own * 1e3:.1f} ms, {theirs / own:.3f} times as fast", flush=True)


def warm(options: argparse.Namespace, ours: Any) -> None:
    stock, inputs = llama(options.layers), prompts(options, options.seed)
    stock.load_state_dict(ours.state_dict())
    race("warm", stock, ours, partial(one_pass, inputs=inputs), options.rounds)
    with torch.no_grad():
        theirs, own = (model(inputs[0]).logits.float() for model in (stock, ours))
    print(f"the logits differ by {(own - theirs).norm() / theirs.norm():.4f} of their norm")
    if options.report:
        print(acceleration_report(ours))
    if options.more:
        # Ours goes first, so that it gains nothing from plans that PyTorch has made for these lengths.
        own, theirs = (sum(one_pass(model, prompts(options, options.seed + 1))) for model in (ours, stock))
        print(f"new lengths: stock {theirs * 1e3:.1f} ms, ours {own * 1e3:.1f} ms, {theirs / own:.3f} times as fast")
        tokens = torch.randint(VOCABULARY, (4, 1024), device="cuda")
        race("generate, 64 tokens", stock, ours, partial(decode, prompt=tokens[:1, :500]), options.rounds)
        race("training step, 4 × 1,024 tokens", stock, ours, partial(train, batch=tokens), options.rounds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    for option, default in {"layers": 8, "prompts": 40, "longest": 2048, "seed": 0, "rounds": 5}.items():
        parser.add_argument(f"--{option}", type=int, default=default)
    parser.add_argument("--only", choices=["cold", "warm"])
    parser.add_argument("--more", action="store_true", help="also new lengths, generation and a training step")
    parser.add_argument("--report", action="store_true", help="prints what was taken over")
    parser.add_argument("--stock", action="store_true", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.stock:
        print(first_pass(given, "stock")[1])
        sys.exit()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        if given.only == "warm":
            accelerated = accelerate(llama(given.layers))
        else:
            os.environ.update(empty_caches(scratch))
            accelerated = cold(given, scratch)
        print(torch.cuda.get_device_name())
        if given.only != "cold":
            warm(given, accelerated)
