"""`launch ps`, `launch stacks` and `launch stop`."""

from __future__ import annotations

import sys
from typing import Any

from ..console.layout import printable, table
from ..diagnosis import stacks as diagnosis
from ..errors import LaunchError
from ..node.system.private_dir import NodeError
from ..node.wire.frames import Message
from ..runtime import control_socket
from ..text.words import show_duration


def _running() -> dict[str, Message]:
    try:
        return control_socket.running()
    except NodeError as error:
        raise LaunchError(str(error)) from None


def _ask(wanted: str | None, request: str, timeout: float | None) -> tuple[str, Any]:
    jobs = _running()
    matches = [run for run in jobs if not wanted or run.endswith(wanted) or run.startswith(wanted)]
    if not matches:
        raise LaunchError(f"no job of yours{f' called {wanted}' if wanted else ''} was started here. See launch ps.")
    if matches[1:]:
        raise LaunchError(f"several jobs are running. Name one: {', '.join(matches)}.")
    if jobs[matches[0]]["stage"] == "suspended":
        raise LaunchError(f"the launcher of job {matches[0]} is suspended. Resume it with fg.")
    try:
        return matches[0], control_socket.ask(matches[0], request, timeout)
    except TimeoutError:
        raise LaunchError(f"job {matches[0]} did not answer. Try again.") from None
    except OSError:
        return matches[0], None  # it has just ended


def ps() -> None:
    rows: list[tuple[object, ...]] = [("run", "pid", "stage", "age", "ranks", "hosts", "command")]
    for run, job in _running().items():
        age = show_duration(round(job["age"])) if "age" in job else "-"
        command = job.get("command", "-").encode(errors="backslashreplace").decode().replace("\n", " ")[:80]
        rows.append(
            (run, job.get("pid", "-"), job["stage"], age, job.get("ranks") or "-", job.get("hosts", "-"), command)
        )
    if rows[1:]:
        print(table(rows), end="")
    else:
        print("launch: no job of yours is running from this machine", file=sys.stderr)


def stacks(wanted: str | None) -> None:
    run, dumps = _ask(wanted, "stacks", 30)
    seen = {dump["rank"]: diagnosis.from_dump(dump) for dump in dumps or () if dump["rank"] >= 0}
    if not seen:
        print(f"launch: job {run} has no running rank", file=sys.stderr)
    for ranks, stack in diagnosis.group(seen):
        print(
            printable(
                f"{diagnosis.name_ranks(ranks)} {stack.describe(len(ranks) > 1)}\n{diagnosis.as_traceback(stack)}\n"
            )
        )


def stop(wanted: str | None) -> None:
    print(f"launch: job {_ask(wanted, 'stop', None)[0]} has stopped", file=sys.stderr)
