"""One pass over a log in bounded memory, keeping only its errors and the launchers' word on who ended."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from ...node.wire.evidence import Evidence
from ..cause import HINT, Cause, from_output
from .formats import Exit, Source, exit_record, lines_of, pdsh_hosts, split_prefix

# Text without one of these is skipped a block at a time.
_TRIGGERS = (
    "traceback (", "error", "exception", "fail", "fatal", "signal", "exit", "kill", "fault", "abort", "watchdog",
    "nccl warn", "launch: ", "illegal", "assertion", "no module", "no space", "out of memory", "terminate", "xid",
    "cancelled", "corrupt", "): invalid", "interrupt", "root cause", "timeout", "process name: ", "errno",
    "worker group",
)  # fmt: skip
_TRIGGER = re.compile("|".join(map(re.escape, _TRIGGERS)))
# torch logs whole tracebacks as warnings, for graph breaks. A long line may be many that lost their breaks.
_CHATTER = re.compile(
    r"\n(?:[^\s]{1,80} {0,2}){0,2}?\[?[WIV]\d{3,4} \d\d:(?![^\n]{0,200}(?:death signal|orker group))[^\n]{0,1000}(?=\n)"
)
_WARNING = re.compile(r"\[?[WIV] ?\d{3,8} \d\d:")
_LAUNCHERS = re.compile(r"ChildFailedError|SignalException")
_QUIET_LINES, _EXCERPT_LINES, _HELD_LINES, _KEPT = 40, 600, 25000, 4096


class Incident(NamedTuple):
    order: int
    source: Source
    cause: Cause


class _Excerpt:
    """One process's lines from the first sign of trouble."""

    def __init__(self, order: int) -> None:
        self.order, self.last_sign = order, 0
        self.lines: list[str] = []


class Scanner:
    def __init__(self) -> None:
        self.incidents: dict[tuple[object, ...], Incident] = {}
        self.survived: deque[tuple[Source, _Excerpt]] = deque(maxlen=8)  # errors with more work after them
        self.exits: list[Exit] = []
        self.own: list[str] = []  # this launcher's last verdict, if the log has one
        self.succeeded = False
        self.timed_out: set[int] = set()
        self._hosts: set[str] = set()
        self._candidate: list[str] = []
        self._excerpts: dict[Source, _Excerpt] = {}
        self._hints: deque[str] = deque(maxlen=8)
        self._recent: deque[str] = deque(maxlen=6)
        self._count = self._own_until = self._watch_until = self._held = 0

    def feed(self, block: str) -> None:
        block = _CHATTER.sub("", "\n" + block)
        lowered = block.lower()
        if self._count >= self._watch_until and not any(word in lowered for word in _TRIGGERS):
            return
        if len(self._hosts) < _KEPT:
            self._hosts |= pdsh_hosts(block)
        for line in lines_of(block):
            self._count += 1
            triggered = _TRIGGER.search(line.lower()) is not None
            if triggered or self._count <= self._watch_until:
                self._line(*split_prefix(line, self._hosts), triggered)

    def finish(self) -> None:
        for source in list(self._excerpts):
            self._close(source)

    def last_survived(self) -> list[Incident]:
        """Other ranks' lines can make a fatal error look survived."""
        found = (self._incident(source, excerpt, outlived=True) for source, excerpt in reversed(self.survived))
        return [each for each in found if each and each.cause.traceback and not each.cause.is_victim][:1]

    def _line(self, source: Source, line: str, triggered: bool) -> None:
        if line.startswith("launch: ") or (self._count <= self._own_until and source.host is None):
            self._own_line(line)
            return
        if triggered:
            self._watch_until = self._count + 2000
            if re.search(r"will restart worker group|worker group successfully finished", line):
                self._forget()
            if len(self.timed_out) < _KEPT and (late := re.search(r"Rank (\d{1,7})\] Watchdog caught", line)):
                self.timed_out.add(int(late[1]))
        if triggered and (record := exit_record(line, source.host, self._recent)):
            if len(self.exits) < _KEPT:
                self.exits.append(record._replace(order=self._count))
            self._recent.clear()
            return
        self._recent.append(line)
        if _WARNING.match(line):
            return
        if triggered and HINT.search(line):
            self._hints.append(line)
        excerpt = self._excerpts.get(source)
        if excerpt and len(excerpt.lines) > _EXCERPT_LINES * (1 if "Traceback" in line else 2):
            self._close(source)
            excerpt = None
        if excerpt is None:
            if not triggered:
                return
            excerpt = self._excerpts[source] = _Excerpt(self._count)
        excerpt.lines.append(line)
        self._held += 1
        if triggered or line.lstrip().startswith("File "):
            excerpt.last_sign = len(excerpt.lines)
        if len(excerpt.lines) - excerpt.last_sign > _QUIET_LINES:
            self._close(source)
        elif self._held > _HELD_LINES:
            self._close(next(iter(self._excerpts)))

    def _forget(self) -> None:
        """What came before belongs to an earlier attempt."""
        self.own, self.exits, self.incidents, self._excerpts, self._held = [], [], {}, {}, 0
        self.survived.clear()
        self.timed_out.clear()

    def _own_line(self, line: str) -> None:
        if line.startswith("launch: "):
            self._own_until = 0
            if re.match(r"launch: (starting|restarting|(all \d+ ranks|both ranks|the rank) finished)", line):
                self.succeeded = "finished" in line
                self._forget()
            elif not line.startswith("launch: warning"):
                self._candidate = [line[8:]]
                self._own_until = self._watch_until = self._count + 60
        else:
            self._candidate.append(line)
            if re.match(r"\s*(kind|report) +\S+$", line):
                self.own = list(self._candidate)
            elif line and not line.startswith(" ") and not re.match(r"at |evidence |fix |Ranks? ", line):
                self._own_until = 0

    def _close(self, source: Source) -> None:
        excerpt = self._excerpts.pop(source)
        self._held -= len(excerpt.lines)
        if incident := self._incident(source, excerpt, outlived=False):
            if len(self.incidents) < _KEPT:
                self.incidents.setdefault((incident.source, incident.cause.signature), incident)
        elif any("Traceback" in line for line in excerpt.lines):
            self.survived.append((source, excerpt))

    def _incident(self, source: Source, excerpt: _Excerpt, outlived: bool) -> Incident | None:
        lines = list(_without_launchers(excerpt.lines))
        cause = from_output(lines, list(self._hints), Evidence(), source.host or "the host", outlived=outlived)
        if cause and source.rank is None and (named := re.search(r"Rank (\d{1,7})\]", "".join(cause.evidence))):
            source = source._replace(rank=int(named[1]))
        return cause and Incident(excerpt.order, source, cause)


def _without_launchers(lines: list[str]) -> Iterator[str]:
    """Drop torchrun's own traceback, which only says that a child failed."""
    held: list[str] = []
    for line in lines:
        held.append(line)
        if "Traceback (most recent" in line:
            yield from held[:-1]
            held = held[-1:]
        elif not line.startswith(" ") and _LAUNCHERS.search(line):
            held = []
    yield from held
