"""A verdict from a saved log of any launcher, in one pass and bounded memory."""

from __future__ import annotations

import re
import signal
from collections import deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..hosts import ranges
from ..results import Verdict
from ..values import numbers, signal_name
from . import blame, rules
from .cause import HINT, Cause, from_output, from_signal, shorten, signal_of
from .stacks import name_ranks
from .transcript import Exit, exit_record, lines_of, split_prefix

# Text without one of these is skipped a megabyte at a time.
_TRIGGERS = (
    "traceback (", "error", "exception", "fail", "fatal", "signal", "exit", "kill", "fault", "abort", "watchdog",
    "nccl warn", "launch: ", "illegal", "assertion", "no module", "no space", "out of memory", "terminate", "xid",
    "cancelled", "corrupt", "): invalid", "interrupt", "root cause", "timeout",
)  # fmt: skip
_TRIGGER = re.compile("|".join(map(re.escape, _TRIGGERS)))
_CHATTER = re.compile(r"\[?[WIV] ?\d{3,8} \d\d:")  # torch logs whole tracebacks behind this, for graph breaks
_LAUNCHERS = re.compile(
    r"ChildFailedError|SignalException|elastic/(agent|multiprocessing/api)|launcher/(runner|launch)"
)
_QUIET_LINES, _EPISODE_LINES, _SOURCES, _KEPT = 40, 600, 256, 4096


class _Incident(NamedTuple):
    order: int
    host: str | None
    rank: int | None
    cause: Cause
    outlived: bool


class _Episode:
    """One process's lines from the first sign of trouble."""

    def __init__(self, order: int) -> None:
        self.order, self.last = order, order
        self.lines: list[str] = []


class _Reader:
    def __init__(self) -> None:
        self.incidents: dict[tuple[object, ...], _Incident] = {}
        self.exits: list[Exit] = []
        self.own: list[str] = []  # this launcher's last verdict, if the log has one
        self.succeeded = False
        self._episodes: dict[tuple[str | None, int | None], _Episode] = {}
        self._hints: deque[str] = deque(maxlen=8)
        self._recent: deque[str] = deque(maxlen=4)
        self._count = self._own_until = self._watch_until = 0
        self._lines_held = 0

    def feed(self, block: str) -> None:
        lowered = block.lower()
        if self._count >= self._watch_until and not any(word in lowered for word in _TRIGGERS):
            self._count += lowered.count("\n") + 1
            return
        for raw in lines_of(block):
            self._count += 1
            triggered = _TRIGGER.search(raw.lower()) is not None
            if triggered or self._count <= self._watch_until:
                self._line(raw, triggered)

    def _line(self, raw: str, triggered: bool) -> None:
        host, rank, line = split_prefix(raw)
        if line.startswith("launch: ") or self._count <= self._own_until:
            self._own_line(line)
            return
        if triggered and (record := exit_record(line, host, self._recent)):
            if len(self.exits) < _KEPT:
                self.exits.append(record)
            return
        self._recent.append(line)
        if _CHATTER.match(line):
            return
        if triggered and HINT.search(line):
            self._hints.append(line)
        episode = self._episodes.get((host, rank))
        if episode is None:
            if not triggered:
                return
            episode = self._episodes[host, rank] = _Episode(self._count)
        episode.lines.append(line)
        self._lines_held += 1
        if triggered or line.lstrip().startswith("File "):
            episode.last = len(episode.lines)
            self._watch_until = self._count + 2000
        full = len(episode.lines) > _EPISODE_LINES and (len(episode.lines) > 2 * _EPISODE_LINES or "Traceback" in line)
        if full or len(episode.lines) - episode.last > _QUIET_LINES:
            self._close((host, rank))
            if full:
                self._line(raw, triggered)
        elif self._lines_held > _SOURCES * 100:
            self._close(next(iter(self._episodes)))

    def _own_line(self, line: str) -> None:
        if line.startswith("launch: "):
            self._own_until = 0
            if re.match(r"launch: (starting|restarting|(all \d+ ranks|both ranks|the rank) finished)", line):
                # What came before belongs to an earlier attempt.
                self.succeeded = "finished" in line
                self.own, self.exits, self.incidents, self._episodes, self._lines_held = [], [], {}, {}, 0
            elif not line.startswith("launch: warning"):
                self._candidate = [line[8:]]
                self._own_until = self._watch_until = self._count + 60
        else:
            self._candidate.append(line)
            if re.match(r"\s*(kind|report) +\S+$", line):
                self.own = list(self._candidate)
            elif line.strip() and not line.startswith(" ") and not re.match(r"at |evidence |fix |Ranks? ", line):
                self._own_until = 0

    def _close(self, key: tuple[str | None, int | None]) -> None:
        episode = self._episodes.pop(key)
        self._lines_held -= len(episode.lines)
        lines = list(_without_launchers(episode.lines))
        for outlived in (False, True):
            if cause := from_output(lines, list(self._hints), {}, key[0] or "the host", outlived=outlived):
                rank = key[1]
                if rank is None and (named := re.search(r"Rank (\d{1,7})\]", "".join(cause.evidence))):
                    rank = int(named[1])
                mark = (key[0], rank, outlived, cause.signature)
                if outlived or len(self.incidents) < 2 * _KEPT:
                    self.incidents.setdefault(mark, _Incident(episode.order, key[0], rank, cause, outlived))
                if outlived and len(self.incidents) > _KEPT:
                    self.incidents.pop(next(k for k, each in self.incidents.items() if each.outlived))
                return

    def finish(self) -> None:
        for key in list(self._episodes):
            self._close(key)


def _without_launchers(lines: list[str]) -> Iterator[str]:
    """Drop torchrun's own traceback, which only says that a child failed."""
    held: list[str] = []
    for line in lines:
        held.append(line)
        if "Traceback (most recent" in line:
            yield from held[:-1]
            held = held[-1:]
        elif _LAUNCHERS.search(line) and not line.startswith(" "):
            held = []
    yield from held


def explain(blocks: Iterable[str]) -> Verdict | None:
    """Return the likeliest verdict, or None for a log with no failure. Each block ends at a line's end."""
    reader = _Reader()
    for block in blocks:
        reader.feed(block)
    reader.finish()
    if reader.succeeded and not reader.own:
        return None
    incidents = sorted(reader.incidents.values(), key=lambda each: each.order)
    return _restated(reader.own) if reader.own else _judge(incidents, reader.exits)


def _judge(incidents: list[_Incident], exits: list[Exit]) -> Verdict | None:
    if ending := next((each for each in exits if each.kind and each.kind != "cancelled"), None):
        return _scheduled(ending)
    # Launchers end the survivors with TERM and then KILL, so only the first real exit is evidence.
    real = [
        each
        for each in exits
        if each.returncode and abs(each.returncode) not in (15, 143, 2 if each.returncode < 0 else 0)
    ]
    first = real[0] if real else None
    crash = next((each for each in real if signal_of(each.returncode) not in (None, signal.SIGABRT)), None)
    live = [each for each in incidents if not each.outlived]
    own = sorted((each for each in live if not each.cause.is_victim), key=lambda each: each.cause.blame != rules.OWN)
    own = [each for each in own if each.cause.what != "raised KeyboardInterrupt"]
    if crash and (not own or (crash is first and not _agrees(own[0].cause, crash)) or own[0].cause.blame != rules.OWN):
        assert crash.returncode
        cause = from_signal(signal_of(crash.returncode) or 0, crash.returncode, [], {}, crash.host or "the host")
        detail = next((each for each in own if each.cause.kind == cause.kind), None)
        return _verdict(
            cause._replace(evidence=(shorten(crash.line), *(detail.cause.evidence if detail else ()))), [], crash
        )
    if not own and first and not signal_of(first.returncode):  # other ranks' lines can make an error look outlived
        own = [each for each in reversed(incidents) if each.cause.traceback and not each.cause.is_victim] * (not live)
    if own:
        alike = [each for each in own if each.cause.signature == own[0].cause.signature]
        same = next((each for each in real if own[0].rank is None or each.rank in (own[0].rank, None)), None)
        return _verdict(own[0].cause, alike, same)
    if victims := sorted((each for each in live if each.cause.is_victim), key=lambda each: each.cause.kind):
        cause = victims[0].cause
        who = "a rank" if victims[0].rank is None else f"rank {victims[0].rank}"
        summary = f"{who} {'timed out in a collective' if cause.blame == rules.TIMED_OUT else 'lost a peer'}"
        return Verdict(
            cause.kind, f"{summary}, and the log does not show which rank is the culprit", "train",
            at=cause.at, evidence=list(cause.evidence), advice=list(cause.advice), traceback=cause.traceback,
        )  # fmt: skip
    if first and first.returncode:
        cause = Cause("exit-code", f"exited with status {first.returncode}, and the log does not say why")
        if number := signal_of(first.returncode):
            cause = from_signal(number, first.returncode, [], {}, "")
        return _verdict(cause._replace(evidence=(shorten(first.line),)), [], first)
    if ending := next((each for each in exits if each.kind), None):
        return _scheduled(ending)
    if exits or live:
        line = exits[0].line if exits else "KeyboardInterrupt"
        return Verdict("interrupted", "the job was told to stop", "train", evidence=[shorten(line)])
    return None


def _agrees(cause: Cause, crash: Exit) -> bool:
    """Tell whether an error in the log says more about a fatal signal, rather than being an old story."""
    kinds: dict[int | None, tuple[str, ...]] = {signal.SIGBUS: ("shm-full", "sigbus"), signal.SIGKILL: ("host-oom",)}
    return cause.kind in kinds.get(signal_of(crash.returncode), ())


def _scheduled(record: Exit) -> Verdict:
    summary, fix = {
        "time-limit": ("the job reached Slurm's time limit", "Ask for more --time, or checkpoint and use --requeue."),
        "preempted": ("Slurm pre-empted the job", "Checkpoint, and use --requeue."),
        "cancelled": ("the job was cancelled", ""),
        "host-lost": ("a node of the job failed", "Submit the job again without it."),
        "host-oom": ("the job ran out of memory", rules.named("host-oom").fix),
    }[record.kind]
    hosts = [record.host] if record.host and record.kind == "host-oom" else []
    return Verdict(
        record.kind, summary, "train", host=hosts[0] if hosts else None, hosts=hosts, evidence=[shorten(record.line)],
        advice=[fix] if fix else [],
    )  # fmt: skip


def _verdict(cause: Cause, alike: list[_Incident], record: Exit | None) -> Verdict:
    sources = sorted(
        {(each.rank, each.host) for each in alike}, key=lambda pair: (pair[0] is None, pair[0], pair[1] or "")
    )
    ranks = sorted({rank for rank, _ in sources if rank is not None})
    hosts = list(dict.fromkeys(host for _, host in sources if host))
    if record and (not hosts or record.host in hosts):
        ranks = ranks or ([] if record.rank is None else [record.rank])
        hosts = hosts or ([record.host] if record.host else [])
    who = (name_ranks(ranks) if ranks else "a rank") + (f" on {ranges.fold(hosts)}" if hosts else "")
    returncode = record and record.returncode
    number = signal_of(returncode)
    return Verdict(
        kind=cause.kind,
        summary=blame.sentence(who, cause._replace(measured=cause.measured and cause.signal is None), len(ranks) > 1),
        stage="train",
        host=hosts[0] if hosts else None,
        rank=ranks[0] if ranks else None,
        returncode=returncode,
        signal=signal_name(number) if number else None,
        hosts=hosts,
        ranks=ranks,
        at=cause.at,
        evidence=list(cause.evidence),
        advice=list(cause.advice),
        traceback=cause.traceback,
    )


def _restated(lines: list[str]) -> Verdict:
    """Read back a verdict that this launcher printed."""
    rows: dict[str, list[str]] = {}
    label = ""
    for line in lines[1:]:
        if match := re.match(r"\s{0,2}(at|evidence|fix|traceback|kind|report) +(.*)", line):
            label, line = match[1], match[2]
        elif not line.startswith("    "):
            label = ""
        rows.setdefault(label, []).append(line.strip())
    summary = lines[0]
    who = re.match(r"(?:ranks? ([\d,-]+?),? on |all (\d+) ranks|preprocessing on )?(\S+)", summary)
    status = re.search(r"(?:exit|with) status (-?\d{1,3})", summary)
    guess = rules.match(summary)
    kind = rows["kind"][0] if "kind" in rows else guess[0].kind if guess else "exit-code"
    try:
        ranks = sorted(numbers(who[1]) if who and who[1] else range(int(who[2][:6])) if who and who[2] else ())
        named = who and not who[2] and who[3] != "every" and (" on " in who[0] or kind.startswith(("host-", "check-")))
        hosts = ranges.expand(who[3]) if who and named else []
    except ValueError:
        ranks, hosts = [], []
    returncode = int(status[1]) if status else None
    number = signal_of(returncode)
    stages = {"host-unreachable": "connect", "check-failed": "check"}
    return Verdict(
        kind, summary, "prepare" if summary.startswith("preprocessing") else stages.get(kind, "train"),
        hosts[0] if hosts else None, ranks[0] if ranks else None, returncode, signal_name(number) if number else None,
        hosts, ranks, at=rows.get("at", [None])[0], evidence=rows.get("evidence", []), advice=rows.get("fix", []),
        traceback="\n".join(rows.get("traceback", [])) or None,
    )  # fmt: skip
