"""`--dry-run`: what would happen, without contacting a host."""

from __future__ import annotations

import os
import shlex
import sys
import textwrap

from ..config import variables
from ..config.hosts.selection import is_this_machine
from ..config.job import Job
from ..config.plan import make_plan, planned_ranks
from ..config.warnings import warnings_for
from ..console.layout import table
from ..errors import LaunchError
from ..results import RankResult, Result
from ..runs import store
from ..text.ranges import fold, fold_numbers
from ..text.words import plural
from .session import check_report_path


def dry_run(job: Job) -> Result:
    plan, report = make_plan(job), check_report_path(job)
    hosts = plan.hosts[: plan.size]
    ranks: list[RankResult] = []
    rows: list[tuple[str, ...]] = [("host", "ranks", "")]
    for host in hosts:
        count = planned_ranks(job, host)
        own = range(len(ranks), len(ranks) + (count or 1))
        ranks += (RankResult(rank, host.label) for rank in own)
        notes = [f"as {host.user}"] * bool(host.user) + [f"port {host.port}"] * bool(host.port)
        notes += [f"slots {fold_numbers(host.devices)}"] * bool(host.devices)
        notes += ["slots unknown: one is planned, and it will get one per GPU"] * (count is None)
        rows.append((host.label, fold_numbers([own[0]]) + (f"-{own[-1]}" if own[1:] else ""), ", ".join(notes)))
    by_ssh = plan.reach == "direct" and not all(is_this_machine(host.name) for host in plan.hosts)
    python = [] if job.no_python else [job.interpreter, "-u", *["-m"] * job.module]
    args = [*["--local_rank=N"] * job.local_rank_arg, *job.args] if isinstance(job.target, str) else []
    facts = {
        "command": shlex.join([*python, job.title, *args]) if job.target else "",
        "folder": job.cwd,
        "setup": job.setup,
        "prepare": job.prepare and (shlex.join(job.prepare) if isinstance(job.prepare, tuple) else "a function"),
        "spares": fold(host.label for host in plan.hosts[plan.size :]),
        "reached by": {"srun": "srun", "rendezvous": "starting this on each node"}.get(plan.reach, "ssh" * by_ssh),
        "sets": " ".join(sorted({setting.name for setting in job.settings})),
    }
    if by_ssh:
        sent = variables.forwarded(os.environ)
        facts["forwards"] = " ".join(sorted(sent))
        facts["leaves out"] = " ".join(sorted(os.environ.keys() - sent.keys() - {each.name for each in job.settings}))
    lines = [f"{plural(len(ranks), 'rank')} on {plural(len(hosts), 'host')}", "", table(rows)]
    for label, value in facts.items():
        if value:
            wrapped = textwrap.wrap(value, 100) if label in ("forwards", "leaves out", "sets") else [value]
            lines += (f"{label * (n == 0):<11} {line}" for n, line in enumerate(wrapped))
    sys.stderr.writelines(f"launch: {notice.text}\n" for notice in warnings_for(job, plan))
    print("\n".join(lines).encode(errors="backslashreplace").decode(), flush=True)
    result = Result(store.new_run_id(), ranks=ranks, report=report)
    try:
        if report:
            store.write_report(report, result)
    except OSError as error:
        raise LaunchError(f"cannot write the report {report}: {error.strerror}.") from None
    return result
