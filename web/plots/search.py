"""Plots of a search: the best time so far, and a heat map."""

from collections.abc import Mapping, Sequence

from warptune._format import count, format_number, format_time, format_value
from warptune.records import Trial
from warptune.web.plots.base import SERIES, Figure, axis, figure, log_axis, scatter, text

_MOST_LABELLED_CELLS = 100


def best_so_far(times: Sequence[float | None], baseline_us: float | None, winner: int | None) -> Figure | None:
    """`times` has None for a failed trial. `winner` is the number of the trial whose config won the final race."""
    passed = {number: time_us for number, time_us in enumerate(times, 1) if time_us}
    if not passed:
        return None
    records: list[tuple[int, float]] = []
    for number, time_us in passed.items():
        if not records or time_us < records[-1][1]:
            records.append((number, time_us))
    numbers, bests = zip(*records, (len(times), records[-1][1]), strict=True)
    dots = {"color": "var(--muted)", "size": 5, "opacity": 0.55}
    hover = [f"trial {number:,}: {format_time(time_us)}" for number, time_us in passed.items()]
    step = {"color": SERIES[0], "shape": "hv", "width": 2.5}
    traces = [
        scatter("trial", passed, passed.values(), "markers", marker=dots, hovertext=hover),
        scatter(f"best so far: {format_time(bests[-1])}", numbers, bests, "lines", line=step),
    ]
    if baseline_us:
        line = {"color": SERIES[1], "dash": "dot"}
        name = f"baseline: {format_time(baseline_us)}"
        traces.append(scatter(name, [0, len(times)], [baseline_us] * 2, "lines", line=line))
    if winner and winner in passed:
        star = {"color": "var(--good)", "symbol": "star", "size": 13}
        hover = [f"trial {winner:,} won the final race"]
        traces.append(scatter("winner", [winner], [passed[winner]], "markers", marker=star, hovertext=hover))
    if failed := [number for number, time_us in enumerate(times, 1) if not time_us]:
        marker = {"color": "var(--bad)", "symbol": "x-thin-open", "size": 6}
        hover = [f"trial {number:,} failed" for number in failed]
        traces.append(
            scatter("failed", failed, [0.97] * len(failed), "markers", marker=marker, yaxis="y2", hovertext=hover)
        )
    up = log_axis("Time (µs)", filter(None, [*passed.values(), baseline_us])) | {"domain": [0, 0.93 if failed else 1]}
    # Failures have no time, so they get a strip of their own.
    strip = {"domain": [0.94, 1], "visible": False, "fixedrange": True}
    across = axis("Trial", **({"dtick": 1} if len(times) < 10 else {}))
    return figure(traces, across, up, yaxis2=strip, showlegend=True)


def heat_map(trials: Sequence[Trial], values: Mapping[str, list[str]], x: str, y: str) -> Figure:
    """Each cell has the best time among the trials with those two values."""
    cells: dict[tuple[str, str], list[Trial]] = {}
    for trial in trials:
        if x in trial.config and y in trial.config:
            cells.setdefault((format_value(trial.config[x]), format_value(trial.config[y])), []).append(trial)
    bests = {cell: min((each.time_us for each in tried if each.time_us), default=None) for cell, tried in cells.items()}
    fastest = min(filter(None, bests.values()), default=0.0)
    grid = [[(column, row) for column in values[x]] for row in values[y]]

    def hover(cell: tuple[str, str]) -> str:
        outcome = f"{format_time(bests.get(cell))}, the best of {count(len(cells.get(cell, ())), 'trial')}"
        return text(f"{x}={cell[0]} {y}={cell[1]}", outcome)

    heat: dict[str, object] = {
        "type": "heatmap",
        "z": [[(best := bests.get(cell)) and fastest / best for cell in row] for row in grid],
        "text": [[format_number(best) if (best := bests.get(cell)) else "" for cell in row] for row in grid],
        "texttemplate": "%{text}" if len(values[x]) * len(values[y]) <= _MOST_LABELLED_CELLS else "",
        "textfont": {"size": 12},
        "hovertext": [[hover(cell) for cell in row] for row in grid],
        "hoverinfo": "text",
        "hoverongaps": False,
        "colorscale": [[0, "var(--cold)"], [1, "var(--hot)"]],
        "colorbar": {
            "title": {"text": "of the best speed", "side": "right"},
            "tickformat": ".0%",
            "thickness": 10,
            "outlinewidth": 0,
        },
        "xgap": 2,
        "ygap": 2,
    }
    failed = [cell for cell, best in bests.items() if best is None]
    crosses = scatter(
        "failed",
        [values[x].index(column) for column, _ in failed],
        [values[y].index(row) for _, row in failed],
        "markers",
        marker={"color": "var(--bad)", "symbol": "x-thin-open", "size": 9},
        hovertext=[text(f"{x}={column} {y}={row}", "every trial failed") for column, row in failed],
    )
    return figure([heat, crosses], _values_axis(x, values[x]), _values_axis(y, values[y]), dragmode=False)


def _values_axis(name: str, values: list[str]) -> dict[str, object]:
    ticks = {"tickvals": list(range(len(values))), "ticktext": [text(value) for value in values]}
    return axis(name, range=[-0.5, len(values) - 0.5], showgrid=False, ticks="", **ticks)
