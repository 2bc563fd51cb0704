"""A decoder layer on the tuned ops, against the same layer on PyTorch's matmul and its fastest SDPA back end.

Both run in CUDA graphs, taking turns. The model is tuned first, unless `--seconds` is 0.

python benchmarks/decoder_layer_speed.py --db sqlite:///layer.db
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from warptune.runtime import save_snapshot
from warptune.tuner.measure.timer import GpuTimer, InterpreterTimer, Timing, time_in_rounds

EXAMPLES = Path(__file__).parents[1] / "examples"
sys.path.append(str(EXAMPLES))
from decoder_layer import DecoderLayer  # noqa: E402

BACK_ENDS = (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION)
LEAST_MEAN, LEAST_RATIO = 1.05, 1.0
# How many times `--seconds` each kernel's problems get. Attention's builds are the slower.
SHARES = {"matmul": 1, "attention": 3}
Step = Callable[[], torch.Tensor]


class TorchLayer(DecoderLayer):
    """Its residuals are fused too, by `addmm`."""

    def linear(self, x, weight, residual=None):
        if residual is None:
            return functional.linear(x, weight)
        return torch.addmm(residual.flatten(0, 1), x.flatten(0, 1), weight.T).view_as(residual)

    def swiglu(self, x, weight):
        gate, partner = functional.linear(x, weight).chunk(2, -1)
        return functional.silu(gate) * partner

    def attend(self, q, k, v, causal):
        return functional.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)


def captured(layer: torch.nn.Module, inputs: tuple, compiled: bool) -> Step:
    """With no GPU there is no graph, and the run only rehearses."""
    if compiled:
        torch.compiler.reset()
        layer = torch.compile(layer, fullgraph=True, dynamic=False)
    for _ in range(2):
        layer(*inputs)
    if not inputs[0].is_cuda:
        return lambda: layer(*inputs)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = layer(*inputs)
    return lambda: (graph.replay(), out)[1]


def raced(steps: dict[str, Step], rounds: int) -> dict[str, float]:
    timer = GpuTimer() if torch.cuda.is_available() else InterpreterTimer()
    timings = [Timing(name) for name in steps]
    time_in_rounds(timings, rounds, lambda timing: timer.samples(steps[timing.subject], lambda: None, 5))
    return {timing.subject: timing.time_us for timing in timings}


def compare(ours: DecoderLayer, theirs: TorchLayer, tokens: int, rounds: int, compiled: bool) -> float:
    inputs, rivals = ours.random_inputs(tokens), {}
    for back_end in BACK_ENDS:
        with sdpa_kernel(back_end), warnings.catch_warnings(action="ignore"):
            try:
                rivals[back_end.name.lower()] = captured(theirs, inputs, compiled=False)
            except RuntimeError:
                continue  # It does not take this problem.
    times = raced(rivals, 2)
    best = min(times, key=times.__getitem__)
    with sdpa_kernel(getattr(SDPBackend, best.upper())):
        steps = {"torch": captured(theirs, inputs, compiled), "ours": captured(ours, inputs, compiled)}
    expected = steps["torch"]().float()
    if not (error := ((steps["ours"]().float() - expected).norm() / expected.norm()).item()) < 0.02:
        sys.exit(f"at {tokens} tokens the layers differ by {error:.3g} of the output's norm")
    times = raced(steps, rounds)
    ratio = times["torch"] / times["ours"]
    print(f"| {tokens} | {times['torch']:.1f} | {best} | {times['ours']:.1f} | {ratio:.3f} | {error:.4f} |", flush=True)
    return ratio


def report_matches() -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_snapshot(file := Path(folder, "snapshot.json"))
        answers = json.loads(file.read_text())["answers"]
    missed = [answer for answer in answers if answer["match"] != "exact"]
    print(f"{len(answers) - len(missed)} of the layer's {len(answers)} problems had an exact result")
    for answer in missed:
        print(f"  {answer['match']}: {answer['kernel']} {answer['problem']}")


def tune(options: argparse.Namespace) -> None:
    """A problem with no result is no reason to measure nothing: it runs its default, and is named at the end."""
    given = [f"--{name}={getattr(options, name)}" for name in ("model", "tokens", "context")]
    for kernel, share in SHARES.items():
        command = [sys.executable, "-m", "warptune.cli", "tune", kernel, *given, f"--seconds={options.seconds * share}"]
        if (status := subprocess.run(command).returncode) not in (0, 1):
            sys.exit(status)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--db", required=True)
    parser.add_argument("--model", type=Path, default=EXAMPLES / "llama-3-8b.json")
    parser.add_argument("--tokens", default="1,16,2048")
    parser.add_argument("--context", type=int, default=2048)
    parser.add_argument("--seconds", type=float, default=3, help="of tuning for each matmul; attention gets more")
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--compile", action="store_true", help="put both layers through torch.compile first")
    options = parser.parse_args()

    os.environ.pop("WARPTUNE_SERVER", None)
    os.environ["WARPTUNE_DB"] = options.db
    if options.seconds:
        tune(options)

    device, config = "cuda" if torch.cuda.is_available() else "cpu", json.loads(options.model.read_text())
    ours, theirs = DecoderLayer(config, device, options.context), TorchLayer(config, device, options.context)
    theirs.load_state_dict(ours.state_dict())
    print(torch.cuda.get_device_name() if device == "cuda" else "The interpreter: these times mean nothing")
    print("| Tokens | PyTorch, µs | Its SDPA | warptune, µs | Ratio | Difference |", flush=True)
    with torch.no_grad():
        counts = map(int, options.tokens.split(","))
        ratios = [compare(ours, theirs, tokens, options.rounds, options.compile) for tokens in counts]
    mean, worst = statistics.geometric_mean(ratios), min(ratios)
    print(f"geometric mean {mean:.3f}, worst {worst:.3f}")
    report_matches()
    if device == "cuda" and (mean < LEAST_MEAN or worst < LEAST_RATIO):
        sys.exit(f"the mean should be at least {LEAST_MEAN:g}, and the worst {LEAST_RATIO:g}")


if __name__ == "__main__":
    main()
