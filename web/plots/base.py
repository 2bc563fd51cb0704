"""What all figures share. `static/plot.js` turns `var(--name)` into the theme's colour, and styles the axes."""

import html
import math
from collections.abc import Iterable
from typing import Any

Figure = dict[str, Any]
SERIES = [f"var(--series-{number})" for number in range(1, 7)]


def text(*lines: str) -> str:
    """Plotly reads tags and entities in any label."""
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def axis(title: str, **options: object) -> dict[str, object]:
    return {"title": {"text": text(title)}, **options}


def log_axis(title: str, values: Iterable[float]) -> dict[str, object]:
    """With whole numbers as labels. Plotly's own show only the first digit between two powers of ten."""
    listed = list(values) or [1.0]
    low, high = math.log10(min(listed)), math.log10(max(listed))
    if high - low < 0.7:
        return axis(title, type="log")
    steps = (1, 2, 5) if high - low < 2.5 else (1,)
    ticks = [step * 10.0**power for power in range(math.floor(low) - 1, math.ceil(high) + 1) for step in steps]
    return axis(title, type="log", tickvals=ticks, ticktext=[f"{tick:,.10g}" for tick in ticks])


def scatter(name: str, x: Iterable[object], y: Iterable[object], mode: str, **options: object) -> dict[str, object]:
    hover = "text" if "hovertext" in options else "skip"
    return {"type": "scatter", "name": text(name), "x": [*x], "y": [*y], "mode": mode, "hoverinfo": hover, **options}


def figure(traces: Iterable[dict[str, object]], x: dict[str, object], y: dict[str, object], **layout: object) -> Figure:
    return {"data": list(traces), "layout": {"xaxis": x, "yaxis": y, **layout}}
