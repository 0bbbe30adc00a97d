"""`launch profile`, which has a running job trace a few steps with torch's profiler, and brings back the traces.

They come through the job's own links, by way of its launcher's control socket, so it takes no login to the hosts.
"""

from __future__ import annotations

import base64
import contextlib
import os
import time
import zlib

from ..config import parsers
from ..config.job import parse_option
from ..diagnosis.stacks import name_ranks
from ..errors import LaunchError
from ..node.wire.from_agent import ProfilePiece
from ..node.wire.records import Word, load
from ..runtime import control_socket
from ..runtime.control_socket import Snapshot
from ..text.ranges import fold_numbers
from ..text.words import plural
from ..views import catalogue
from ..views.run import Run
from .jobs import ask, say

MOST_STEPS = 100
_POLL_PERIOD, _REMINDER_PERIOD = 0.3, 30.0


def profile(wanted: str | None, steps: int, ranks: list[int], target: str | None) -> int:
    """Trace `steps` steps of these ranks, or of all, into the folder `target`. Return the exit status."""
    run = catalogue.to_steer(wanted)
    folder = parse_option("to", parsers.path, target or f"profile-{run.run_id}")
    with run.contact:
        _check_that_it_trains(run, ranks)
        _make_folder(folder)
        name = Word(os.urandom(4).hex())
        asked = _pieces(run, control_socket.StartProfile(name, steps, ranks))
        say(f"tracing {plural(steps, 'step')} of {name_ranks(each.rank for each in asked)}")
        failures: dict[str, list[int]] = {}
        for each in asked:
            if error := each.error or _bring(run, name, each.rank, folder):
                failures.setdefault(error, []).append(each.rank)
    for error, failed in failures.items():
        say(f"no trace of {name_ranks(failed)}: {error}")
    if len(asked) > sum(map(len, failures.values())):
        say("open a trace in ui.perfetto.dev or chrome://tracing")
    else:
        with contextlib.suppress(OSError):
            os.rmdir(folder)  # if it is empty
    return int(bool(failures))


def _check_that_it_trains(run: Run, ranks: list[int]) -> None:
    if not (answer := ask(run, control_socket.Top())):
        raise LaunchError(f"job {run.title} has ended.")
    snapshot = load(Snapshot, answer)
    running = [row.rank for row in snapshot.ranks]
    if not running:
        raise LaunchError(f"job {run.title} is starting or ending, and has no running rank. See launch top.")
    if missing := sorted(set(ranks) - set(running)):
        raise LaunchError(f"job {run.title} has no running {name_ranks(missing)}. It has {fold_numbers(running)}.")
    if not any(row.steps for row in snapshot.ranks):
        raise LaunchError(
            f"job {run.title} has taken no optimizer step that launch has seen, and a trace goes by those."
            " Wait until launch top shows one. It never will under --no-watch or --no-python."
        )


def _make_folder(folder: str) -> None:
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise LaunchError(f"--to: cannot create the folder {folder}: {error.strerror}. Name another.") from None


def _pieces(run: Run, request: control_socket.StartProfile | control_socket.ReadProfile) -> list[ProfilePiece]:
    if not (answer := ask(run, request)):
        raise LaunchError(f"job {run.title} ended before its traces were here, or a host of it does not answer.")
    return [load(ProfilePiece, each) for each in answer]


def _bring(run: Run, name: Word, rank: int, folder: str) -> str:
    """Wait for a rank's trace, copy it into the folder, and print its path. Return why that failed, if it did."""
    reminded_at = time.monotonic()
    while (piece := _pieces(run, control_socket.ReadProfile(name, rank, 0))[0]).size is None:
        if piece.error:
            return piece.error
        if time.monotonic() > reminded_at + _REMINDER_PERIOD:
            reminded_at = time.monotonic()
            say(f"still waiting for the steps of rank {rank}. Ctrl-C gives up, and the job goes on")
        time.sleep(_POLL_PERIOD)
    path = _free_path(folder, rank)
    try:
        with open(draft := f"{path}.{name}.tmp", "wb") as file:
            while piece.size is not None:
                file.write(zlib.decompress(base64.b64decode(piece.data)))
                if file.tell() >= piece.size:
                    break
                piece = _pieces(run, control_socket.ReadProfile(name, rank, file.tell()))[0]
        if piece.size is None:
            return piece.error or "its file has gone from the host"
        os.rename(draft, path)
    except OSError as error:
        raise LaunchError(f"cannot write {path}: {error.strerror}. Name another folder with --to.") from None
    finally:
        with contextlib.suppress(OSError):
            os.unlink(draft)
    print(path, flush=True)
    return ""


def _free_path(folder: str, rank: int) -> str:
    """Return a path for a trace that replaces no earlier one."""
    path, count = os.path.join(folder, f"rank-{rank}.json"), 1
    while os.path.lexists(path):
        count += 1
        path = os.path.join(folder, f"rank-{rank}.{count}.json")
    return path
