"""The figures of a run in words, as both the text and the page of `launch report` show them."""

from __future__ import annotations

import datetime
from collections.abc import Sequence

from ..archive.series import RankTime
from ..control.usage import shares_of
from ..node.rank.phases import PHASES
from ..results import Progress, Result
from ..text import progress as words
from ..text.ranges import fold
from ..text.words import plural, show_duration, show_size
from ..views.account import Account

_ALL_RANKS_UP_TO = 16
_MOST_RESTARTS = 20


def headline(account: Account) -> str:
    return f"run {account.run.title} {account.outcome}"


def remark(account: Account) -> str:
    """Say what a reader has to know of a run that has no report."""
    if account.has_ended:
        return ""
    if account.run.state == "running":
        return "The figures are those so far."
    why = account.run.why_unfinished()
    return why[0].upper() + why[1:] + (" The figures are the last that it wrote." if account.series else "")


def figures(account: Account) -> dict[str, str]:
    """Return the run's figures by their labels, without those that are not known."""
    result, progress = account.result, account.result.progress or Progress()
    parts = words.accounts(progress)
    found = {
        "started": _local_time(result.started) if result.started else "",
        "ranks": _ranks(account),
        "steps": words.steps_and_rate(progress) if progress.steps else "",
        "time": parts and f"{show_duration(sum(progress.seconds.values()))}: {parts}",
        "start-up": words.startup(progress),
        "training": words.split_of_the_training(progress),
        "memory": f"at most {words.peak(progress.memory)}" if progress.memory else "",
        "GPU": f"at most {words.peak(progress.gpu_memory)}" if progress.gpu_memory else "",
    }
    return {label: text for label, text in found.items() if text}


def restarts(result: Result) -> list[str]:
    """Word each attempt that failed before the last, and each change of hosts, in their order."""
    lines = [f"{verdict.kind}: {verdict.summary}" for verdict in result.history]
    lines = [f"restart {number} after {line}" for number, line in enumerate(lines, 1)]
    if len(lines) > _MOST_RESTARTS:
        lines[_MOST_RESTARTS // 2 : -_MOST_RESTARTS // 2] = [f"and {len(lines) - _MOST_RESTARTS} more, in the report"]
    for change in result.host_changes[-_MOST_RESTARTS:]:
        spare = f", and {change.replaced_by} took its place" if change.replaced_by else ""
        why = f": {change.cause}" if change.cause else ""
        lines.append(f"before attempt {change.attempt + 1}, {change.host} {change.change}{spare}{why}")
    return lines


def rank_table(ranks: Sequence[RankTime]) -> tuple[str, list[list[str]]]:
    """Return a caption, and a table of the ranks' time and memory. Of many, it has those that stand out."""
    rows = [(each, shares) for each in ranks if (shares := shares_of([each.seconds]))]
    caption = ""
    if len(rows) > _ALL_RANKS_UP_TO:
        caption = f"Of {len(rows)} ranks, these have the most or the least of a column:"
        ends = [pick(rows, key=lambda row: row[1][phase] or 0) for phase in PHASES for pick in (min, max)]
        chosen = {each.rank for each, _ in (*ends, max(rows, key=lambda row: row[0].peak))}
        rows = [row for row in rows if row[0].rank in chosen]
    if not rows:
        return "", []
    phases = [phase for phase in PHASES if rows[0][1][phase] is not None]
    table = [["rank", "host", *(words.phase_name(phase, rows[0][1]) for phase in phases), "peak memory"]]
    for each, shares in rows:
        cells = (f"{shares[phase] or 0:.0%}" for phase in phases)
        table.append([str(each.rank), each.host, *cells, show_size(each.peak) if each.peak else "-"])
    return caption, table


def _ranks(account: Account) -> str:
    hosts = [each.host for each in account.result.ranks or (account.series.ranks if account.series else ())]
    return f"{plural(len(hosts), 'rank')} on {fold(dict.fromkeys(hosts))}" if hosts else ""


def _local_time(stamp: str) -> str:
    return datetime.datetime.fromisoformat(stamp).astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")
