"""A job as the user reads it: its results, their mean, and its failed trials."""

import re
import statistics
import textwrap
from collections import Counter
from collections.abc import Callable, Sequence

from rich.text import Text

from warptune._format import MISSING, count, format_fields, format_number, format_ratio, format_time, shared_fields
from warptune.cli._output import Cell, Output, device_label, plain, state_text
from warptune.records import INTERPRETER, Job, Problem, Progress, Result, Trial

_FAILURES_SHOWN_IN_FULL = 10
_KINDS_SHOWN = 5
_DETAIL_LINES = 12


def job_heading(job: Job) -> Text:
    heading = plain(f"Job {job.id}: {job.mode} {job.kernel} on {device_label(job.device)}: ") + state_text(job.state)
    if job.started_at and job.finished_at:
        heading += f" after {format_number((job.finished_at - job.started_at).total_seconds())} s"
    remark = "shipped with warptune" if job.shipped else job.waiting
    return heading + plain(f" ({remark})" if remark else "")


def problem_labeller(problems: Sequence[Problem]) -> tuple[str, Callable[[Problem], str]]:
    """The fields that all problems share, and a function that names a problem by the rest."""
    shared = shared_fields(problems)

    def label(problem: Problem) -> str:
        return format_fields({name: value for name, value in problem.items() if name not in shared})

    return format_fields(shared), label


def show_job(out: Output, job: Job) -> None:
    shared, label = problem_labeller(job.problems)
    out.line(job_heading(job))
    if shared:
        out.line("Problem: " if len(job.problems) == 1 else "Every problem: ", shared)
    out.line()
    winners = {frozenset(result.problem.items()): result for result in job.results}
    rows = [
        [label(progress.problem), *cells]
        for progress in job.progress
        for cells in _rows_of(progress, winners.get(frozenset(progress.problem.items())), job)
    ]
    headings = ["problem", ">time", ">TFLOP/s", ">GB/s", ">ratio", "baseline"]
    headings += [">trials" if job.mode == "tune" else "match", "config"]
    first = 0 if len(job.problems) > 1 else 1
    out.table(headings[first:], [row[first:] for row in rows])
    for remark in _remarks(job, label):
        out.line(remark)


def timed_configs(job: Job, winner: Result) -> list[Result]:
    """The winner, and in a bench of given configs each of the others as a result too."""
    rivals = winner.runners_up if job.mode == "bench" and job.configs else []
    return [winner, *(winner.model_copy(update=dict(rival)) for rival in rivals)]


def _rows_of(progress: Progress, winner: Result | None, job: Job) -> list[list[Cell]]:
    trials = f"{progress.trials:,}" if job.mode == "tune" else None
    if winner is None:
        return [[*[MISSING] * 5, trials or MISSING, state_text(progress.state)]]
    return [
        [
            format_time(result.time_us),
            format_number(result.tflops),
            format_number(result.gigabytes_per_s),
            plain(format_ratio(result.speedup), "bold"),
            min(result.baselines, key=result.baselines.__getitem__, default=MISSING),
            trials or result.match or "given",
            format_fields(result.config),
        ]
        for result in timed_configs(job, winner)
    ]


def _remarks(job: Job, label: Callable[[Problem], str]) -> list[str]:
    remarks = []
    ratios = [(result.speedup, label(result.problem)) for result in job.results if result.speedup]
    if len(ratios) > 1:
        mean, (worst, problem) = statistics.geometric_mean(ratio for ratio, _ in ratios), min(ratios)
        remarks.append(
            f"Geometric mean of {len(ratios)} ratios, the baseline's time over ours: {mean:.3f}×. "
            f"Worst: {format_ratio(worst)} at {problem}"
        )
    if job.results and job.device == INTERPRETER:
        remarks.append("The interpreter proves correctness only: these times say nothing about a GPU.")
    for note, times in Counter(note for r in job.results for note in (*r.provenance.disturbances, *r.notes)).items():
        remarks.append(f"In {count(times, 'race')}: {note}")
    if job.mode == "tune" and (kept := sum(not result.eligible for result in job.results)):
        remarks.append(f"For {count(kept, 'problem')} lookups keep the stored winner, which this search did not beat.")
    return ["", *remarks] if remarks else []


def show_failures(out: Output, failures: Sequence[Trial], see_all: str | None = None) -> None:
    """With `see_all`, the command that lists them, a long list is cut to one example of each commonest kind."""
    if not failures:
        return
    statuses = ", ".join(f"{times:,} {status}" for status, times in Counter(t.status for t in failures).most_common())
    out.line()
    out.line(plain(f"{count(len(failures), 'failed trial')}: {statuses}", "bold"))
    if not see_all or len(failures) <= _FAILURES_SHOWN_IN_FULL:
        for trial in failures:
            show_failure(out, trial)
        return
    kinds: dict[tuple[str, str], list[Trial]] = {}
    for trial in failures:
        kinds.setdefault((trial.status, re.sub(r"[-+.\de]*\d", "", trial.detail or "")), []).append(trial)
    # A wrong answer matters more than any number of configs that did not fit.
    for alike in sorted(kinds.values(), key=lambda alike: (alike[0].status != "wrong", -len(alike)))[:_KINDS_SHOWN]:
        example = alike[0].model_copy(update={"detail": _shortened(alike[0].detail or "")})
        show_failure(out, example, f" (and {len(alike) - 1:,} like it)" if len(alike) > 1 else "")
    out.line()
    out.line(f"`{see_all}` shows them all.")


def show_failure(out: Output, trial: Trial, suffix: str = "") -> None:
    out.line()
    out.line(state_text(trial.status), f"{suffix}: {format_fields(trial.config)}")
    if trial.detail:
        out.line(textwrap.indent(trial.detail.rstrip(), "  "))
    if trial.command:
        out.line("  ", plain(trial.command, "cyan"))


def _shortened(detail: str) -> str:
    """A compiler names the place first and the cause last."""
    lines, half = detail.splitlines(), _DETAIL_LINES // 2
    return detail if len(lines) <= _DETAIL_LINES else "\n".join([*lines[:half], "…", *lines[-half:]])
