"""`warptune compare`"""

import math
from typing import Annotated

from typer import Argument, Option

from warptune._format import MISSING, count, format_fields, format_ratio, format_time
from warptune.cli import _options as options
from warptune.cli._backend import connect
from warptune.cli._output import VERDICTS, Cell, Output, verdict_text
from warptune.errors import InvalidInput, WarptuneError
from warptune.records import Compared, Comparison


def compare(
    a: Annotated[str, Argument(metavar="A", help="job=7, or device=NAME[,triton=VERSION][,date=2026-03-31].")],
    b: Annotated[str, Argument(metavar="B", help="The side to judge against A, written the same way.")],
    fail_slower: Annotated[
        float | None,
        Option(
            metavar="PERCENT", help="Exit with 1 if B is slower by more than this and the noise, or nothing is judged."
        ),
    ] = None,
    kernel: options.KernelFilter = None,
    server: options.Server = None,
    db: options.Database = None,
    kernels: options.KernelSources = None,
    as_json: options.AsJson = False,
) -> None:
    """Compare two jobs, devices, Triton versions or dates, by their ratios to the baselines."""
    if fail_slower is not None and not 0 <= fail_slower < 100:
        raise InvalidInput(f"--fail-slower must be at least 0 and below 100, not {fail_slower:g}", "fail-slower")
    out = Output(as_json)
    with connect(server, db, kernels) as backend:
        found = backend.compare(a, b, kernel=kernel)
        while found.next:
            page = backend.compare(a, b, kernel=kernel, cursor=found.next)
            found.items, found.next = found.items + page.items, page.next
    out.document(found.model_dump(mode="json", exclude={"next"}))
    _show(out, found)
    if fail_slower is not None:
        _check(found.items, fail_slower)


def _show(out: Output, found: Comparison) -> None:
    if not found.items:
        out.line("Neither side has a result.")
        return
    out.table(["problem", ">time A", ">time B", ">change", ">noise", "verdict"], map(_row, found.items))
    out.line()
    out.line(", ".join(f"{total:,} {VERDICTS[verdict]}" for verdict, total in found.counts.items() if total), ".")
    if found.mean_speedup:
        out.line(f"B runs at {format_ratio(found.mean_speedup)} A's speed, as a geometric mean.")
        out.line("Times drift between runs, so the change is that of the ratio to a baseline that both sides raced.")
    if found.across_tritons:
        out.line(f"The Triton versions differ for {count(found.across_tritons, 'problem')}.")


def _row(pair: Compared) -> list[Cell]:
    times = [format_time(side.time_us if side else None) for side in (pair.a, pair.b)]
    figures = [MISSING] * 2 if pair.change is None else [f"{pair.change:+.1%}", f"{pair.noise:.1%}"]
    return [_named(pair), *times, *figures, verdict_text(pair.verdict)]


def _named(pair: Compared) -> str:
    either = pair.a or pair.b
    return f"{either.kernel} {format_fields(either.problem)}" if either else MISSING


def _check(pairs: list[Compared], percent: float) -> None:
    """Something must be judged, or the check could pass by checking nothing."""
    if not (judged := [(pair, pair.change) for pair in pairs if pair.change is not None]):
        raise WarptuneError("nothing was judged: no problem has two results that raced the same baseline")
    slower = [
        f"  {_named(pair)}: {change:+.1%}"
        for pair, change in judged
        if pair.verdict == "slower" and -100 * change > percent and not math.isclose(-100 * change, percent)
    ]
    if slower:
        heading = f"B is more than {percent:g}% slower on {len(slower):,} of {count(len(judged), 'problem')}:"
        raise WarptuneError("\n".join([heading, *slower]))
