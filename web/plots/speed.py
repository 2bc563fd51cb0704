"""Plots of results: speed against size, the ratio across token counts, and the roofline."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Literal, NamedTuple

from warptune._format import format_fields, format_number, format_ratio, format_time
from warptune.db.reports.results import Point
from warptune.web.plots.base import SERIES, Figure, axis, figure, log_axis, scatter, text
from warptune.web.plots.ratio_axis import RatioAxis
from warptune.web.token_counts import Count

Metric = Literal["tflops", "gigabytes_per_s", "time_us", "ratio"]
METRICS: dict[Metric, str] = {
    "tflops": "TFLOP/s",
    "gigabytes_per_s": "GB/s",
    "time_us": "time",
    "ratio": "ratio",
}
_TITLES = METRICS | {"time_us": "Time (µs)"}
_SYMBOLS = {"served": "circle", "stale": "x", "overruled": "triangle-down"}
_MOST_TICKS = 7
_DASHED = {"dash": "dot", "width": 1.5}


class Curves(NamedTuple):
    figure: Figure
    left_out: int  # Curves for which no colour was left. Their points are grey.


def sizes_of(points: Sequence[Point]) -> list[str]:
    """First the one along which the most points join in curves, and then that with the most values."""

    def merit(size: str) -> tuple[int, int]:
        curves = {frozenset(field for field in point.problem.items() if field[0] != size) for point in points}
        return -len(curves), len({point.sizes.get(size) for point in points})

    return sorted(dict.fromkeys(size for point in points for size in point.sizes), key=merit, reverse=True)


def _curves(points: Sequence[Point], size: str) -> dict[str, list[Point]]:
    """The points that differ in this size alone, by the fields that tell them from the other curves."""
    placed = [point for point in points if point.sizes.get(size, 0) > 0]
    first = placed[0].problem if placed else {}
    shared = {name for name, value in first.items() if all(point.problem.get(name) == value for point in placed)}
    curves: dict[str, list[Point]] = defaultdict(list)
    for point in placed:
        own = {name: value for name, value in point.problem.items() if name != size and name not in shared}
        curves[format_fields(own)].append(point)
    return curves


def metrics_of(points: Sequence[Point]) -> list[Metric]:
    return [metric for metric in METRICS if any(getattr(point, metric) for point in points)]


def speed_against(points: Sequence[Point], size: str, metric: Metric) -> Curves:
    """The longest curves get a colour each."""
    curves = _curves([point for point in points if getattr(point, metric)], size)
    mode = "lines+markers"
    if len(curves) > len(SERIES) and all(len(curve) == 1 for curve in curves.values()):
        curves, mode = {"": [point for [point] in curves.values()]}, "markers"  # Names would fill the figure.
    ratios = RatioAxis(point.ratio for point in points if point.ratio)

    def height(point: Point) -> float:
        value: float = getattr(point, metric)
        return ratios.place(value) if metric == "ratio" else value

    longest = sorted(curves, key=lambda name: (-len(curves[name]), name))
    traces, xs, ys, has_baseline = [], set(), list[float](), False
    for name, colour in zip(longest, SERIES, strict=False):
        curve = sorted(curves[name], key=lambda point: point.sizes[size])
        x, y = [point.sizes[size] for point in curve], [*map(height, curve)]
        theirs = [_baseline(point, metric) for point in curve]
        style = {"legendgroup": colour, "marker": _marker(curve, colour), **_pointing(curve)}
        traces.append(scatter(name or "ours", x, y, mode, line={"color": colour}, **style))
        if any(theirs):
            has_baseline = True
            traces.append(_baseline_trace(x, theirs, colour, mode, legendgroup=colour, showlegend=False))
        xs.update(x)
        ys += filter(None, y + theirs)
    if others := [point for name in longest[len(SERIES) :] for point in curves[name]]:
        x, y = [point.sizes[size] for point in others], [*map(height, others)]
        grey = _marker(others, "var(--muted)") | {"opacity": 0.6}
        traces.append(scatter("other problems", x, y, "markers", marker=grey, **_pointing(others)))
        xs.update(x)
        ys += y
    if has_baseline:
        traces.append(_baseline_trace([None], [None], "var(--muted)", mode))
    across = _size_axis(size, sorted(xs))
    title, shapes = _TITLES[metric], list[dict[str, object]]()
    if metric == "ratio":
        up, shapes = ratios.layout()
    else:
        up = log_axis(title, ys) if metric == "time_us" else axis(title, rangemode="tozero")
    return Curves(figure(traces, across, up, shapes=shapes, showlegend=True), max(0, len(curves) - len(SERIES)))


def ratio_across_tokens(counts: Sequence[Count], over: str) -> Figure | None:
    if not (ratios := {count.tokens: count.ratio for count in counts if count.ratio and 0 < count.ratio < math.inf}):
        return None
    scale = RatioAxis(ratios.values())
    traces = [
        scatter("", ratios, map(scale.place, ratios.values()), "lines", line={"color": "var(--edge)"}, showlegend=False)
    ]
    kinds: dict[tuple[str, str], list[int]] = defaultdict(list)
    for count in counts:
        if count.tokens in ratios:
            measured = ("measured, stale", "x") if count.is_gap else ("measured", "circle")
            kinds[measured if count.is_measured else ("expected", "circle-open")].append(count.tokens)
    for (name, symbol), tokens in kinds.items():
        hover = [text(f"{over}={each}: {format_ratio(ratios[each])} {name}") for each in tokens]
        marker = {"color": SERIES[0], "size": 9, "symbol": symbol}
        heights = [scale.place(ratios[each]) for each in tokens]
        traces.append(scatter(name, tokens, heights, "markers", marker=marker, hovertext=hover))
    up, shapes = scale.layout()
    return figure(traces, _size_axis(over, list(ratios)), up, shapes=shapes, showlegend=True)


def roofline(
    by_precision: Mapping[str, Sequence[Point]], top_tflops: Mapping[str, float], top_gigabytes_per_s: float
) -> Figure | None:
    """Each precision's points lie under a roof of their own colour."""
    placed = {
        precision: [(p, p.tflops, 1e3 * p.tflops / p.gigabytes_per_s) for p in points if p.tflops and p.gigabytes_per_s]
        for precision, points in sorted(by_precision.items())
    }
    if not (placed := {name: own for name, own in placed.items() if own and top_tflops[name] and top_gigabytes_per_s}):
        return None
    ridges = {precision: 1e3 * top_tflops[precision] / top_gigabytes_per_s for precision in placed}
    xs = [*ridges.values(), *(intensity for own in placed.values() for _, _, intensity in own)]
    traces, ys, left, right = [], list[float](), min(xs) / 2, max(xs) * 2
    for (precision, own), colour in zip(placed.items(), cycle(SERIES)):
        shown, speeds, intensities = zip(*own, strict=True)
        top, ridge = top_tflops[precision], ridges[precision]
        peaks = f"{format_number(top_gigabytes_per_s)} GB/s, {format_number(top)} TFLOP/s"
        name = f"{precision or 'highest measured'}: {peaks}"
        y, line = [top * left / ridge, top, top], {"color": colour, "width": 1.5}
        dots = {"marker": _marker(shown, colour) | {"opacity": 0.75}, "showlegend": False, **_pointing(shown)}
        traces.append(scatter(name, [left, ridge, right], y, "lines", line=line, legendgroup=precision))
        traces.append(scatter("results", intensities, speeds, "markers", legendgroup=precision, **dots))
        ys += [*y, *speeds]
    return figure(traces, log_axis("FLOP per byte", [left, right]), log_axis("TFLOP/s", ys), showlegend=True)


def _marker(points: Sequence[Point], colour: str) -> dict[str, object]:
    symbols = [_SYMBOLS[point.status] for point in points]
    return {"color": colour, "size": 7, "symbol": symbols, "line": {"width": 0}}


def _size_axis(name: str, sizes: list[int]) -> dict[str, object]:
    """Labelled with sizes that were measured, as far as there is room."""
    ticks = sizes[-1:]
    for size in reversed(sizes[:-1]):
        if ticks[-1] / size >= (sizes[-1] / sizes[0]) ** (1 / _MOST_TICKS):
            ticks.append(size)
    return axis(name, type="log", tickvals=ticks, ticktext=[f"{size:,}" for size in ticks])


def _baseline(point: Point, metric: Metric) -> float | None:
    if not point.ratio or metric == "ratio":
        return None
    ours: float = getattr(point, metric)
    return ours * point.ratio if metric == "time_us" else ours / point.ratio


def _baseline_trace(
    x: Sequence[object], y: Sequence[object], colour: str, mode: str, **options: object
) -> dict[str, object]:
    marker = {"color": colour, "size": 7, "symbol": "circle-open"}
    return scatter("baseline", x, y, mode, line={"color": colour, **_DASHED}, marker=marker, **options)


def _pointing(points: Sequence[Point]) -> dict[str, list[str]]:
    """What hovering over each one says, and where a click leads."""
    return {"hovertext": [*map(_described, points)], "customdata": [f"/results/{point.id}" for point in points]}


def _described(point: Point) -> str:
    metrics = [
        format_time(point.time_us),
        point.tflops and f"{format_number(point.tflops)} TFLOP/s",
        point.gigabytes_per_s and f"{format_number(point.gigabytes_per_s)} GB/s",
        point.ratio and f"{format_ratio(point.ratio)} the baseline",
        point.status != "served" and point.status,
    ]
    return text(format_fields(point.problem), " · ".join(each for each in metrics if each))
