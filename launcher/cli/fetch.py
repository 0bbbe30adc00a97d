"""`launch fetch`, which copies a file or a folder from every host of a run to this machine.

views/fetching.py does the copying for one host. This module runs that for all hosts at once, and tells the user what
came, what did not, and what may be incomplete.
"""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from ..archive import fetched
from ..config import parsers
from ..config.job import parse_option
from ..errors import LaunchError
from ..node.system.wording import first_few
from ..node.wire.errands import Packed
from ..text.ansi import printable
from ..text.ranges import fold
from ..text.words import plural, show_size
from ..views import catalogue
from ..views.fetching import Fetch, Stamps
from ..views.log import keep_a_copy
from ..views.run import Run
from .jobs import say

T = TypeVar("T")


def fetch(words: list[str], target: str | None) -> int:
    """Copy the path in `words`, which are [RUN] PATH, to `target`/HOST/PATH. Return the exit status."""
    if len(words) > 2:
        raise LaunchError("expected one path, as in: launch fetch [RUN] PATH [--to DIR]")
    run, path = catalogue.to_look_at(words[0] if words[1:] else None), words[-1]
    record = run.record
    if not record or record.queued:
        why = "has not started" if record else "was started by a release that did not record its hosts"
        raise LaunchError(f"run {run.title} {why}, so there is nothing to fetch from.")
    target = parse_option("to", parsers.path, target or f"fetched-{run.run_id}")
    fetched_before = fetched.read(run.run_id)
    fetches = [Fetch(record, host, path, target, fetched_before) for host in record.hosts]
    try:
        outcomes = _fetch_from_all(fetches)
    finally:
        for each in fetches:
            each.close()
        if any(each.files for each in fetches):
            fetched.write(run.run_id, fetched_before)
    hosts_without_it, failed = [], False
    for place, (each, outcome) in enumerate(zip(fetches, outcomes, strict=True)):
        if each.set_aside:
            say(f"what was in the way is kept as {first_few(each.set_aside, 3)}")
        if isinstance(outcome, LaunchError):
            say(str(outcome))
            # Hosts from `record.size` on are spares. A spare may never have run, so its error is no failure.
            failed = failed or place < record.size
        elif not outcome.found:
            hosts_without_it.append(each.host.label)
        else:
            unchanged = f", and {outcome.unchanged} already here" if outcome.unchanged else ""
            say(f"{each.host.label}: {plural(each.files, 'file')}, {show_size(each.bytes)}{unchanged}")
            for problem in outcome.unreadable:
                say(f"{each.host.label}: cannot read {problem}")
                failed = True
            if names := first_few([name or path for name in outcome.growing], 3):
                say(f"{each.host.label}: fetched as far as the job has got with them: {names}")
            if names := first_few([name or path for name in outcome.unsettled], 3):
                say(f"{each.host.label}: not fetched, since the job was still writing: {names}. Try again after that.")
                failed = True
    if not any(isinstance(outcome, Packed) and outcome.found for outcome in outcomes):
        if hosts_without_it:
            fix = "Name a file or a folder: this takes no patterns." if "*" in path else "Check the path."
            say(f"there is no {os.path.join(record.cwd, path)} on {fold(hosts_without_it)}. {fix}")
        return 1
    if hosts_without_it:
        say(f"{fold(hosts_without_it)}: no {path} there")
    for remark in _cut_file_warnings(run, os.path.normpath(os.path.join(record.cwd, path))):
        say(f"warning: {remark}")
    print(target)
    if not failed:
        with run.contact:
            keep_a_copy(run)
    return int(failed)


def _cut_file_warnings(run: Run, path: str) -> list[str]:
    """Return a warning if the job had to end while it was writing files at or below `path`.

    Nobody writes those files any more, so without a warning they would pass for complete.
    """
    with contextlib.suppress(LaunchError):  # the report is damaged
        cut = run.result.cut_files if run.has_report else []
        if files := [each for each in cut if f"{each}/".startswith(f"{path}/") or path == "."]:
            return [printable(f"the job had to end while writing {first_few(files, 4)}, which may be incomplete")]
    return []


def _fetch_from_all(fetches: list[Fetch]) -> list[Packed | LaunchError]:
    """Copy from every host, and return each one's summary or error.

    First, all hosts are asked which files they are writing. A host cannot see that another one is writing a file on a
    shared disk, so each is given the answers of all.
    """
    being_written: Stamps = {}
    errors: dict[Fetch, LaunchError] = {}
    for each, found in zip(fetches, _in_parallel(fetches, Fetch.find_writers), strict=True):
        if isinstance(found, LaunchError):
            errors[each] = found
        else:
            being_written |= found

    def bring(each: Fetch) -> Packed:
        if each in errors:
            raise errors[each]
        return each.run(being_written)

    return _in_parallel(fetches, bring)


def _in_parallel(fetches: list[Fetch], work: Callable[[Fetch], T]) -> list[T | LaunchError]:
    """Do the work for all hosts on threads, and return each result or error. A terminal shows the bytes so far."""

    def attempt(each: Fetch) -> T | LaunchError:
        try:
            return work(each)
        except LaunchError as error:
            return error

    shows_progress = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    pool = futures.ThreadPoolExecutor(16)
    try:
        running = [pool.submit(attempt, each) for each in fetches]
        while futures.wait(running, 0.5).not_done:
            if shows_progress:
                print(f"\rfetching: {show_size(sum(each.bytes for each in fetches))}\x1b[K", end="", file=sys.stderr)
        return [each.result() for each in running]
    except BaseException:
        for each in fetches:
            each.cancelled = True
        raise
    finally:
        pool.shutdown(cancel_futures=True)
        if shows_progress:
            print("\r\x1b[K", end="", file=sys.stderr)
