"""Lists this user's runs, and finds the one that a command means by a name, a job id or a part of a run's id.

Each run has a folder (archive/store.py), with a record from its start and a report from its end. There may be tens of
thousands, so a record is parsed only if its run can be the one that is looked for.
"""

from __future__ import annotations

import json
import os
import sys
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor

from ..archive import store
from ..archive.record import RunRecord
from ..errors import LaunchError
from ..node.errands.run_files import RECORD, REPORT
from ..node.system.wording import first_few
from ..text.words import suggest
from .contact import led_here
from .run import Run
from .run_state import MAY_GO_ON

_ID_TIME_LENGTH, _ID_RANDOM_LENGTH = len("1231-2359"), 4  # an id is a date and time, and then random characters
_RECENT_CANDIDATES = 50


def _opened(run_ids: Iterable[str]) -> list[Run]:
    """Read the records of these runs, and list the runs, newest first. No host is asked yet."""
    runs = []
    for run_id in run_ids:
        try:
            runs.append(Run(run_id))
        except LaunchError as error:
            print(f"launch: warning: {error}", file=sys.stderr)
    return sorted(runs, key=lambda run: run.started, reverse=True)


def _all_ids() -> set[str]:
    """Return the ids of the runs that have a record, a report, or a launcher on this machine."""
    stored = store.run_ids()
    without_a_record = store.lacking(RECORD, stored)
    return set(stored).difference(store.lacking(REPORT, without_a_record)).union(led_here())


def known() -> list[Run]:
    """List all runs, newest first."""
    return _opened(_all_ids())


def recent(count: int) -> list[Run]:
    """List the latest `count` runs, and those whose launcher is on this machine.

    They are picked by the time of their record's file, which is written as a run starts, and seldom again.
    """
    stored = store.run_ids()
    times = store.times_of(RECORD, stored)
    times |= store.times_of(REPORT, set(stored) - times.keys())
    return _opened({*sorted(times, key=times.__getitem__)[-count:], *led_here()})


def without_an_end() -> list[Run]:
    """List the runs that are not known to have ended. No host is asked."""
    run_ids = store.lacking(store.OVER, store.lacking(REPORT, store.run_ids()))
    return _opened({*store.times_of(RECORD, run_ids), *store.lacking(REPORT, led_here())})


def going_on(runs: Sequence[Run]) -> list[Run]:
    """Keep the runs that may still go on. Where that takes asking their hosts, those are asked in parallel."""

    def may_go_on(run: Run) -> bool:
        state = run.state
        run.contact.close()
        return state in MAY_GO_ON

    unfinished = [run for run in runs if not run.has_report]
    with ThreadPoolExecutor(16) as pool:
        return [run for run, goes_on in zip(unfinished, pool.map(may_go_on, unfinished), strict=True) if goes_on]


def last_to_end() -> Run | None:
    """Return the run that ended last. A run that was killed counts too, by its last sign of life."""
    going_on(unreported := without_an_end())  # this also copies the reports of detached jobs here
    stored = store.run_ids()
    times = store.times_of(REPORT, stored)
    killed = {run.run_id for run in unreported if run.state == "unfinished"}
    killed |= store.times_of(store.OVER, set(stored) - times.keys()).keys()
    times |= {run_id: store.last_written(run_id) for run_id in killed - times.keys()}
    return Run(max(times, key=times.__getitem__)) if times else None


def _names(record: RunRecord) -> tuple[str | None, ...]:
    number = record.job_id and record.job_id.partition(".")[0]  # people leave the server out of PBS's 1234.server
    return record.name, record.job_id, number, record.task_id, record.array_id


def _called(wanted: str) -> list[Run]:
    """List the runs that have that name or job id."""
    quoted = json.dumps(wanted).encode()
    # Search the records' text before parsing any. An array's id also begins those of its tasks, as in "1234_7".
    found = store.holding(RECORD, quoted, *([quoted[:-1] + b"_", quoted[:-1] + b"."] if wanted.isdigit() else []))
    return [run for run in _opened(found) if run.record and wanted in _names(run.record)]


def named(wanted: str) -> tuple[list[Run], bool]:
    """Return the runs that a word can mean, and whether it is a name or a job id that they share."""
    if wanted in (run_ids := {*store.run_ids(), *led_here()}) and (exact := _real(_opened([wanted]))):
        return exact, False
    if wanted and (shared := _called(wanted)):
        return shared, True
    begins = {each for each in run_ids if len(wanted) >= _ID_TIME_LENGTH and each.startswith(wanted)}
    ends = {each for each in run_ids if len(wanted) >= _ID_RANDOM_LENGTH and each.endswith(wanted)}
    return _real(_opened(begins | ends)), False


def _real(runs: list[Run]) -> list[Run]:
    """Drop the runs of which there is nothing but a folder."""
    return [run for run in runs if run.record or run.has_report or run.run_id in led_here()]


def _no_such_run(wanted: str) -> LaunchError:
    alive = going_on(without_an_end())
    if not wanted or any(each.startswith(wanted) or each.endswith(wanted) for each in store.run_ids()):
        hint = " Of an id, give its date and time, or its last four characters."
    else:
        hint = suggest(wanted, filter(None, (run.name for run in recent(200))))
    listed = f" Running now: {_titles(alive)}." if alive else " See launch ps -a."
    return LaunchError(f"there is no run called {wanted or repr(wanted)}.{hint}{listed}")


def _begun(runs: Sequence[Run]) -> list[Run]:
    """Drop the placeholders of requeued jobs that have not started again, unless there is nothing else.

    Until such a job starts again, its last run is the one with something to show.
    """
    return [run for run in runs if not run.is_unclaimed] or list(runs)


def tasks_of(array: str) -> list[Run]:
    """List the runs of an array's tasks, newest first: a requeued one's latest, and none of those that wait."""
    latest: dict[str | None, Run] = {}
    for run in _begun(_called(array)):
        if run.record and run.record.array_id == array:
            latest.setdefault(run.record.task_id, run)
    return list(latest.values())


def earlier_runs(run: Run) -> list[Run]:
    """List the runs that its batch job has had before it was requeued, oldest first."""
    others = _called(run.record.own_job_id) if run.record and run.record.own_job_id else []
    chain = [run]
    while before := next((each for each in others if each not in chain and _leads_to(each, chain[0])), None):
        chain.insert(0, before)
    return chain[:-1]


def _leads_to(earlier: Run, later: Run) -> bool:
    """Tell whether `later` is the run that a requeued job had after `earlier`.

    A run that was killed, as with its node, has not named the next, so then the two are matched by job and script.
    """
    assert earlier.record and later.record
    if earlier.record.next_run:
        return earlier.record.next_run == later.run_id
    is_alike = (earlier.record.own_job_id, earlier.record.program) == (later.record.own_job_id, later.record.program)
    return is_alike and earlier.record.requeues < later.record.requeues and earlier.started < later.started


def reported_end(job_id: str) -> tuple[float, int] | None:
    """Return when a batch job's run ended and its exit status, or None if it has none, or a report is missing.

    One run may have launched another in the same job, so the one that ended last counts.
    """
    runs = [run for run in _called(job_id) if run.record and run.record.own_job_id == job_id]
    if not runs or not all(run.has_report for run in runs):
        return None
    return max((os.path.getmtime(run.report_path), run.result.exit_code) for run in runs)


def to_look_at(wanted: str | None) -> Run:
    """Return the run for a command that only looks at it, and say which that is if several fit."""
    run, why = choose(wanted)
    if why:
        print(f"launch: run {run.title}, {why}", file=sys.stderr)
    return run


def choose(wanted: str | None) -> tuple[Run, str]:
    """Return the run that `wanted` means, and the reason if there was a choice.

    Where several runs fit, take the only one that is running, else the latest.
    """
    runs, may_choose = (recent(_RECENT_CANDIDATES), True) if wanted is None else named(wanted)
    if not runs:
        if wanted is None:
            raise LaunchError("no job of yours is running, and none has run from this machine.")
        raise _no_such_run(wanted)
    runs = _begun(runs)
    if wanted and len(runs) == 1:
        return runs[0], ""
    running = [run for run in going_on(runs if wanted else without_an_end()) if run.state == "running"]
    if len(running) != 1 and not may_choose:
        raise LaunchError(f"{wanted} fits several runs. Name one: {_titles(runs)}.")
    return (running[0], "the only one that is running") if len(running) == 1 else (runs[0], "the latest")


def to_steer(wanted: str | None, has_to_answer: bool = True) -> Run:
    """Return the run for a command that acts on it, such as `launch stop`. This never guesses between jobs."""
    runs = without_an_end() if wanted is None else named(wanted)[0]
    if wanted is not None and not runs:
        raise _no_such_run(wanted)
    if len(runs) == 1:
        runs = list(runs[0].through_requeues())[-1:]
    alive = going_on(runs)
    # A batch job may have a run under way and another that is still queued. The queued one is no second choice.
    busy = {run.record.own_job_id for run in alive if run.record and not run.record.queued}
    alive = [run for run in alive if not (run.record and run.record.queued and run.record.own_job_id in busy)]
    if not alive:
        called, ended = (f" called {wanted}", f" Run {runs[0].title} has ended.") if wanted else ("", "")
        raise LaunchError(f"no job of yours{called} is running from this machine.{ended} See launch ps.")
    if alive[1:]:
        are = "may be" if any(run.state == "unreachable" for run in alive) else "are"
        called = f" called {wanted}" if wanted else ""
        raise LaunchError(f"several jobs{called} {are} running. Name one by its id: {_titles(alive)}.")
    if has_to_answer:
        check_that_it_answers(alive[0])
    return alive[0]


def check_that_it_answers(run: Run) -> None:
    """Raise a LaunchError if the run's host is out of reach, or its launcher is suspended."""
    if run.state == "unreachable":
        raise LaunchError(f"job {run.title} may still be running, but {run.trouble} {run.how_to_forget}")
    if run.status and run.status.stage == "suspended":
        raise LaunchError(f"the launcher of job {run.title} is suspended. Resume it with fg.")


def _titles(runs: Sequence[Run]) -> str:
    return first_few([run.title for run in runs], 10)
