"""`launch top`: each rank's step, rate and line."""

from __future__ import annotations

import json
import os
import shutil
import sys
import time
from typing import get_args

from ..console.layout import table
from ..errors import LaunchError
from ..node.wire.records import load
from ..results import Progress
from ..runtime import control_socket
from ..runtime.control_socket import Snapshot
from ..text.words import plural, show_duration, show_rate, show_size
from ..views import catalogue
from ..views.run import Run
from ..views.run_state import MAY_GO_ON, RunState
from .jobs import ask

_PERIOD = 1.0
_HEADINGS = ("rank", "host", "step", "rate", "waiting", "memory", "gpu", "line")


def top(wanted: str | None, as_json: bool) -> None:
    run = catalogue.to_look_at(wanted)
    with run.contact:
        snapshot = _take(run)
        if as_json:
            print(json.dumps({"run_id": run.run_id, **vars(snapshot or _at_its_end(run))}, default=vars, indent=1))
        elif snapshot and sys.stdout.isatty() and os.environ.get("TERM") != "dumb":
            _keep_showing(run, snapshot)
        else:
            print(*_rows(run.run_id, snapshot or _at_its_end(run)), sep="\n")


def _take(run: Run) -> Snapshot | None:
    if run.state not in MAY_GO_ON:
        return None
    catalogue.check_that_it_answers(run)
    answer = ask(run, control_socket.Top())
    return load(Snapshot, answer) if answer else None


def _at_its_end(run: Run) -> Snapshot:
    if run.refresh() in MAY_GO_ON:
        raise LaunchError(f"job {run.title} is just starting or ending. Try again.")
    progress = (run.result.progress if run.has_report else None) or Progress()
    return Snapshot(run.state, progress.steps, progress.steps_per_second, None, [], progress.slow or [])


def _keep_showing(run: Run, first: Snapshot) -> None:
    """Redraw in place, so that the last picture stays on the screen."""
    snapshot: Snapshot | None = first
    drawn = 0
    try:
        while snapshot:
            width, height = shutil.get_terminal_size()
            rows = [row[: width - 1] for row in _rows(run.run_id, snapshot, most=max(height - 5, 1))]
            if not os.environ.get("NO_COLOR"):
                rows = [_painted(number, row) for number, row in enumerate(rows)]
            print(f"\x1b[{drawn}F\x1b[J" if drawn else "", "\n".join(rows), sep="", flush=True)
            drawn = len(rows)
            time.sleep(_PERIOD)
            snapshot = _take(run)
    except KeyboardInterrupt:
        print()
    else:
        print(f"launch: job {run.title} has ended", file=sys.stderr)


def _painted(number: int, row: str) -> str:
    colour = "1" if number in (0, 2) else "33" if " slow: " in row else ""
    return f"\x1b[{colour}m{row}\x1b[0m" if colour else row


def _rows(run: str, snapshot: Snapshot, most: int | None = None) -> list[str]:
    """Where not all ranks fit, the slow ones come first."""
    slow = {each.rank: each.at for each in snapshot.slow}
    ranks = snapshot.ranks
    if most and len(ranks) > most:
        ranks = sorted(ranks, key=lambda each: each.rank not in slow)[:most]
    cells = [
        (
            each.rank,
            each.host,
            "-" if each.steps is None else each.steps,
            "-" if each.steps_per_second is None else show_rate(each.steps_per_second),
            "-" if each.waiting is None else f"{each.waiting:.0%}",
            show_size(each.memory) if each.memory else "-",
            "-" if each.gpu_use is None else f"{each.gpu_use:.0%}, {show_size(each.gpu_memory or 0)}",
            f"slow: {slow[each.rank] or each.at}" if each.rank in slow else each.at or "-",
        )
        for each in ranks
    ]
    more = [f"and {len(snapshot.ranks) - len(ranks)} more"] if len(ranks) < len(snapshot.ranks) else []
    if not ranks:
        return [_headline(run, snapshot)]
    return [_headline(run, snapshot), "", *table([_HEADINGS, *cells]).splitlines(), *more]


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
