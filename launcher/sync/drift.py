"""The warning, in a job without `--sync`, that hosts have other Python files than this machine, or than each other.

The launcher sends each agent the size and time of its own files, and gets checksums of those that differ. Where only
the hosts have the project, they are compared with their majority. All this runs beside the job, whose start never waits
for it.
"""

from __future__ import annotations

import contextlib
import os
from collections import Counter
from collections.abc import Collection

from ..config.job import Job, working_folder
from ..events import Notice
from ..node.sync.listing import MISSING, checksum, stamps
from ..node.system.paths import is_home_or_root
from ..node.system.wording import first_few
from ..node.wire import from_agent, to_agent
from ..node.wire.channel import Channel
from ..node.wire.loop import Loop
from ..text.ranges import fold
from .ignoring import IgnoreRules
from .keeper import CodeKeeper

MOST_HOSTS = 64  # no more are asked, since they may all read from one file server
_ANSWER_TIMEOUT, _FINISH_TIMEOUT = 10.0, 2.0
_MOST_WARNINGS, _MOST_NAMES = 4, 5
Checksums = dict[str, int]


class DriftCheck(CodeKeeper):
    """Asks each host about its code once that host has passed its checks, and warns of the differences."""

    def __init__(self, job: Job, loop: Loop, hosts: Collection[str], may_sync: bool) -> None:
        """`hosts` are those that start together. `may_sync` says that a warning may suggest --sync."""
        super().__init__()
        self._job, self._loop, self._here = job, loop, working_folder()
        self._may_sync = may_sync
        self._unchecked_count = len(hosts)  # hosts that have not finished their checks
        self._folder = ""  # the project's folder on this machine, if it has one
        # The size and time of each of our files. None until they are listed, and empty if only hosts have the project.
        self._ours: dict[str, str] | None = None
        self._to_ask: dict[str, Channel] = {}
        self._asked: set[str] = set()  # hosts that have not answered yet
        self._theirs: dict[str, Checksums] = {}  # each host's answer
        self._compared: set[str] = set()  # hosts that a comparison has covered
        self._running_comparisons = 0
        loop.background(self._list_ours, self._listed)

    def _list_ours(self) -> tuple[str, dict[str, str]]:
        """Return the project's folder on this machine, and the size and time of each of its Python files.

        With --cwd, the current folder is the same project only if it has the script.
        """
        job = self._job
        script = job.title.partition(".")[0] if job.module else job.title
        has_script = not os.path.isabs(script) and any(
            os.path.exists(os.path.join(self._here, script + end)) for end in ("", ".py")
        )
        folder = job.cwd if os.path.isdir(job.cwd) and not has_script else self._here if has_script else ""
        return folder, stamps(folder) if folder and not is_home_or_root(folder) else {}

    def _listed(self, found: tuple[str, dict[str, str]]) -> None:
        self._folder, self._ours = found
        self._ask()

    def checked(self, host: str, channel: Channel, healthy: bool) -> None:
        self._unchecked_count -= 1
        if healthy and len(self._to_ask) + len(self._asked) + len(self._theirs) < MOST_HOSTS:
            self._to_ask[host] = channel
        self._ask()

    def _ask(self) -> None:
        if self._ours is not None:
            for host, channel in self._to_ask.items():
                channel.send(to_agent.ListCode(self._ours or None))
                self._asked.add(host)
                self._loop.later(_ANSWER_TIMEOUT, self._judge)
            self._to_ask.clear()
            self._judge_if_complete()

    def hear(self, host: str, message: from_agent.AboutCode) -> None:
        if host in self._asked and isinstance(message, from_agent.CodeListed):
            self._theirs[host] = message.checksums
            self.forget(host)

    def forget(self, host: str) -> None:
        self._asked.discard(host)
        self._to_ask.pop(host, None)
        self._judge_if_complete()

    def finish(self) -> None:
        """Wait briefly for late answers, since stale code is a common reason for a job to end at once."""
        self._loop.run_until(lambda: not (self._asked or self._to_ask), _FINISH_TIMEOUT)
        self._judge()
        self._loop.run_until(lambda: not self._running_comparisons, _FINISH_TIMEOUT)

    def _judge_if_complete(self) -> None:
        if self._unchecked_count <= 0 and not (self._asked or self._to_ask):
            self._judge()

    def _judge(self) -> None:
        """Compare the answers so far on a thread, and warn of the hosts that no earlier comparison has covered."""

        def tell(warnings: list[str]) -> None:
            self._running_comparisons -= 1
            for text in warnings:
                self.say(Notice(text, warning=True))

        if new := self._theirs.keys() - self._compared:
            self._compared |= new
            theirs = dict(sorted(self._theirs.items(), key=lambda pair: (len(pair[0]), pair[0])))
            if any(theirs.values()):
                self._running_comparisons += 1
                self._loop.background(lambda: self._warnings(theirs, new), tell)

    def _warnings(self, theirs: dict[str, Checksums], new: set[str]) -> list[str]:
        """Return the warnings about the `new` hosts, with one line for all hosts whose differing files are the same."""
        differing, whose = self._against_ours(theirs) if self._ours else _against_the_majority(theirs)
        script = os.path.normpath(self._job.title)
        # The checks before the start have already named a minority of hosts with another script, so do not repeat that.
        if 2 * sum(script in paths for paths in differing.values()) < len(differing):
            differing = {host: paths for host, paths in differing.items() if paths != [script]}
        groups: dict[str, list[str]] = {}
        for host, paths in differing.items():
            if host in new and paths:
                groups.setdefault(first_few(paths, _MOST_NAMES), []).append(host)
        fix = "--sync copies the code." if self._ours and self._may_sync else "Make the hosts alike."
        lines = [f"{fold(hosts)}: Python files differ from {whose}: {paths}. {fix}" for paths, hosts in groups.items()]
        if others := [host for hosts in list(groups.values())[_MOST_WARNINGS:] for host in hosts]:
            lines[_MOST_WARNINGS:] = [f"{fold(others)}: Python files differ from {whose} too"]
        return lines

    def _against_ours(self, theirs: dict[str, Checksums]) -> tuple[dict[str, list[str]], str]:
        """Return the files in which each host differs from this machine, and how a warning names this machine."""
        suspects = {path for sums in theirs.values() for path in sums}.intersection(self._ours or ())
        ours = {path: checksum(os.path.join(self._folder, path)) for path in suspects}
        # The files that differ on at least one host.
        odd = {path for sums in theirs.values() for path in suspects.intersection(sums) if sums[path] != ours[path]}
        odd = self._not_ignored(odd) if odd else odd
        differing = {}
        for host, sums in theirs.items():
            paths = sorted((sums[path] == MISSING, path) for path in odd.intersection(sums) if sums[path] != ours[path])
            differing[host] = [f"{path} (missing)" if missing else path for missing, path in paths]
        return differing, "this machine's"

    def _not_ignored(self, paths: set[str]) -> set[str]:
        with contextlib.suppress(Exception):  # a broken ignore file must not end the job
            rules = IgnoreRules(self._folder)
            return {path for path in paths if not rules.skips_file(path)}
        return paths


def _against_the_majority(theirs: dict[str, Checksums]) -> tuple[dict[str, list[str]], str]:
    """Return the files in which each host differs from most others, and the words for what it was compared with.

    A file that only some have does not count: a listing may have been cut short, or a job may have written it.
    """
    votes: dict[str, Counter[int]] = {}
    for sums in theirs.values():
        for path, value in sums.items():
            votes.setdefault(path, Counter())[value] += 1
    usual = {path: counts.most_common(1)[0][0] for path, counts in votes.items()}
    differing = {host: sorted(path for path in sums if sums[path] != usual[path]) for host, sums in theirs.items()}
    return differing, "those on " + (fold(host for host, paths in differing.items() if not paths) or "the other hosts")
