"""Tunes vLLM's MoE kernel for two models from cold, races the winners against vLLM's configs, and exports them.

python benchmarks/vllm_tuning.py --out results
python benchmarks/vllm_tuning.py --out results --model config.json:2 --grid-sample 0

Where vLLM does not fit, `lift_vllm.py` gives what this needs of it.
"""

import argparse
import json
import os
import random
import statistics
import subprocess
import sys
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

from tuning_time import empty_caches, warptune

from warptune import Job, Result, Trial
from warptune.kernels.core.problems import parse_problem
from warptune.kernels.core.space import Space, configs_of
from warptune.kernels.engines.vllm.adapter import DEFAULT, SHIPPED
from warptune.kernels.engines.vllm.config_files import FOLDER_VARIABLE
from warptune.kernels.engines.vllm.moe import FusedMoe
from warptune.service.operations import Operations
from warptune.tuner.process.worker import Worker
from warptune.tuner.task import Task

EXAMPLES = Path(__file__).parents[1] / "examples"
MODELS = [f"{EXAMPLES}/mixtral-8x7b.json:2", f"{EXAMPLES}/qwen3-30b-a3b.json:1"]
COMMAND = [sys.executable, "-m", "warptune.cli"]
# What vLLM's benchmark_moe.py tries on NVIDIA's GPUs. It runs a config once, then replays ten launches 5 + 20 times.
GRID = {
    "BLOCK_SIZE_M": [16, 32, 64, 128, 256],
    "BLOCK_SIZE_N": [32, 64, 128, 256],
    "BLOCK_SIZE_K": [64, 128, 256],
    "GROUP_SIZE_M": [1, 16, 32, 64],
    "num_warps": [4, 8],
    "num_stages": [2, 3, 4, 5],
}
GRID_LAUNCHES = 251
LONGEST_BUILD_S = 20.0


def tune(model: str, db: str, extra: list[str], trials_file: Path) -> Job:
    path, _, tp = model.rpartition(":")
    command = [*COMMAND, "tune", FusedMoe.name, f"--model={path}", f"--tp={tp}", "--engine=vllm", f"--db={db}", *extra]
    started = time.monotonic()
    ended = subprocess.run([*command, "--json"], stdout=subprocess.PIPE)
    seconds = time.monotonic() - started
    if not ended.stdout:
        sys.exit(ended.returncode)
    [job] = map(Job.model_validate, json.loads(ended.stdout)["jobs"])
    with Operations(db) as stored:
        trials = list(stored.trials(job.id))
    trials_file.write_text("".join(f"{trial.model_dump_json()}\n" for trial in trials))
    statuses = dict(Counter(trial.status for trial in trials))
    print(f"{job.state} on {job.device}: {len(job.results)} batch sizes in {seconds:.0f} s from cold; {statuses}")
    print("Trials for each batch size:", *(progress.trials for progress in job.progress))
    for trial in [trial for trial in trials if trial.status not in ("ok", "out_of_resources")][:3]:
        print(f"  {trial.status}: {trial.detail}\n  {trial.command}")
    if job.error:
        print(job.error)
    return job


def report(results: list[Result]) -> None:
    """Each ratio is the time with vLLM's config over ours."""
    print(f"{'m':>5} {'µs':>9} {'default':>8} {'shipped':>8}  config")
    for result in results:
        times = [result.baselines.get(name) for name in (DEFAULT, SHIPPED)]
        cells = [f"{time_us / result.time_us:8.3f}" if time_us else f"{'–':>8}" for time_us in times]
        print(f"{result.problem['m']:5} {result.time_us:9.1f}", *cells, "", *result.config.values(), *result.notes)
    for name in (DEFAULT, SHIPPED):
        if ratios := [result.baselines[name] / result.time_us for result in results if name in result.baselines]:
            mean = statistics.geometric_mean(ratios)
            print(f"Against {name}: {mean:.3f}× over {len(ratios)} batch sizes, {min(ratios):.3f} to {max(ratios):.3f}")
        else:
            print(f"Against {name}: it has no time on this device")


def estimate_grid(job: Job, sample_size: int) -> None:
    """A lower bound: the script also makes weights and a CUDA graph for each config, and builds those too large."""
    kernel = FusedMoe()
    space = Space(kernel, parse_problem(kernel, job.problems[0]), job.results[0].provenance.device)
    grid = list(configs_of(GRID))
    legal = [config for config in grid if not space.rejects(config)]
    sample = random.Random(0).sample(legal, sample_size)
    building = running = 0.0
    with empty_caches(), closing(Worker()) as worker:
        for problem in job.problems:
            # A search of just these. A bench would race the slow ones too, and stopping it costs a new CUDA context.
            task = Task(
                kernel=kernel.name, problem=problem, configs=sample, trials=len(sample), trial_timeout_s=LONGEST_BUILD_S
            )
            trials = [event for event in worker.run(task) if isinstance(event, Trial)]
            building += sum(trial.compile_s or 0 for trial in trials)
            running += sum(GRID_LAUNCHES * (trial.time_us or 0) / 1e6 for trial in trials)
            if late := [trial.config for trial in trials if trial.status == "timeout"]:
                building += LONGEST_BUILD_S * len(late)
                sample = [config for config in sample if config not in late]
    minutes = len(legal) / sample_size / 60
    print(
        f"The grid script: at least {(building + running) * minutes:.0f} min ({building * minutes:.0f} building on one "
        f"core, {running * minutes:.0f} running), from {sample_size} of the {len(legal):,} of its {len(grid):,} "
        "configs that may fit"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True, help="for the exported files, the results and the trials")
    parser.add_argument("--model", action="append", metavar="CONFIG:TP", help="in place of the two")
    parser.add_argument("--grid-sample", type=int, default=12, help="configs for the estimate; 0 leaves it out")
    options, for_tune = parser.parse_known_args()
    sys.stdout.reconfigure(line_buffering=True)
    os.environ.pop(FOLDER_VARIABLE, None)
    options.out.mkdir(parents=True, exist_ok=True)

    jobs: dict[str, Job] = {}
    for model in options.model or MODELS:
        title = Path(model.rpartition(":")[0]).stem
        print(f"\n{title}, TP {model.rpartition(':')[2]}")
        with empty_caches() as scratch:
            db, problems = f"sqlite:///{scratch}/tuned.db", Path(scratch, "problems.json")
            tuned = jobs[title] = tune(model, db, for_tune, options.out / f"{title}.trials.jsonl")
            (options.out / f"{title}.tuned.json").write_text(tuned.model_dump_json())
            if not tuned.results:
                continue
            problems.write_text(json.dumps([result.problem for result in tuned.results]))
            benched = warptune("bench", FusedMoe.name, f"--problems={problems}", f"--db={db}")
            (options.out / f"{title}.benched.json").write_text(benched.model_dump_json())
            report(benched.results)
            subprocess.run([*COMMAND, "export", "--format=vllm", f"--dir={options.out / 'configs'}", f"--db={db}"])
    if any(job.state != "succeeded" for job in jobs.values()):
        sys.exit(1)
    for title, job in jobs.items() if options.grid_sample else ():
        print(f"\n{title}")
        estimate_grid(job, options.grid_sample)


if __name__ == "__main__":
    main()
