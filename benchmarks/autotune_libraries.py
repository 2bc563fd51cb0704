"""Runs the autotuned ops of `fla-core` and Liger-Kernel under `warptune run`, and looks for false alarms.

Each op runs forward and backward in a process of its own, on an empty database: with random gradients, and on another
database with zeros. A second process must then time nothing, and give the same results. An alarm is an error, a
dropped config, or a winner that was not stored.

pip install --no-deps --target FOLDER fla-core liger-kernel einops
PYTHONPATH=FOLDER python benchmarks/autotune_libraries.py [OP...]
"""

import argparse
import contextlib
import logging
import os
import pkgutil
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

# Each argument is KIND:AXES, where the kind is a key in `tensor_for`, or else a plain value. The slowest come first.
QKV = {"q": "unit:BTHD", "k": "unit:BTHD", "v": "normal:BTHV"}
STATE = {"initial_state": "zeros32:BHDV", "output_final_state": True}
OPS: dict[str, tuple[str, dict[str, Any]]] = {
    "liger_moe": (
        "liger_kernel.ops.fused_moe:LigerFusedMoEFunction.apply",
        {"x": "normal:TW", "up": "weight:HUW", "down": "weight:HWI", "index": "experts:TK", "weights": "share:TK"},
    ),
    "gated_delta_rule": ("fla.ops:chunk_gated_delta_rule", QKV | {"g": "decay:BTH", "beta": "share:BTH"} | STATE),
    "gla": ("fla.ops:chunk_gla", QKV | {"g": "decay:BTHD"} | STATE),
    "liger_mlp": (
        "liger_kernel.ops.mlp:LigerMLPFunction.apply",
        {"x": "normal:BTW", "gate": "weight:UW", "up": "weight:UW", "down": "weight:WU"},
    ),
    "delta_rule": ("fla.ops:chunk_delta_rule", QKV | {"beta": "share:BTH"}),
    "linear_attn": ("fla.ops:chunk_linear_attn", QKV | {"normalize": False}),
    "liger_dyt": (
        "liger_kernel.ops.dyt:LigerDyTFunction.apply",
        {"x": "normal:TN", "alpha": "share:1", "gamma": "ones:N", "beta": "zeros:N"},
    ),
    "liger_int8": ("liger_kernel.ops.experimental.mm_int8int2:matmul", {"a": "int8:TL", "b": "packed:WU"}),
    "hgrn": ("fla.ops.hgrn:chunk_hgrn", {"x": "normal:BTW", "g": "decay:BTW"}),
    "layer_norm": ("fla.modules.norm.layernorm:layer_norm", {"x": "normal:BTW", "weight": "ones:W", "bias": "zeros:W"}),
    "gated_norm": (
        "fla.modules.norm.fused_norm_gate:rms_norm_gated",
        {"x": "normal:BTHD", "g": "normal:BTHD", "weight": "ones:D", "bias": None},
    ),
    "conv": (
        "fla.modules.causal_conv1d.ops:causal_conv1d",
        {"x": "normal:BTW", "weight": "normal:WH", "activation": "silu"},
    ),
}
# Run by name, or with --all.
MORE_OPS: dict[str, tuple[str, dict[str, Any]]] = {
    "kda": ("fla.ops:chunk_kda", QKV | {"g": "decay:BTHD", "beta": "share:BTH"} | STATE),
    "rwkv7": (
        "fla.ops:chunk_rwkv7",
        {"r": "unit:BTHD", "w": "decay:BTHD", "k": "unit:BTHD", "v": "normal:BTHD", "a": "unit:BTHD", "b": "unit:BTHD"},
    ),
    "rwkv6": (
        "fla.ops:chunk_rwkv6",
        {"r": "unit:BTHD", "k": "unit:BTHD", "v": "normal:BTHD", "w": "decay:BTHD", "u": "normal:HD"},
    ),
    "gsa": ("fla.ops:chunk_gsa", QKV | {"s": "share:BTHD", "g": "decay:BTHD"}),
    "recurrent_gla": ("fla.ops:fused_recurrent_gla", QKV | {"gk": "decay:BTHD"} | STATE),
    "recurrent_hgrn": ("fla.ops:fused_recurrent_hgrn", {"x": "normal:BTW", "g": "decay:BTW"}),
    "l2norm": ("fla.modules.norm.l2norm:l2norm", {"x": "normal:BTHD"}),
    "token_shift": ("fla.modules.token_shift.ops:token_shift", {"x": "normal:BTW"}),
    "swiglu": ("fla.modules.activations:swiglu", {"x": "normal:BTW", "y": "normal:BTW"}),
}
GPU_SIZES = dict(zip("BTHDVWUIKNL1", (2, 500, 4, 64, 128, 256, 512, 256, 2, 3000, 1024, 1), strict=True))
INTERPRETER_SIZES = GPU_SIZES | {"B": 1, "T": 70, "H": 2, "D": 32, "V": 32, "W": 64, "U": 128, "I": 64, "L": 256}
# Of the largest value. Atomic sums round differently from run to run.
TOLERANCE = 2**-5


def tensor_for(spec: Any) -> Any:
    import torch

    if not isinstance(spec, str) or ":" not in spec:
        return spec
    on_gpu, (kind, axes) = torch.cuda.is_available(), spec.split(":")
    sizes, dtype = (GPU_SIZES, torch.bfloat16) if on_gpu else (INTERPRETER_SIZES, torch.float16)
    normal = torch.randn([sizes[axis] for axis in axes])
    kinds: dict[str, Callable[[], torch.Tensor]] = {
        "normal": lambda: normal.to(dtype),
        "unit": lambda: (normal / normal.norm(dim=-1, keepdim=True)).to(dtype),
        "weight": lambda: (normal / normal.shape[-1] ** 0.5).to(dtype),
        "share": lambda: normal.sigmoid().to(dtype),
        "decay": lambda: (normal.sigmoid().log() / 8).to(dtype),
        "ones": lambda: torch.ones_like(normal, dtype=dtype),
        "zeros": lambda: torch.zeros_like(normal, dtype=dtype),
        "zeros32": lambda: torch.zeros_like(normal),
        "experts": lambda: torch.rand(len(normal), sizes["H"]).topk(normal.shape[1]).indices.int(),
        "int8": lambda: (normal * 20).to(torch.int8),
        "packed": lambda: torch.randint(256, normal.shape, dtype=torch.uint8),
    }
    tensor = kinds[kind]().to("cuda" if on_gpu else "cpu")
    return tensor.requires_grad_(tensor.is_floating_point())


def step(op: str, gradient_scale: float) -> list[Any]:
    import torch

    torch.manual_seed(0)
    path, specs = (OPS | MORE_OPS)[op]
    function, arguments = pkgutil.resolve_name(path), {name: tensor_for(spec) for name, spec in specs.items()}
    out = function(*arguments.values()) if path.endswith(("apply", "swiglu")) else function(**arguments)
    out = out[0] if isinstance(out, tuple) else out
    if out.requires_grad:
        out.backward(gradient_scale * torch.randn_like(out))
    gradients = [each.grad for each in arguments.values() if getattr(each, "grad", None) is not None]
    return [each.detach().float().cpu() for each in (out, *gradients)]


def in_this_process(op: str, folder: Path, is_first: bool) -> None:
    """Prints a line for each first call, which starts with INFO, and one for each alarm."""
    import torch
    from triton.runtime.autotuner import Autotuner

    from warptune import WarptuneError

    logging.basicConfig(stream=sys.stdout, format="%(levelname)s %(name)s %(message)s")
    logging.getLogger("warptune.runtime").setLevel(logging.INFO)
    tuners, tuned_run = set(), Autotuner.run

    def run(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        tuners.add(tuner)
        if not torch.cuda.is_available():  # The interpreter is slow, and ignores launch options.
            tuner.configs = list({repr(config.kwargs): config for config in tuner.configs}.values())
        try:
            return tuned_run(tuner, *args, **kwargs)
        except WarptuneError as error:  # The op goes on, so that one run shows all its alarms.
            shapes = {name: list(each.shape) for name, each in kwargs.items() if isinstance(each, torch.Tensor)}
            print(f"ERROR {error} {shapes}", flush=True)
            tuner.configs = tuner.configs[:1]
            return tuned_run(tuner, *args, **kwargs)

    Autotuner.run = run
    results = step(op, 1.0)
    if is_first:
        torch.save(results, folder / "results")
        for tuner in tuners:
            tuner.cache.clear()
        os.environ["WARPTUNE_DB"] = f"sqlite:///{folder}/zeros.db"
        print("ZEROS", flush=True)
        step(op, 0.0)
        return
    for place, (ours, first) in enumerate(zip(results, torch.load(folder / "results"), strict=True)):
        if not (error := (ours - first).abs().max()) <= TOLERANCE * first.abs().max():
            print(f"ERROR result {place} differs by {error:.3g} from the first process's")


def check(op: str, root: Path, deadline: float) -> tuple[str, list[str]]:
    """The op's row of the table, and its alarms."""
    (folder := root / op).mkdir()
    run = [sys.executable, "-m", "warptune.cli", "run", f"--db=sqlite:///{folder}/random.db", "--", sys.executable]
    env = os.environ | {"WARPTUNE_TIMEOUT": "60", "OMP_NUM_THREADS": "1", "PYTHONUNBUFFERED": "1"}
    started, alarms, logs = time.monotonic(), [], []
    for process in "first", "second":
        with (folder / process).open("w") as log:
            command = [*run, __file__, op, f"--process={process}", f"--folder={folder}"]
            try:
                left = deadline - time.monotonic()
                status: object = subprocess.run(command, env=env, stdout=log, stderr=log, timeout=left).returncode
            except subprocess.TimeoutExpired:
                status = "the time limit"
        logs.append(text := (folder / process).read_text())
        stage = process
        for line in text.splitlines():
            stage = "zeros" if line == "ZEROS" else stage
            if line.startswith(("WARNING warptune", "ERROR warptune")) or (process == "second" and ": timed " in line):
                alarms.append(f"{stage}: {line}")
        if status:
            alarms.append(f"{stage}: ended by {status}\n{text[-1500:]}")
            break
    random, _, zeros = logs[0].partition("\nZEROS\n")
    second = "".join(logs[1:])
    counts = random.count(": timed "), zeros.count(": timed "), second.count(": found "), second.count(": timed ")
    if not counts[0]:
        alarms.append("nothing was tuned")
    figures = "".join(f"{count:>10}" for count in (*counts, len(alarms), round(time.monotonic() - started)))
    return f"{op:<18}{figures}", alarms


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", metavar="OP", help=f"of {', '.join(OPS | MORE_OPS)}")
    parser.add_argument("--all", action="store_true", help=f"also {', '.join(MORE_OPS)}")
    parser.add_argument("--jobs", type=int, default=max(1, len(os.sched_getaffinity(0)) * 3 // 4), help="ops at once")
    parser.add_argument("--seconds", type=float, default=300, help="stop what has not ended by then")
    parser.add_argument("--folder", type=Path, help="keep the logs and databases in this new folder")
    parser.add_argument("--process", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.ops) - set(OPS | MORE_OPS):
        parser.error(f"unknown ops: {', '.join(sorted(unknown))}")
    if options.process:
        try:
            return in_this_process(options.ops[0], options.folder, options.process == "first")
        except Exception:
            sys.exit(traceback.format_exc(-6))
    ops, deadline = options.ops or list(MORE_OPS | OPS if options.all else OPS), time.monotonic() + options.seconds
    headings = "tuned", "on zeros", "found", "retuned", "alarms", "seconds"
    print(f"{'op':<18}{''.join(f'{heading:>10}' for heading in headings)}", flush=True)
    found = []
    with contextlib.ExitStack() as stack:
        root = (options.folder or Path(stack.enter_context(tempfile.TemporaryDirectory()))).resolve()
        root.mkdir(parents=True, exist_ok=True)
        threads = stack.enter_context(ThreadPoolExecutor(options.jobs))
        for op, (row, alarms) in zip(ops, threads.map(lambda op: check(op, root, deadline), ops), strict=True):
            print(row, flush=True)
            found += [f"\n{op}, {alarm}" for alarm in alarms[:4]]
    print(*found, sep="\n")
    sys.exit(bool(found))


if __name__ == "__main__":
    main()
