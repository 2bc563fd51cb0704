"""Tunes the main kernels' suites on this machine's GPU, and writes the recorded jobs that ship with the package.

python benchmarks/ship.py --db sqlite:///shipped.db

A suite that the database already holds as one finished job, by today's kernels, is not tuned again.
"""

import argparse
import os
import statistics
from collections import defaultdict
from pathlib import Path

from warptune import Job
from warptune.db.finished_jobs import RecordedJob, RecordedTask
from warptune.db.pruning import sample
from warptune.db.shipped import write_job
from warptune.records import JobRequest
from warptune.service.operations import Operations
from warptune.service.operations.catalog import keyed
from warptune.service.scheduler.modes import standalone

KERNELS = ["matmul", "scaled_matmul", "grouped_matmul", "attention"]
UNSHIPPED = "selftest", "drawn"  # `drawn` stands for the sizes that nobody tuned
SAMPLED_TRIALS = 32  # for each problem, beyond a kernel's first suite, which ships whole


def current_job(service: Operations, kernel_name: str, suite: list[dict]) -> Job | None:
    from warptune.kernels.core.fingerprint import fingerprint
    from warptune.kernels.core.problems import parse_problem, problem_fields

    kernel = service.catalog.get(kernel_name)
    problems = [parse_problem(kernel, fields) for fields in suite]
    for job in service.jobs(state="succeeded", kernel=kernel_name):
        if job.mode == "tune" and not job.only and job.problems == list(map(problem_fields, problems)):
            pairs = zip(problems, job.results, strict=True)
            if all(fingerprint(kernel, each, result.config) == result.provenance.fingerprint for each, result in pairs):
                return job
    return None


def recorded(service: Operations, job: Job, whole: bool) -> RecordedJob:
    from warptune.kernels.core.problems import parse_problem

    kernel, tried, tasks = service.catalog.get(job.kernel), defaultdict(list), []
    for trial in service.trials(job.id):
        tried[str(trial.problem)].append(trial.model_copy(update={"command": None}))  # it names this machine's paths
    for result in job.results:
        trials = tried[str(result.problem)]
        kept = trials if whole else sample(trials, SAMPLED_TRIALS)
        in_order = [trial for trial in trials if trial in kept or trial.config == result.config]
        passed = [trial.status == "ok" for trial in trials if trial not in in_order]
        more = {"more_passed": sum(passed), "more_failed": len(passed) - sum(passed)}
        problem = keyed(kernel, parse_problem(kernel, result.problem))
        tasks.append(RecordedTask(problem=problem, trials=in_order, **more))
    options = job.model_dump(include=set(JobRequest.model_fields) - {"kernel", "device", "problems"})
    return RecordedJob(options=options, started_at=job.started_at, finished_at=job.finished_at, tasks=tasks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--db", required=True)
    parser.add_argument("--folder", type=Path, default=Path(__file__).parents[1] / "kernels" / "shipped")
    parser.add_argument("--kernel", action="append", help="only this one; may be repeated")
    parser.add_argument("--kernels", action="append", default=[], metavar="FILE", help="loads your own")
    parser.add_argument("--seconds", type=float, default=2, help="for each problem")
    options = parser.parse_args()

    os.environ["WARPTUNE_SHIPPED"] = "none"
    with standalone(options.db, options.kernels) as service:
        for kernel in options.kernel or KERNELS:
            suites = {name: suite for name, suite in service.kernel(kernel).suites.items() if name not in UNSHIPPED}
            for place, (name, suite) in enumerate(suites.items()):
                job = current_job(service, kernel, suite)
                job = job or service.wait(service.tune(kernel, suite, seconds=options.seconds).id)
                if job.state != "succeeded":
                    raise SystemExit(job.error)
                write_job(options.folder, f"{kernel}-{name}", recorded(service, job, place == 0), job.results)
                ratios = [result.speedup for result in job.results if result.speedup]
                mean = f", {statistics.geometric_mean(ratios):.3f}× the baseline" if ratios else ""
                print(f"{kernel} {name}: {len(job.results)} results on {job.device}{mean}", flush=True)


if __name__ == "__main__":
    main()
