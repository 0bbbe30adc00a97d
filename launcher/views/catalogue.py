"""All of this user's runs, and which of them a command means."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from ..errors import LaunchError
from ..node.errands.run_files import RECORD, run_path
from ..runs import store
from ..runs.record import RunRecord
from ..text.words import first_few, suggest
from .contact import led_here
from .run import MAY_GO_ON, Run


def known() -> list[Run]:
    """List them, newest first. No host is asked yet."""
    stored = (each for each in store.run_ids() if _has_files(each))
    runs = []
    for run_id in {*stored, *led_here()}:
        try:
            runs.append(Run(run_id))
        except LaunchError as error:
            print(f"launch: warning: {error}", file=sys.stderr)
    return sorted(runs, key=lambda run: run.started, reverse=True)


def _has_files(run_id: str) -> bool:
    return os.path.exists(run_path(run_id, RECORD)) or os.path.exists(store.report_path(run_id))


def going_on(runs: Sequence[Run]) -> list[Run]:
    """Keep those that may still go on. Their leads are asked side by side."""

    def may_go_on(run: Run) -> bool:
        state = run.state
        run.contact.close()
        return state in MAY_GO_ON

    unfinished = [run for run in runs if not run.has_report]
    with ThreadPoolExecutor(16) as pool:
        return [run for run, goes_on in zip(unfinished, pool.map(may_go_on, unfinished), strict=True) if goes_on]


def _names(record: RunRecord) -> tuple[str | None, ...]:
    """A task of an array also goes by the array's id."""
    return record.name, record.slurm_job, record.slurm_task, record.slurm_task and record.slurm_task.partition("_")[0]


def named(wanted: str, runs: Sequence[Run]) -> tuple[list[Run], bool]:
    """Return the runs that a word can mean, and whether it is a name or a Slurm job that they share."""
    if exact := [run for run in runs if run.run_id == wanted]:
        return exact, False
    if shared := [run for run in runs if run.record and wanted in _names(run.record)]:
        return shared, True
    return [run for run in runs if run.run_id.startswith(wanted) or run.run_id.endswith(wanted)], False


def _begun(runs: Sequence[Run]) -> list[Run]:
    """Until a requeued job starts again, its last run is the one with something to show."""
    return [run for run in runs if not run.is_unclaimed] or list(runs)


def tasks_of(array: str, runs: Sequence[Run]) -> list[Run]:
    """List the runs of a Slurm array's tasks, newest first: a requeued one's latest, and none of those that wait."""
    latest: dict[str, Run] = {}
    for run in _begun(runs):
        if run.record and (task := run.record.slurm_task) and task.partition("_")[0] == array:
            latest.setdefault(task, run)
    return list(latest.values())


def reported_status(slurm_job: str) -> int | None:
    """Return the exit status of the run of a Slurm job that ended last: one may have launched another."""
    runs = [run for run in known() if run.record and run.record.slurm_job == slurm_job]
    if not runs or not all(run.has_report for run in runs):
        return None
    return max(runs, key=lambda run: os.path.getmtime(run.report_path)).result.exit_code


def to_look_at(wanted: str | None) -> Run:
    """Where several fit, take the only one that runs, else the latest, and say which."""
    everything = known()
    runs, may_choose = named(wanted, everything) if wanted else (everything, True)
    if not runs:
        if not wanted:
            raise LaunchError("no job of yours is running, and none has run from this machine.")
        hint = suggest(wanted, filter(None, (run.name for run in everything))) or " See launch ps -a."
        raise LaunchError(f"there is no run called {wanted}.{hint}")
    runs = _begun(runs)
    if wanted and len(runs) == 1:
        return runs[0]
    running = [run for run in going_on(runs) if run.state == "running"]
    if len(running) != 1 and not may_choose:
        raise LaunchError(f"{wanted} fits several runs. Name one: {_titles(runs)}.")
    run, why = (running[0], "the only one that is running") if len(running) == 1 else (runs[0], "the latest")
    print(f"launch: run {run.title}, {why}", file=sys.stderr)
    return run


def to_steer(wanted: str | None, has_to_answer: bool = True) -> Run:
    """Never guess between jobs."""
    everything = known()
    runs = named(wanted, everything)[0] if wanted else everything
    if len(runs) == 1:
        runs = list(runs[0].through_requeues())[-1:]
    alive = going_on(runs)
    # A job's next run is no choice beside an earlier command of the same batch script.
    busy = {run.record.slurm_id for run in alive if run.record and not run.record.queued}
    alive = [run for run in alive if not (run.record and run.record.queued and run.record.slurm_id in busy)]
    if not alive:
        called = f" called {wanted}" if wanted else ""
        ended = f" Run {runs[0].title} has ended." if wanted and runs else ""
        raise LaunchError(f"no job of yours{called} is running from this machine.{ended} See launch ps.")
    if alive[1:]:
        are = "may be" if any(run.state == "unreachable" for run in alive) else "are"
        raise LaunchError(f"several jobs {are} running. Name one: {_titles(alive)}.")
    if has_to_answer:
        check_that_it_answers(alive[0])
    return alive[0]


def check_that_it_answers(run: Run) -> None:
    if run.state == "unreachable":
        raise LaunchError(f"job {run.title} may still be running, but {run.trouble} {run.how_to_forget}")
    if run.status and run.status.stage == "suspended":
        raise LaunchError(f"the launcher of job {run.title} is suspended. Resume it with fg.")


def _titles(runs: Sequence[Run]) -> str:
    return first_few([run.title for run in runs], 10)
