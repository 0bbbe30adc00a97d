"""The page's charts over time and over ranks, as figures for Plotly.

Plotly reads a few HTML tags in any text. So all text that is not launch's own goes through `label`.
"""

from __future__ import annotations

import html
import itertools
from collections.abc import Sequence
from typing import Any

from ..archive.series import Point, RankTime, Series
from ..control.usage import shares_of
from ..node.rank.phases import PHASES
from ..results import PeakMemory
from ..text.progress import phase_name
from ..text.words import show_duration

Figure = dict[str, Any]
# These stay apart for readers who are colour-blind: they follow the palette of Okabe and Ito.
COLOURS = {
    "data": "#e69f00", "compute": "#3cbf9a", "communication": "#56b4e9", "checkpoint": "#cc79a7", "other": "#a3a9b1",
    "workers": "#f0c566",
}  # fmt: skip
_PARTS = {  # of the timeline, each with its name and colour
    "connecting": ("connecting", "#56b4e9"), "prepare": ("preprocessing", "#e69f00"), "imports": ("imports", "#0072b2"),
    "setup": ("set-up", "#cc79a7"), "starting": ("imports and set-up", "#cc79a7"), "training": ("training", "#3cbf9a"),
    "running": ("ranks run, with no progress seen", "#a3a9b1"), "stalls": ("stall", "#d55e00"),
}  # fmt: skip
_LINE, _GRID = "#0072b2", "#e4e7eb"
_MOST_ROWS, _MOST_BARS = 12, 16  # attempts that get a row each; ranks that get a bar with their name
_MOST_MARKS = 30  # of restarts
_MARGIN = {"l": 90, "r": 20, "t": 10, "b": 45}


def label(text: str) -> str:
    return html.escape(text, quote=False)


def layout(height: int, **more: Any) -> dict[str, Any]:
    legend = {"orientation": "h", "x": 0, "y": 1, "yanchor": "bottom", "traceorder": "normal"}
    font = {"family": "system-ui, sans-serif", "size": 13, "color": "#1f2933"}
    return {"height": height, "margin": _MARGIN, "legend": legend, "font": font, "dragmode": "zoom", **more}


def _title(text: str) -> dict[str, Any]:
    return {"text": text, "font": {"size": 13}}


class TimeAxis:
    """The axis that all charts over time share, in a unit that suits the run's length."""

    def __init__(self, series: Series) -> None:
        length = max((span.ended for span in series.spans), default=1)
        units = (("days", 86400), ("hours", 3600), ("minutes", 60))
        name, self._unit = next((unit for unit in units if length >= 3 * unit[1]), ("seconds", 1))
        self.spec = {"title": _title(f"{name} since the start"), "range": [0, self.place(length)], "gridcolor": _GRID}
        restarts = [
            min(span.began for span in spans) for _, spans in itertools.groupby(series.spans, lambda s: s.attempt)
        ]
        line = {
            "type": "line",
            "yref": "paper",
            "y0": 0,
            "y1": 1,
            "line": {"color": "#d55e00", "width": 1, "dash": "dot"},
        }
        marked = restarts[1:] if len(restarts) <= _MOST_MARKS else []
        self.restarts = [{**line, "x0": self.place(at), "x1": self.place(at)} for at in marked]

    def place(self, seconds: float) -> float:
        return round(seconds / self._unit, 6)


def timeline(series: Series, axis: TimeAxis) -> Figure | None:
    """Draw a row of stages for each attempt, or with many attempts, one row for all."""
    attempts, traces = len({span.attempt for span in series.spans}), []
    # Training is drawn first, or it would cover the stages that are too short to have a pixel.
    for part, (name, colour) in sorted(_PARTS.items(), key=lambda each: each[0] != "training"):
        if spans := [span for span in series.spans if span.part == part]:
            rows = [f"attempt {span.attempt + 1}" if attempts <= _MOST_ROWS else "all attempts" for span in spans]
            traces.append({
                "type": "bar", "orientation": "h", "name": name, "y": rows, "hoverinfo": "text",
                "legendrank": list(_PARTS).index(part),
                # With an outline, a stage of seconds still shows in a run of days.
                "marker": {"color": colour, "line": {"color": colour, "width": 1 if part != "training" else 0}},
                "base": [axis.place(span.began) for span in spans],
                "x": [axis.place(span.ended - span.began) for span in spans],
                "hovertext": [f"attempt {s.attempt + 1}: {name}, {show_duration(s.ended - s.began)}" for s in spans],
            })  # fmt: skip
    rows_in_all = attempts if attempts <= _MOST_ROWS else 1
    order = [f"attempt {number + 1}" for number in sorted({span.attempt for span in series.spans})]
    rows_axis = {
        "autorange": "reversed",
        "fixedrange": True,
        "ticksuffix": " ",
        "categoryarray": order if attempts <= _MOST_ROWS else [],
    }
    frame = layout(100 + 26 * rows_in_all, barmode="overlay", xaxis=axis.spec, yaxis=rows_axis, showlegend=True)
    return {"data": traces, "layout": frame} if traces else None


def rates(points: Sequence[Point]) -> list[float | None]:
    """Return the steps a second up to each point. Steps that take longer than a point's time count for all of those."""
    found: list[float | None] = []
    before, waiting = Point(points[0].at, 0, 0, 0), list[Point]()
    for point in points:
        waiting.append(point)
        if (steps := point.intervals - before.intervals) > 0 and (seconds := point.stepping - before.stepping) > 0:
            # Points from before these steps began belong to a start or a restart.
            found += [steps / seconds if each is point or each.at > point.at - seconds else 0 for each in waiting]
            before, waiting = point, []
    # At the end, a step may be under way. One that is long overdue is not.
    overdue_at = before.at + 2 * before.stepping / max(before.intervals, 1) + 10
    return found + [0 if each.at > overdue_at else None for each in waiting]


def step_rate(series: Series, axis: TimeAxis) -> Figure | None:
    if not any(point.intervals for point in series.points):
        return None
    values, last = rates(series.points), series.points[-1]
    unit, scale = ("steps a second", 1) if last.intervals >= 0.2 * last.stepping else ("steps an hour", 3600)
    return _over_time(series, axis, [each and round(each * scale, 3) for each in values], unit)


def memory(series: Series, axis: TimeAxis, peak: PeakMemory | None) -> Figure | None:
    if sum(1 for point in series.points if point.memory) < 2:
        return None
    figure = _over_time(series, axis, [round(point.memory / 2**30, 3) or None for point in series.points], "GiB")
    if peak and peak.used > peak.limit / 4:  # a limit that is far off would flatten the line
        limit = {"type": "line", "xref": "paper", "x0": 0, "x1": 1, "y0": peak.limit / 2**30, "y1": peak.limit / 2**30}
        words = {"text": "limit", "textposition": "start", "yanchor": "top"}
        figure["layout"]["shapes"] = [*axis.restarts, {**limit, "line": {"color": "#d55e00"}, "label": words}]
        figure["layout"]["yaxis"]["range"] = [0, 1.05 * max(peak.limit, peak.used) / 2**30]
    return figure


def _over_time(series: Series, axis: TimeAxis, values: Sequence[float | None], unit: str) -> Figure:
    line = {
        "type": "scatter", "mode": "lines" if len(values) > 20 else "lines+markers", "y": values,
        "x": [axis.place(point.at) for point in series.points], "line": {"color": _LINE, "width": 1.5},
        "hovertemplate": f"%{{y}} {unit}<extra></extra>",
    }  # fmt: skip
    values_axis = {"title": _title(unit), "rangemode": "tozero", "gridcolor": _GRID, "fixedrange": True}
    return {"data": [line], "layout": layout(190, xaxis=axis.spec, yaxis=values_axis, shapes=axis.restarts)}


def split_by_rank(ranks: Sequence[RankTime]) -> Figure | None:
    """Draw a bar for each rank: lying and named if they are few, or else side by side, so that odd ones show."""
    rows = [(each, shares) for each in ranks if (shares := shares_of([each.seconds]))]
    if not rows:
        return None
    are_few, names = len(rows) <= _MOST_BARS, [label(f"rank {each.rank} on {each.host}") for each, _ in rows]
    places, traces = names if are_few else [each.rank for each, _ in rows], []
    for phase in (phase for phase in PHASES if any(shares[phase] is not None for _, shares in rows)):
        values, name = [shares[phase] or 0 for _, shares in rows], phase_name(phase, rows[0][1])
        bars = {"orientation": "h", "x": values, "y": places} if are_few else {"x": places, "y": values}
        texts = [f"{value:.0%}" if value >= 0.04 else "" for value in values] if are_few else None
        traces.append({
            "type": "bar", "name": name, "marker": {"color": COLOURS[phase], "line": {"width": 0}}, **bars,
            "text": texts, "textposition": "inside", "insidetextanchor": "middle", "hoverinfo": "text",
            "hovertext": [f"{who}: {name} {value:.0%}" for who, value in zip(names, values, strict=True)],
        })  # fmt: skip
    shares_axis = {"tickformat": ".0%", "range": [0, 1], "fixedrange": True}
    if are_few:
        axes = {
            "xaxis": shares_axis,
            "yaxis": {"autorange": "reversed", "automargin": True, "ticksuffix": " ", "fixedrange": True},
        }
        return {"data": traces, "layout": layout(85 + 28 * len(rows), barmode="stack", **axes)}
    axes = {"xaxis": {"title": _title("rank")}, "yaxis": shares_axis}
    return {"data": traces, "layout": layout(300, barmode="stack", bargap=0, **axes)}
