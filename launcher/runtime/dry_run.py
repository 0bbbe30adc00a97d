"""`--dry-run`: printing what a job would do, without contacting a host.

It shows the ranks of each host, the command, what would be synced and prepared, the variables that would be set or
forwarded, and where each option came from.
"""

from __future__ import annotations

import os
import shlex
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator

from ..archive import store
from ..config import forwarding
from ..config.hosts.hostfile import Host
from ..config.hosts.selection import is_this_machine
from ..config.job import Job, working_folder
from ..config.plan import Plan, planned_ranks
from ..console.tables import table
from ..errors import LaunchError
from ..node.system.wording import first_few
from ..results import RankResult, Result
from ..sync.snapshot import Snapshot
from ..text.ansi import printable
from ..text.ranges import fold, fold_numbers
from ..text.words import plural, show_size
from .planning import make_plan
from .run_keeper import check_report_path
from .warnings import warnings_for

_MOST_ROWS = 1024


def dry_run(job: Job) -> Result:
    """Print the job's plan, write --report if that is given, and return a result with the planned ranks."""
    plan, report = make_plan(job), check_report_path(job)
    hosts = plan.hosts[: plan.size]
    ranks: list[RankResult] = []
    rows: list[tuple[str, ...]] = [("host", "ranks", "")]
    for host in hosts:
        count = planned_ranks(job, host)
        own = range(len(ranks), len(ranks) + (count or 1))
        ranks += (RankResult(rank, host.label) for rank in own)
        rows.append((host.label, f"{own[0]}-{own[-1]}" if own[1:] else str(own[0]), _remarks(host, count)))
    lines = [f"{plural(len(ranks), 'rank')} on {plural(len(hosts), 'host')}", "", _table_of(rows), *_details(job, plan)]
    sys.stderr.writelines(f"launch: {notice.text}\n" for notice in warnings_for(job, plan))
    print("\n".join(lines).encode(errors="backslashreplace").decode(), flush=True)
    result = Result(store.new_run_id(), ranks=ranks, report=report)
    try:
        if report:
            store.write_report(report, result)
    except OSError as error:
        raise LaunchError(f"cannot write the report {report}: {error.strerror}.") from None
    return result


def _table_of(hosts: list[tuple[str, ...]]) -> str:
    more = len(hosts) - 1 - _MOST_ROWS
    return table(hosts[: 1 + _MOST_ROWS]) + (f"and {more:,} more, which --report lists\n" if more > 0 else "")


def _remarks(host: Host, count: int | None) -> str:
    remarks = []
    if host.user:
        remarks.append(f"as {host.user}")
    if host.port:
        remarks.append(f"port {host.port}")
    if host.devices:
        remarks.append(f"slots {fold_numbers(host.devices)}")
    if count is None:
        remarks.append("slots unknown: one is planned, and it will get one per GPU")
    return ", ".join(remarks)


def _command(job: Job) -> str:
    words = [] if job.no_python else [job.interpreter, "-u"]
    if job.module:
        words.append("-m")
    words.append(job.title)
    if job.local_rank_arg:
        words.append("--local_rank=N")
    if isinstance(job.target, str):
        words += job.args
    return shlex.join(words)


def _what_syncs(job: Job) -> str:
    """Sum up the files that --sync would send, by their top folders."""
    files = [item for item in Snapshot(working_folder(), job.cwd, job.env_file).items if item.kind != "folder"]
    counts = Counter("".join(item.path.partition("/")[:2]) for item in files)
    names = [f"{name} ({count})" if name.endswith("/") else name for name, count in counts.items()]
    total = f"{plural(len(files), 'file')}, {show_size(sum(item.size for item in files))}"
    return printable(f"{total}: {', '.join(names[:60])}{', ...' if names[60:] else ''}")


def _details(job: Job, plan: Plan) -> Iterator[str]:
    """Yield the lines that follow the table of hosts."""
    is_remote = not (plan.rendezvous or plan.on_this_machine or all(is_this_machine(host.name) for host in plan.hosts))
    reached_by = "starting this on each node" if plan.rendezvous else plan.reached_by or ("ssh" if is_remote else "")
    details = {
        "command": _command(job) if job.trains else "",
        "folder": job.cwd,
        "sync": _what_syncs(job) if job.syncs else "",
        "setup": job.setup,
        "prepare": job.prepare and (shlex.join(job.prepare) if isinstance(job.prepare, tuple) else "a function"),
        "  into": job.prepare and job.prepare_dir,
        "  from": printable(first_few(job.prepare_input, 40)),
        "spares": fold(host.label for host in plan.hosts[plan.size :]),
        "reached by": reached_by,
    }
    yield from (f"{label:<11} {text}" for label, text in details.items() if text)
    names = {"sets": {*(setting.name for setting in job.settings), *job.dialect.rank_env}}
    if reached_by == "ssh":
        sent = job.forwarded(os.environ, bool(plan.scheduler))
        names |= forwarding.summary(os.environ, sent, names["sets"])
    for label, listed in names.items():
        for number, line in enumerate(textwrap.wrap(" ".join(sorted(listed)), 100)):
            yield f"{'' if number else label:<11} {line}"
    if rows := [(printable(option), origin) for option, origin in job.origins if option != "--dry-run"]:
        yield "\n" + table([("option", "from"), *rows]) + "All others have their defaults."
