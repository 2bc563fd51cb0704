"""Following jobs to their end, with live progress on a terminal."""

import signal
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.spinner import Spinner

from warptune._format import count, format_time
from warptune.cli._jobs.report import job_heading, problem_labeller
from warptune.cli._output import table, tell
from warptune.records import Job

_LONGEST_POLL_S = 0.25
_RUNNING_SHOWN = 8


def follow(jobs: Sequence[Job], fetch: Callable[[int], Job]) -> list[Job]:
    """The jobs once all have ended. Progress goes to standard error, and is erased at the end."""
    console = Console(stderr=True, quiet=not sys.stderr.isatty())
    spinner, pause = Spinner("dots"), 0.02
    told: set[str] = set()
    before: set[str] = set()
    with Live(console=console, transient=True, redirect_stdout=False, refresh_per_second=8) as live:
        while not all(job.finished for job in jobs):
            if console.is_interactive and not console.quiet:
                spinner.update(text=Group(*(part for job in jobs for part in _progress(job))))
                live.update(spinner)
            elif pause == _LONGEST_POLL_S:
                now = {f"Job {job.id} waits: {job.waiting}" for job in jobs if job.waiting}
                for reason in (now & before) - told:  # a job also waits for a moment between two of its problems
                    told.add(reason)
                    tell(reason)
                before = now
            time.sleep(pause)
            pause = min(pause * 1.2, _LONGEST_POLL_S)
            jobs = [job if job.finished else fetch(job.id) for job in jobs]
    return list(jobs)


@contextmanager
def ctrl_c_deferred() -> Iterator[None]:
    """For a poll of the database, in which SQLAlchemy would log or lose an interrupt. A second one acts at once."""

    def defer(*_: object) -> None:
        signal.signal(signal.SIGINT, handler)
        after.callback(signal.raise_signal, signal.SIGINT)

    handler = signal.getsignal(signal.SIGINT)
    with ExitStack() as after:
        try:
            signal.signal(signal.SIGINT, defer)
            yield
        finally:
            signal.signal(signal.SIGINT, handler)


def _progress(job: Job) -> list[RenderableType]:
    _, label = problem_labeller(job.problems)
    ended = sum(progress.state not in ("queued", "running") for progress in job.progress)
    rows = [
        [
            label(progress.problem),
            f"{progress.trials:,}" + (f" of {job.trials:,}" if job.trials else ""),
            f"{progress.failed_trials:,}",
            format_time(progress.best_time_us),
        ]
        for progress in job.progress
        if progress.state == "running"
    ]
    parts: list[RenderableType] = [job_heading(job)]
    if len(job.problems) > 1:
        overall = table([], [])
        overall.show_header = False
        overall.add_row(ProgressBar(len(job.problems), ended, 30), f"{ended} of {count(len(job.problems), 'problem')}")
        parts.append(overall)
    if rows:
        parts.append(table(["", ">trials", ">failed", ">best so far"], rows[:_RUNNING_SHOWN]))
    return parts
