"""Verdicts, plans and tables as text."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ..diagnosis import kinds
from ..results import Verdict
from ..text.ansi import printable

_TRACEBACK_ROWS, _ROWS = 6, 6


def verdict_text(verdict: Verdict, report: str | None = None, coloured: bool = False, lead: str = "") -> str:
    """Fit a verdict on one screen. The report has the rest."""

    def paint(code: str, text: str) -> str:
        return f"\x1b[{code}m{text}\x1b[0m" if coloured else text

    def rows(label: str, lines: Sequence[str], most: int = _ROWS) -> list[str]:
        if len(lines) > most:
            lines = [*lines[: most - 1], f"and {len(lines) - most + 1} more, in the report"]
        margins = [paint("1", f"{'' if number else label:<9}") for number in range(len(lines))]
        return [f"  {margin} {printable(line)}" for margin, line in zip(margins, lines, strict=True)]

    head = paint("1;31", f"launch: {lead}{printable(verdict.summary)}")
    many = 14 if kinds.named(verdict.kind).is_about_hosts and not verdict.traceback else _ROWS
    body = rows("at", [verdict.at] if verdict.at else []) + rows("evidence", verdict.evidence, many)
    body += rows("traceback", _innermost(verdict)) + rows("fix", verdict.advice, many)
    foot = ["  " + printable(verdict.aftermath)] if verdict.aftermath else []
    home = os.path.expanduser("~") + "/"
    short = "~/" + report[len(home) :] if report and report.startswith(home) else report
    foot += rows("kind", [verdict.kind]) + rows("report", [short] if short else [])
    return "\n".join([head, "", *body, "", *foot] if body else [head, *foot]) + "\n"


def _innermost(verdict: Verdict) -> list[str]:
    """Return the frames that end at the verdict's place, and the deepest one below it."""
    from ..diagnosis.tracebacks import clean, frame_of

    blocks = (map(clean, block.splitlines()) for block in (verdict.traceback or "").split("Traceback (most"))
    chain = [[str(frame) for line in lines if (frame := frame_of(line))] for lines in blocks]
    frames = next((each for each in chain if verdict.at in each), chain[-1])
    place = max((n for n, frame in enumerate(frames) if frame == verdict.at), default=len(frames) - 1)
    shown = frames[max(place - _TRACEBACK_ROWS + 3, 0) : place + 1]
    below = frames[place + 1 :]
    shown += below if len(below) < 3 else [f"... {len(below) - 1} more frames", below[-1]]
    return shown if len(shown) > 1 else []


def table(rows: Sequence[Sequence[object]]) -> str:
    widths = [max(len(str(row[column])) for row in rows) for column in range(len(rows[0]))]
    lines = ("  ".join(str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)) for row in rows)
    return "".join(printable(line).rstrip() + "\n" for line in lines)
