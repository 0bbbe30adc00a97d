"""`launch top`: a table of each rank's step, rate, split of time, memory and current line.

It asks the job's launcher for a snapshot. On a terminal it does so every second, and redraws the table in place.
"""

from __future__ import annotations

import contextlib
import json
import math
import os
import select
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from typing import get_args

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from ..console.tables import table
from ..diagnosis.kinds import SLOW_RANK
from ..errors import LaunchError
from ..node.wire.records import load
from ..results import Progress
from ..runtime import control_socket
from ..runtime.control_socket import RankRow, Snapshot
from ..text.ansi import printable
from ..text.progress import split
from ..text.words import plural, show_duration, show_rate, show_size
from ..views import catalogue
from ..views.run import Run
from ..views.run_state import MAY_GO_ON, RunState
from .jobs import ask

_REDRAW_SECONDS = 1.0
_MOST_FINDINGS = 8
_FIRST_TO_GO = "other", "compute", "rate", "ckpt", "step"  # of the columns, on a narrow terminal
_PHASES = {"data": "data", "compute": "compute", "communication": "comm", "checkpoint": "ckpt", "other": "other"}


def top(wanted: str | None, as_json: bool) -> None:
    """Show the table: live on a terminal, and otherwise once. `wanted` is the user's word for the run, if any."""
    run = catalogue.to_look_at(wanted)
    with run.contact:
        snapshot = _take_snapshot(run)
        if as_json:
            print(json.dumps({"run_id": run.run_id, **vars(snapshot or _final_snapshot(run))}, default=vars, indent=1))
        elif snapshot and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
            _keep_showing(run, snapshot)
        else:
            snapshot = snapshot or _final_snapshot(run)
            print(_headline(run.run_id, snapshot), *_split_lines(snapshot), *_finding_lines(snapshot), sep="\n")
            if snapshot.ranks:
                print("\n" + _table(snapshot, snapshot.ranks), end="")


def _take_snapshot(run: Run) -> Snapshot | None:
    """Ask the job's launcher for a snapshot. Return None if there is no launcher to answer."""
    if run.state not in MAY_GO_ON:
        return None
    catalogue.check_that_it_answers(run)
    answer = ask(run, control_socket.Top())
    return load(Snapshot, answer) if answer else None


def _final_snapshot(run: Run) -> Snapshot:
    """Make a snapshot, without ranks, for a run that has ended. Its figures come from the report."""
    if run.refresh() in MAY_GO_ON:
        raise LaunchError(f"job {run.title} is just starting or ending. Try again.")
    progress = (run.result.progress if run.has_report else None) or Progress()
    findings = run.result.findings if run.has_report else []
    snapshot = Snapshot(run.state, progress.steps, progress.steps_per_second, None, [], progress.slow or [], findings)
    snapshot.shares, snapshot.unsure_shares = progress.shares, progress.unsure_shares
    return snapshot


def _keep_showing(run: Run, first: Snapshot) -> None:
    """Redraw the table in place until the job ends or the user presses q or Ctrl-C. The last stays on the screen."""
    snapshot: Snapshot | None = first
    console = Console()
    with contextlib.suppress(KeyboardInterrupt):
        with _keyboard() as is_told_to_quit, Live(console=console, auto_refresh=False) as live:
            while snapshot:
                # Five of the terminal's rows are kept for the lines around the ranks.
                room = max(console.height - 5 - len(_split_lines(snapshot)) - len(_finding_lines(snapshot)), 1)
                live.update(_render(run.run_id, snapshot, room, console.width), refresh=True)
                if is_told_to_quit(_REDRAW_SECONDS):
                    return
                snapshot = _take_snapshot(run)
        print(f"launch: job {run.title} has ended", file=sys.stderr)


@contextlib.contextmanager
def _keyboard() -> Iterator[Callable[[float], bool]]:
    """Read single keys, if the terminal is ours. Yield a function that waits some seconds, and tells if q was typed."""
    try:
        before = termios.tcgetattr(0) if os.tcgetpgrp(0) == os.getpgrp() else None
    except OSError:  # stdin is no terminal
        before = None

    def is_told_to_quit(seconds: float) -> bool:
        deadline = time.monotonic() + seconds
        while select.select([0] if before else [], [], [], max(deadline - time.monotonic(), 0))[0]:
            if not (keys := os.read(0, 64)) or b"q" in keys.lower():
                return True
        return False

    try:
        if before:
            tty.setcbreak(0, termios.TCSANOW)
        yield is_told_to_quit
    finally:
        if before:
            with contextlib.suppress(termios.error):  # the terminal may have gone
                termios.tcsetattr(0, termios.TCSANOW, before)


def _render(run_id: str, snapshot: Snapshot, room: int, width: int) -> RenderableType:
    """Draw the headline and at most `room` ranks. If not all of them fit, the slow ones come first."""
    found = (Text(line, "yellow", no_wrap=True, overflow="ellipsis") for line in _finding_lines(snapshot))
    shares = (Text(line, no_wrap=True, overflow="ellipsis") for line in _split_lines(snapshot))
    headline = Group(Text(_headline(run_id, snapshot), "bold", no_wrap=True), *shares, *found)
    if not (ranks := snapshot.ranks):
        return headline
    slow = {each.rank for each in snapshot.slow}
    shown = ranks if len(ranks) <= room else sorted(ranks, key=lambda each: each.rank not in slow)[:room]
    styles = ["bold", *("yellow" if each.rank in slow else "" for each in shown)]
    lines = _table(snapshot, shown, width).splitlines()
    rows = [Text(line, style, no_wrap=True, overflow="ellipsis") for line, style in zip(lines, styles, strict=False)]
    return Group(headline, "", *rows, *([f"and {len(ranks) - len(shown)} more"] if len(shown) < len(ranks) else []))


def _finding_lines(snapshot: Snapshot) -> list[str]:
    """Word the findings, but for slow ranks while there is a table, which shows those that are slow at present."""
    shown = [each for each in snapshot.findings if not (snapshot.ranks and each.kind == SLOW_RANK.name)]
    return [printable(f"{each.kind}: {each.summary}") for each in shown[:_MOST_FINDINGS]]


def _split_lines(snapshot: Snapshot) -> list[str]:
    return [f"time: {split(snapshot.shares, snapshot.unsure_shares)}"] if snapshot.shares else []


def _table(snapshot: Snapshot, rows: list[RankRow], width: float = math.inf) -> str:
    """Lay out the rows, without the columns that would be empty, or would push the lines beyond that width."""
    cells = [_cells(snapshot, row) for row in rows]
    optional = (*_PHASES.values(), "waiting", "gpu")
    headings = [name for name in cells[0] if name not in optional or any(each[name] != "-" for each in cells)]
    widths = {name: max(len(name), *(len(str(each[name])) for each in cells)) + 2 for name in headings}
    for name in _FIRST_TO_GO:
        if name in widths and sum(widths.values()) > width + 2:
            del widths[name]
    return table([list(widths), *([each[name] for name in widths] for each in cells)])


def _cells(snapshot: Snapshot, row: RankRow) -> dict[str, object]:
    """Return a rank's cells, by their headings."""
    slow, shares = next((each for each in snapshot.slow if each.rank == row.rank), None), row.shares or {}
    return {
        "rank": row.rank,
        "host": row.host,
        "step": "-" if row.steps is None else row.steps,
        "rate": "-" if row.steps_per_second is None else show_rate(row.steps_per_second),
        **{heading: _percent(shares.get(phase)) for phase, heading in _PHASES.items()},
        # Under NCCL, who waits is known at a standstill, and communication is not.
        "waiting": _percent(row.waiting if shares.get("communication") is None else None),
        "memory": show_size(row.memory) if row.memory else "-",
        "gpu": "-" if row.gpu_use is None else f"{row.gpu_use:.0%}, {show_size(row.gpu_memory or 0)}",
        "line": f"slow: {slow.at or row.at}" if slow else row.at or "-",
    }


def _percent(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def _headline(run: str, snapshot: Snapshot) -> str:
    stage = snapshot.stage if snapshot.stage in get_args(RunState) else f"stage {snapshot.stage}"
    parts = [plural(len(snapshot.ranks), "rank") if snapshot.stage == "train" else stage]
    if snapshot.steps:
        rate = snapshot.steps_per_second
        parts.append(f"step {snapshot.steps}" + ("" if rate is None else f" at {show_rate(rate)}"))
    elif snapshot.stage == "train":
        parts.append("no optimizer step seen")
    if snapshot.idle and snapshot.idle >= 10:
        parts.append(f"no progress for {show_duration(snapshot.idle)}")
    return f"run {run}: {', '.join(parts)}"
