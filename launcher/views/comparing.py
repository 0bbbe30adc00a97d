"""Working out how two runs differ, from what is kept of them, for `launch diff`.

What is not known of a run is said to be unknown, and never taken for the same. No value of a variable is given, and
what looks like a secret in a changed line is masked.
"""

from __future__ import annotations

import contextlib
import difflib
import functools
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..archive import copies, invocation
from ..archive.copies import StoredCopy, Unreadable
from ..archive.invocation import Invocation
from ..config.job import flag
from ..node.wire.frozen import FrozenFile
from ..text import secrets
from ..text.ranges import fold
from .run import Run

VERSION = 1
_LINES_AROUND = 2


@dataclass
class Comparison:
    """The differences between two runs. Each pair has the first run's side and then the second's.

    A part is None if it is not known of both runs, and `unknown` then says why.
    """

    runs: list[dict[str, Any]]
    code: list[dict[str, Any]] | None = None  # for each file: `path`, `change` and the `lines` of a unified diff
    arguments: list[list[str]] | None = None  # the script with its arguments. Empty if they are the same
    options: dict[str, list[Any]] | None = None
    packages: dict[str, list[Any]] | None = None
    variables: dict[str, str] | None = None  # by name: "added", "removed" or "changed"
    hosts: list[str] | None = None  # empty if they are the same
    rate: list[float | None] = field(default_factory=list)  # steps per second
    findings: list[list[str]] | None = None  # their kinds. Empty if they are the same
    unknown: list[str] = field(default_factory=list)


def compare(first: Run, second: Run) -> Comparison:
    runs = first, second
    found = Comparison([_summary(run) for run in runs], rate=[_rate(run) for run in runs])
    commands = [invocation.read(run.run_id) for run in runs]
    if (old := commands[0]) and (new := commands[1]):
        words = [[each.target or "", *each.args] for each in (old, new)]
        found.arguments = words if words[0] != words[1] else []
        found.options = _differences(_options(old, first), _options(new, second))
        found.variables = {
            name: "added" if before is None else "removed" if after is None else "changed"
            for name, (before, after) in _differences(_variables(old), _variables(new)).items()
        }
    else:
        lacking = _titles(runs, commands)
        found.unknown.append(f"arguments, options and variables: no more than the command line was kept of {lacking}")
    packages = [invocation.read_packages(run.run_id) for run in runs]
    if packages[0] and packages[1]:
        found.packages = _differences(packages[0], packages[1])
    else:
        found.unknown.append(f"packages: they were not recorded for {_titles(runs, packages)}")
    hosts = [_hosts(run) for run in runs]
    if all(hosts):
        found.hosts = hosts if hosts[0] != hosts[1] else []
    else:
        found.unknown.append(f"hosts: none are recorded for {_titles(runs, hosts)}")
    if first.has_report and second.has_report:
        kinds = [sorted({finding.kind for finding in run.result.findings}) for run in runs]
        found.findings = kinds if kinds[0] != kinds[1] else []
    stored = [_copy(run) for run in runs]
    try:
        if stored[0] and stored[1]:
            found.code = code_differences(stored[0], stored[1])
        else:
            why = "It was pruned, or the run had --no-freeze or an earlier release of launch"
            found.unknown.append(f"code: there is no copy of that of {_titles(runs, stored)}. {why}")
    except Unreadable as error:
        found.unknown.append(f"code: {error}")
    return found


def _titles(runs: tuple[Run, Run], known: list[Any]) -> str:
    return " and ".join(dict.fromkeys(run.title for run, value in zip(runs, known, strict=True) if not value))


def _summary(run: Run) -> dict[str, Any]:
    result = run.result if run.has_report else None
    return {
        "run_id": run.run_id,
        "name": run.name,
        "command": run.record.command if run.record else result and result.command,
        "commit": run.record and run.record.commit,
        "ok": result and result.ok,
        "verdict": result and result.verdict and result.verdict.summary,
    }


def _rate(run: Run) -> float | None:
    return run.result.progress.steps_per_second if run.has_report and run.result.progress else None


def _hosts(run: Run) -> str:
    if run.has_report and (ranks := run.result.ranks):
        return f"{fold(dict.fromkeys(each.host for each in ranks))} (world size {len(ranks)})"
    return fold(host.label for host in run.record.hosts[: run.record.size]) if run.record else ""


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> dict[str, list[Any]]:
    return {name: [old.get(name), new.get(name)] for name in sorted({*old, *new}) if old.get(name) != new.get(name)}


def _options(command: Invocation, run: Run) -> dict[str, Any]:
    options = {flag(name): value for name, value in (command.options | (command.batch or {})).items()}
    options.pop("--name", None)  # the runs' titles show it
    imitated = {f"dialect.{name}": value for name, value in command.dialect.items() if name != "notes"}
    return options | imitated | {"folder": run.record and run.record.cwd}


def _variables(command: Invocation) -> dict[str, str]:
    return command.environment | {each.name: each.check for each in command.variables}


def _copy(run: Run) -> StoredCopy | None:
    with contextlib.suppress(Unreadable):
        return StoredCopy(copies.folder_of(run.run_id))
    return None


def written_by(*stored: StoredCopy) -> set[str]:
    """Return the paths of the code and settings that the runs of these copies have written themselves."""
    return {path for copy in stored for each in copies.read_writes(copy.folder).values() for path in each.paths}


def code_files(copy: StoredCopy, written: set[str]) -> dict[str, FrozenFile]:
    """Return a copy's files by their paths from its working folder, without the outputs among those `written`."""
    files = {}
    for path, file in copy.listing.files.items():
        name = os.path.relpath(path, copy.listing.folder)
        if (file.digest or path.endswith(".so")) and (path not in written or file.is_tracked or path.endswith(".py")):
            files[path if name.startswith("../../") else name] = file
    return files


def code_differences(old: StoredCopy, new: StoredCopy) -> list[dict[str, Any]]:
    written, changes = written_by(old, new), []
    for path, files in _differences(code_files(old, written), code_files(new, written)).items():
        if not (all(files) and files[0].digest and files[0].digest == files[1].digest):
            sides = zip((old, new), files, strict=True)
            changes.append(
                difference(path, *(f and (copy.content(f.digest) if f.digest else b"") for copy, f in sides))
            )
    return changes


def difference(path: str, before: bytes | None, after: bytes | None) -> dict[str, Any]:
    """Describe how a file has changed, as in `Comparison.code`. None stands for no such file."""
    old, new = ((content or b"").decode(errors="replace").splitlines() for content in (before, after))
    lines = list(difflib.unified_diff(old, new, n=_LINES_AROUND, lineterm=""))[2:]  # less the files' names
    change, exported = "added" if before is None else "removed" if after is None else "changed", _exported()
    return {"path": path, "change": change, "lines": [exported.mask(_masked(line, path)) for line in lines]}


@functools.cache
def _exported() -> secrets.Secrets:
    return secrets.Secrets(environ=os.environ)


def _masked(line: str, path: str) -> str:
    """Hide a line's secrets. In Python only a quoted value can be one, and any other is the name of a variable."""
    found = secrets.in_a_line(line)
    if path.endswith(".py"):
        quoted = "\n".join(re.findall(r""""[^"]*"?|'[^']*'?|#.*""", line))
        found = [value for value in found if value in quoted]
    is_a_file_of_secrets = re.search(r"(?i)secret|credential", os.path.basename(path)) and not path.endswith(".py")
    if is_a_file_of_secrets and not line.startswith("@@"):
        return line[:1] + secrets.MASK
    return secrets.Secrets(found).mask(line)
