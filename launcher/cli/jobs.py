"""`launch ps`, and the commands that steer a running job: `stacks`, `signal` and `stop`."""

from __future__ import annotations

import datetime
import json
import signal as signals
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..config import parsers
from ..console.layout import table
from ..diagnosis import stacks as diagnosis
from ..diagnosis.frames import as_traceback
from ..diagnosis.kinds import INTERRUPTED
from ..errors import LaunchError
from ..links.visit import Unreachable
from ..node.wire.evidence import RankStack
from ..node.wire.records import load
from ..runs import store
from ..runs.record import timestamp
from ..runtime import control_socket
from ..schedulers.slurm import follow
from ..text.ansi import printable
from ..text.ranges import fold, fold_numbers
from ..text.words import plural, show_duration, signal_name
from ..views import catalogue
from ..views.run import MAY_GO_ON, Run

_MOST_ROWS = 1000
_MEANT_TO_END = {signals.SIGTERM, signals.SIGKILL, signals.SIGINT, signals.SIGQUIT, signals.SIGABRT, signals.SIGHUP}


def say(text: str) -> None:
    print(f"launch: {printable(text)}", file=sys.stderr, flush=True)


def ps(everything: bool, as_json: bool) -> None:
    runs = catalogue.known() if everything and as_json else catalogue.without_an_end()
    alive = catalogue.going_on(runs)
    if everything and not as_json:
        by_id = {run.run_id: run for run in (*catalogue.recent(_MOST_ROWS), *alive)}
        runs = sorted(by_id.values(), key=lambda run: run.started, reverse=True)
    # A socket that a killed launcher of an early release left is no run.
    runs = [run for run in runs if run.record or run.has_report or run in alive] if everything else alive
    entries = [_entry(run) for run in runs]
    if as_json:
        print(json.dumps(entries, indent=1))
    elif runs:
        named = ("name",) if any(run.name for run in runs) else ()
        heading = "run", *named, "pid", "state" if everything else "stage", "age", "ranks", "hosts", "command"
        rows = (_row(run, entry, everything) for run, entry in zip(runs, entries, strict=True))
        print(table([heading, *([row[column] or "-" for column in heading] for row in rows)]), end="")
    else:
        past = "" if everything else ". launch ps -a lists past ones"
        say(f"no job of yours {'has run' if everything else 'is running'} from this machine{past}")
    if everything and not as_json and len(runs) >= _MOST_ROWS:
        say(f"these are the latest {_MOST_ROWS:,} runs. With --json, all are listed")
    for run in alive:
        if run.state == "unreachable" and not as_json:
            say(f"run {run.title}: {run.trouble} {run.how_to_forget}")


def _entry(run: Run) -> dict[str, Any]:
    record, status = run.record, run.status if run.state == "running" else None
    result = run.result if run.state in ("succeeded", "failed") else None
    planned = (host.label for host in record.hosts[: record.size]) if record else ()
    used = dict.fromkeys(rank.host for rank in result.ranks) if result else {}
    return {
        "run_id": run.run_id,
        "name": run.name,
        "state": run.state,
        "stage": status and status.stage,
        "command": record.command if record else status.command if status else "",
        "cwd": record and record.cwd,
        "commit": (result and result.commit) or (record and record.commit),
        "started": timestamp(record.started) if record else None,
        "ended": result and result.ended,
        "hosts": (status and status.hosts) or fold(used or planned),
        "ranks": (status.ranks if status else len(result.ranks) if result else 0) or None,
        "lead": record and record.lead and record.lead.label,
        "pid": status.pid if status and not (record and record.lead) else None,
        "slurm_job": record and record.slurm_job,
        "exit_code": result and result.exit_code,
        "summary": result and result.verdict and result.verdict.summary,
    }


def _row(run: Run, entry: dict[str, Any], everything: bool) -> dict[str, Any]:
    age = run.status.age if run.status and not run.record else (time.time() - run.started)
    script = run.record.script if run.record else entry["command"]
    return {
        **entry,
        "run": run.run_id,
        "stage": entry["stage"] or run.state,
        "state": _show_state(run),
        "age": None if age is None else _show_age(max(age, 0)),
        "command": script.encode(errors="backslashreplace").decode().replace("\n", " ")[:80],
    }


def _show_state(run: Run) -> str:
    if run.state != "failed" or not (run.result and run.result.verdict):
        return run.state
    word = "requeued" if run.was_requeued else "stopped" if run.result.verdict.kind == INTERRUPTED.name else "failed"
    return f"{word} ({run.result.exit_code})"


def _show_age(seconds: float) -> str:
    days = datetime.timedelta(seconds=seconds).days
    return plural(days, "day") if days > 1 else show_duration(round(seconds))


def ask(run: Run, request: control_socket.Request) -> Any:
    """Return the answer, or None if the job has just ended."""
    if run.state == "queued":
        raise LaunchError(f"job {run.title} is still in Slurm's queue.")
    try:
        return run.contact.ask(request, timeout=30)
    except TimeoutError:
        raise LaunchError(f"job {run.title} did not answer. Try again.") from None
    except Unreachable:
        if run.refresh() in MAY_GO_ON:
            raise
        return None


def stacks(wanted: str | None) -> None:
    run = catalogue.to_steer(wanted)
    with run.contact:
        dumps = [load(RankStack, each) for each in ask(run, control_socket.Stacks()) or ()]
    seen = {dump.rank: diagnosis.from_dump(dump) for dump in dumps if dump.rank >= 0}
    if not seen:
        say(f"job {run.title} has no running rank")
    for ranks, stack in diagnosis.group(seen):
        heading = f"{diagnosis.name_ranks(ranks)} {stack.describe(len(ranks) > 1)}"
        print(printable(f"{heading}\n{as_traceback(stack.frames)}\n"))


def signal(words: list[str]) -> None:
    if len(words) > 2:
        raise LaunchError("expected one run and one signal, as in: launch signal [RUN] USR1")
    try:
        number = parsers.signal_number(words[-1])
    except ValueError as error:
        raise LaunchError(f"{words[-1]!r}: expected {error}. Usage: launch signal [RUN] SIGNAL") from None
    run = catalogue.to_steer(words[0] if words[1:] else None)
    with run.contact:
        answer = ask(run, control_socket.Signal(number, may_kill=number in _MEANT_TO_END))
    if not answer:
        raise LaunchError(f"job {run.title} has ended.")
    done, name = load(control_socket.Signalled, answer), signal_name(number)
    if done.stage != "train":
        raise LaunchError(f"job {run.title} has no running rank: its stage is {done.stage}. Nothing was sent.")
    if not done.is_led_here:
        raise LaunchError(f"job {run.title} is led by its first node. Send the signal there.")
    if done.spared and not done.ranks:
        raise LaunchError(
            f"no rank of job {run.title} has a handler for {name}, so it would kill them, and nothing was sent."
            " Install one with signal.signal(), or end the job with launch stop."
        )
    rest = f"rank{'s' if done.spared[1:] else ''} {fold_numbers(done.spared)}"
    spared = f", but not to {rest}, which it would have killed for want of a handler" if done.spared else ""
    say(f"sent {name} to {plural(done.ranks, 'rank')} of job {run.title}{spared}")


def stop(wanted: str | None, everything: bool, forget: bool) -> None:
    if everything and wanted is not None:
        raise LaunchError("--all stops every job. Give either that or a run.")
    if wanted and _is_in_an_array(wanted):
        runs = _cancel_tasks(wanted)
    else:
        runs = (
            catalogue.going_on(catalogue.without_an_end()) if everything else [catalogue.to_steer(wanted, not forget)]
        )
    if everything and not runs:
        say("no job of yours is running from this machine")

    def attempt(run: Run) -> str:
        if forget and run.state == "unreachable":
            run.note_that_it_is_over(store.UNRECORDED)
            say(f"job {run.title} could not be reached, and counts as ended from now on")
            return ""
        try:
            _stop(run)
        except LaunchError as error:
            return str(error)
        say(f"job {run.title} has stopped")
        return ""

    with ThreadPoolExecutor(16) as pool:
        errors = list(filter(None, pool.map(attempt, runs) if everything else map(attempt, runs)))
    if errors:
        raise LaunchError("\nlaunch: ".join(errors))


def _is_in_an_array(wanted: str) -> bool:
    array, underscore, index = wanted.partition("_")
    if not array.isdigit() or (underscore and not index.isdigit()):
        return False
    records = [run.record for run in catalogue.named(array)[0] if run.record]
    return any(each.slurm_array == array or (index and each.queued and each.slurm_job == array) for each in records)


def _cancel_tasks(wanted: str) -> list[Run]:
    """Those that wait have no run yet, and would start as soon as the others stop. Return those that do run."""

    def running() -> list[Run]:
        return catalogue.going_on(catalogue.named(wanted)[0])

    if "_" not in wanted:
        _cancel(wanted, "--state=PENDING")
        say(f"no task of job {wanted} waits in Slurm's queue any more")
    elif not running():
        _cancel(wanted)  # with --state, Slurm 22.05 would cancel its siblings too
        say(f"job {wanted} is no longer in Slurm's queue")
    return running()


def _stop(run: Run) -> None:
    """Return once it is gone."""
    catalogue.check_that_it_answers(run)
    if run.record and run.record.queued:
        _cancel(run.record.slurm_id)
    with run.contact:
        while run.state in MAY_GO_ON:
            try:
                run.contact.ask(control_socket.Stop(), timeout=20)  # its socket closes when all is over
            except TimeoutError:
                continue
            except Unreachable:
                if run.refresh() in MAY_GO_ON and not _see_out_if_slurm_is_ending_it(run):
                    raise
            if run.refresh() in MAY_GO_ON:
                time.sleep(0.2)
    if following := run.next_run():
        _stop(following)


def _see_out_if_slurm_is_ending_it(run: Run) -> bool:
    """No step reaches such a job any more, and it may be on its way back into the queue."""
    job_id = run.record.slurm_id if run.record else ""
    if not job_id or (follow.describe(job_id) or {}).get("JobState") != "COMPLETING":
        return False
    _cancel(job_id)
    while run.refresh() in MAY_GO_ON:
        time.sleep(0.2)
    return True


def _cancel(job_id: str, *options: str) -> None:
    try:
        subprocess.run(["scancel", "--quiet", *options, "--", job_id], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise LaunchError(f"scancel {job_id} failed: {getattr(error, 'stderr', '').strip() or error}") from None
