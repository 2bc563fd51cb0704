"""Records a forward and backward pass of `fla-core`'s chunked linear attention, and has a service tune it.

A copy of the package gets one more config, which faults the GPU. That must cost one trial. The program must then launch
no trial, and give the outputs that it gave while it was recorded. The service starts from an empty compile cache.

pip install --no-deps --target FOLDER fla-core==0.6.2 einops
PYTHONPATH=FOLDER python benchmarks/record_fla.py
"""

import argparse
import importlib.util
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from autotune_fla import TOLERANCE, error_of
from tune_suite import service

WARPTUNE = [sys.executable, "-m", "warptune.cli"]
PLANTED = {"BK": 16, "BV": 16}


def copy_with_fault(folder: Path) -> None:
    if (spec := importlib.util.find_spec("fla")) is None or spec.origin is None:
        sys.exit(__doc__)
    shutil.copytree(Path(spec.origin).parent, folder / "fla")
    file, listed = folder / "fla/ops/common/chunk_o.py", "configs=_O_CONFIGS"
    source = file.read_text()
    if source.count(listed) != 1:
        sys.exit("the fault is written for fla-core 0.6.2")
    body = source.index("\n):\n", source.index("def chunk_fwd_kernel_o(")) + 4
    source = f"{source[:body]}    if BK == 16:\n        tl.store(o + (1 << 50), 0)\n{source[body:]}"
    file.write_text(source.replace(listed, f"{listed} + [triton.Config({PLANTED})]"))


def step(label: str, words: list[object], env: dict[str, str]) -> str:
    started = time.monotonic()
    ended = subprocess.run([*WARPTUNE, *map(str, words)], env=os.environ | env, stdout=subprocess.PIPE, text=True)
    print(f"{label}: {time.monotonic() - started:.1f} s", flush=True)
    if ended.returncode:
        sys.exit(f"{ended.stdout}\n{label} failed")
    return ended.stdout


def main(folder: Path) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shape", type=int, nargs=4, default=[4, 4096, 16, 128], help="batch, length, heads, head_dim")
    program = [sys.executable, Path(__file__).with_name("autotune_fla.py"), "--shape", *parser.parse_args().shape]
    copy_with_fault(folder / "site")
    # Only the program gets the copy, and a compile cache of its own.
    own = {"PYTHONPATH": f"{folder}/site:{os.environ.get('PYTHONPATH', '')}", "TRITON_CACHE_DIR": f"{folder}/program"}
    own |= {} if torch.cuda.is_available() else {"TRITON_INTERPRET": "1"}
    os.environ.update(WARPTUNE_CODE_TOKEN=secrets.token_hex(), TRITON_CACHE_DIR=f"{folder}/service")
    with service(f"sqlite:///{folder}/a.db", "--accept-code") as client:
        server, recording = f"--server={client.url}", folder / "recording"
        words = ["record", server, f"--out={recording}", "--", *program, f"--measure={folder}/before"]
        print(step("record", words, own), end="")
        print(f"the recording takes {sum(file.stat().st_size for file in recording.rglob('*.*')):,} bytes")
        tuned = json.loads(step("tune", ["tune", server, f"--recording={recording}", "--json"], {}))
        trials = [trial for job in tuned["jobs"] for trial in client.trials(job["id"])]
        step("run", ["run", server, "--", *program, f"--measure={folder}/after"], own)
    (untuned, expected), (figures, outputs) = (torch.load(folder / name) for name in ("before", "after"))
    print(f"{len(trials)} trials. The pass takes {figures['warm_us']:.0f} µs, and untuned {untuned['warm_us']:.0f} µs")
    faults = [trial for trial in trials if trial.status not in ("ok", "out_of_resources")]
    for trial in faults:
        print(f"{trial.status}: {trial.config}: {(trial.detail or '').splitlines()[0]}")
    is_planted = [trial.status == "crashed" and PLANTED.items() <= trial.config.items() for trial in faults]
    error = error_of(outputs, expected)
    checks = {
        f"{len(tuned['skipped'])} calls were not recorded": not tuned["skipped"],
        f"{len(faults)} trials failed, of the planted config's 1 expected": is_planted == [True],
        f"the program then made {figures['trial_launches']} trial launches": figures["trial_launches"] == 0,
        f"the outputs' worst element differs by {error:.2g}, of {TOLERANCE:.2g} allowed": error <= TOLERANCE,
    }
    for claim, holds in checks.items():
        print("ok    " if holds else "FAILED", claim)
    sys.exit(not all(checks.values()))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
