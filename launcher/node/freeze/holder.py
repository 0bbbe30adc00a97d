"""Deciding in the agent, before preprocessing and before each attempt, which changed files are held back.

A file is held back if it has changed since the command was typed, unless the job may have changed it itself. Its frozen
content is then put in the agent's folder, and named in the table that the job's Python processes read
(`rank/frozen.py`). Nothing here may fail the job: on any trouble the user is warned, and it runs the files on the disk.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import marshal
import os
import queue
import threading
import time
import zlib
from collections import defaultdict

from ..rank import frozen
from ..rank.journal import canonical, stamp_of
from ..system.paths import folders_above
from ..system.private_dir import NodeError, node_dir, write_whole
from ..system.wording import first_few
from ..wire import from_agent
from ..wire import frozen as wire
from ..wire.frozen import CODE, LIKELY_SETTINGS, MAYBE_OUTPUT, SCRIPT, SETTINGS, UNSERVED, Listing, Span, Writes
from ..wire.outbox import Outbox
from ..wire.spec import Spec
from . import naming, selection
from .baseline import Baseline, Change
from .writes import KnownWrites, WriteWatch

_LAUNCHER_TIMEOUT = 120.0
_MOST_NAMES, _MOST_OTHER_WRITES = 8, 500
_TABLE = "frozen-table"  # in the agent's folder
_HELD = "held back what has changed since the command was typed, and the job runs as it was then: {}"
_UNSURE = "{} changed since the command was typed, and may be a job's output or data, so it is read as it now is"
_REWRITTEN = "{} was written by a job since the command was typed, so it is read as it now is"
_UNSERVED = "{} changed since the command was typed, and a shell or native code cannot be given the old version"


class Holder:
    """Holds files back on one node. `journal` is a file in memory, for the job's processes to note their writes in.

    `held_back` maps the live path of each file that is served from a copy to that copy's path. It is updated in place.
    """

    def __init__(self, spec: Spec, outbox: Outbox, journal: int) -> None:
        self.held_back: dict[str, str] = {}
        self.watch = WriteWatch(journal)
        self._spec, self._outbox = spec, outbox
        self._writes, self._writes_lock = KnownWrites(), threading.Lock()
        self._frames: queue.SimpleQueue[tuple[int, bytes]] = queue.SimpleQueue()
        self._env: dict[str, str] = {}
        self._scratch = ""
        self._baseline: Baseline | None = None
        self._modules: dict[str, str] = {}  # the paths of the Python files, as `Baseline.paths` gives them
        self._known: set[str] = set()  # the canonical paths of all its files, and of the folders above them
        self._room_for_others = _MOST_OTHER_WRITES
        self._table: dict[str, tuple[str, str]] = {}  # as `HeldFiles` takes it
        self._answers: dict[str, str] = {}  # by a module's path: the stamp at which it was last decided on
        self._compared_at = time.time()
        self._adopted = threading.Event()
        self._deciding = threading.Lock()
        self._told: set[tuple[str, str]] = set()  # each message, with a path that it has named

    # These are called on the agent's loop.

    def receive(self, part: int, body: bytes) -> None:
        self._frames.put((part, body))

    def hear(self, writes: Writes) -> None:
        with self._writes_lock:
            self._writes.add(writes)

    def report(self) -> None:
        """Tell the launcher what is new of this node's writes, for the other hosts and for later runs."""
        if news := self.watch.take_news():
            news.paths = [path for path in news.paths if self._matters(path)]
            self.hear(news)
            self._outbox.send(from_agent.Wrote(news))

    def _matters(self, path: str) -> bool:
        """Tell whether a written path is worth keeping. A job may write millions of JSON files as its outputs."""
        if path in self._known or (os.path.dirname(path) in self._known and not path.endswith(".json")):
            return True
        self._room_for_others -= 1  # another run's copy may have these
        return self._room_for_others > 0 or not self._adopted.is_set()

    def answer_the_ranks(self) -> bool:
        """Decide on the edited modules that processes are waiting to import, and tell whether there were any."""
        if paths := self.watch.take_questions():
            self.report()
            spans = self.watch.spans_so_far()
            self._outbox.loop.background(lambda: self._decide_late(paths, spans), lambda _: None)
        return bool(paths)

    # These may block.

    def begin(self, env: dict[str, str], scratch: str, setup_began: float) -> None:
        """Start to compare this node's files with the listing. `env` is that of the job's processes, and is updated."""
        self._env, self._scratch = env, scratch
        with contextlib.suppress(OSError):  # systemd-tmpfiles leaves a locked folder alone: see tmpfiles.d(5)
            fcntl.flock(os.open(scratch, os.O_RDONLY), fcntl.LOCK_SH)
        if self._spec.setup:  # it may do anything, such as git pull
            writes = Writes([], [Span(setup_began, time.time(), SCRIPT)])
            self.hear(writes)
            self._outbox.post(from_agent.Wrote(writes))
        threading.Thread(target=self._adopt, daemon=True).start()
        self.decide(may_wait=self._spec.freeze == "now")

    def decide(self, may_wait: bool) -> None:
        """Bring the table up to date. Without `may_wait`, the command was typed a moment ago, so nothing is awaited."""
        with self._deciding:
            try:
                if may_wait:
                    self._adopted.wait()
                self._table, self._answers = {}, {}
                node_dir("jobs", os.path.basename(self._scratch))  # /tmp may have been cleaned
                if self._adopted.is_set() and (baseline := self._baseline):
                    self._compared_at = time.time()
                    self._hold(baseline, baseline.changes(), [])
                    self._write_stamps(baseline)
                self._publish()
                self._set_the_variables()
            except Exception as error:
                self._give_up(error)
                self.held_back.clear()
                self._env.pop(frozen.VARIABLE, None)

    def _decide_late(self, paths: set[str], spans: list[Span]) -> None:
        """Decide on modules that were edited while the job runs, and that one of its processes is about to import."""
        with self._deciding:
            try:
                known = [self._modules[path] for path in paths if path in self._modules]
                self._answers.update({path: stamp_of(path) for path in paths})
                for change in self._baseline.changes(known) if self._baseline else ():
                    # What a rank on another host has just generated is not known here yet.
                    is_sure = change.was.doubt == SCRIPT or change.was.is_tracked or not self._spec.distributed
                    if self._baseline and is_sure:
                        self._hold(self._baseline, [change], spans)
                    else:
                        self._answers[canonical(change.path)] = frozen.FOR_GOOD
            except Exception as error:
                self._give_up(error)
            with contextlib.suppress(OSError):
                self._publish()

    def _give_up(self, error: Exception) -> None:
        why = getattr(error, "strerror", None) or getattr(error, "cause", error)
        self._outbox.note(f"cannot hold back changed files, so the job runs what is on the disk: {why}", warning=True)

    def _next_frame(self) -> tuple[int, bytes]:
        try:
            return self._frames.get(timeout=_LAUNCHER_TIMEOUT)
        except queue.Empty:
            self._baseline = None  # a late answer would be taken for that to the next question
            raise NodeError("the launcher has not sent the frozen code") from None

    def _adopt(self) -> None:
        try:
            age, is_binding, rows = json.loads(zlib.decompress(self._next_frame()[1]))
            listing, typed_at = wire.listing_from(rows), time.time() - age
            contents: dict[str, bytes] = {}
            if not listing.folder:
                (listing, contents), typed_at, is_binding = self._list_here(), time.time(), True
            baseline = Baseline(listing, typed_at, is_binding, self._spec)
            for digest, content in contents.items():
                baseline.keep(digest, content)
            self._baseline, self._modules, paths = baseline, baseline.paths(up_to=CODE), baseline.paths(up_to=UNSERVED)
            folders = set(map(os.path.dirname, paths))
            self._known = {*paths, *folders, *(above for folder in folders for above in folders_above(folder))}
            self._write_stamps(baseline)
        except Exception as error:
            self._give_up(error)
        finally:
            self._adopted.set()

    def _write_stamps(self, baseline: Baseline) -> None:
        stamps = {name: baseline.stamp(path) for name, path in self._modules.items()}
        with contextlib.suppress(FileNotFoundError):  # /tmp has just been cleaned
            write_whole(os.path.join(self._scratch, _TABLE + frozen.STAMPS_ENDING), marshal.dumps(stamps, 2))

    def _list_here(self) -> tuple[Listing, dict[str, bytes]]:
        """Take the copy on this node, since the launching machine does not have the working folder."""
        spec, folder = self._spec, os.getcwd()
        words = [*spec.args, *(spec.prepare.words if spec.prepare else ())]
        found = selection.Selection(folder, naming.named_in(words, folder))
        if spec.mode == "script":
            found.add_script(os.path.abspath(spec.target))
        try:
            found.add_root(folder, selection.NoRules())
        except selection.TooLarge as why:
            self._outbox.note(f"{folder} is too large to freeze, since {why}. Only the script is", warning=True)
        found.add_named_files()
        return found.listing, found.contents

    def _hold(self, baseline: Baseline, changes: list[Change], open_spans: list[Span]) -> None:
        """Decide on each changed file, add those that are held back to the table, and tell the user."""
        by_message: dict[str, list[Change]] = defaultdict(list)
        for change in changes:
            message = self._judge(change, open_spans)
            by_message[message].append(change)
            if (path := canonical(change.path)) in self._modules:
                self._answers[path] = change.stamp if message == _HELD else frozen.FOR_GOOD
        self._fetch(baseline, {each.was.digest for each in by_message[_HELD] if each.was.digest})
        lost = [each for each in by_message[_HELD] if each.was.digest and not baseline.has(each.was.digest)]
        if lost:
            raise NodeError(f"the copy of {first_few([_shown(each) for each in lost], 3)} cannot be read")
        for change in by_message[_HELD]:
            path, copy = canonical(change.path), self._write_copy(baseline, change)
            self._table[path] = copy, change.stamp
            for folder in folders_above(path) if not change.stamp else ():
                if not os.path.lexists(folder):
                    self._table[folder] = self._scratch, ""
        for message, told in by_message.items():
            names = sorted(_shown(each) for each in told if (message, each.path) not in self._told)
            self._told.update((message, each.path) for each in told)
            if message and names:
                self._outbox.note(
                    message.format(first_few(names, _MOST_NAMES)), warning=message not in (_HELD, _REWRITTEN)
                )

    def _judge(self, change: Change, open_spans: list[Span]) -> str:
        """Return the message for a change, which says what is done about it, or "" if it is the job's own."""
        path, doubt = canonical(change.path), change.was.doubt
        with self._writes_lock:
            if not self._writes.paths.isdisjoint((path, os.path.realpath(path), *folders_above(path))):
                # Before this job has started anything, that was another run, of which the user has to hear.
                is_anothers = not self.watch.has_begun and change.was.digest and doubt <= SETTINGS
                return _REWRITTEN if is_anothers else ""
            spans = [*self._writes.spans, *((each.began, each.ended, each.reach) for each in open_spans)]
            reaches = [reach for began, ended, reach in spans if began <= change.latest and change.earliest <= ended]
        if doubt == UNSERVED:
            return "" if SCRIPT in reaches else _UNSERVED
        if doubt == MAYBE_OUTPUT:
            return "" if reaches else _UNSURE
        if not change.stamp and doubt <= CODE and SCRIPT not in reaches:  # the time is only its folder's
            return _HELD
        if any(reach <= doubt for reach in reaches) or (not change.stamp and doubt > LIKELY_SETTINGS):
            # From here on it counts as the job's own, whoever changes it next.
            self.hear(writes := Writes([path], []))
            self._outbox.post(from_agent.Wrote(writes))
            return _UNSURE if change.was.stamp and SCRIPT not in reaches else ""
        return _HELD

    def _fetch(self, baseline: Baseline, digests: set[str]) -> None:
        if wanted := sorted(digest for digest in digests if not baseline.has(digest)):
            self._outbox.post(from_agent.WantsFrozen(wanted))
            arrived = []
            while (frame := self._next_frame())[0] != wire.END:
                arrived.append(frame[1])
            for content in map(zlib.decompress, arrived):
                baseline.keep(selection.digest_of(content), content)

    def _write_copy(self, baseline: Baseline, change: Change) -> str:
        """Write a file's frozen content, and return the copy's path, or "" for a file that is new."""
        if not change.was.digest:
            return ""
        path = os.path.join(self._scratch, f"frozen-{change.was.digest}{os.path.splitext(change.path)[1]}")
        if not os.path.exists(path):
            write_whole(path, baseline.content(change.was.digest), 0o644)
            with contextlib.suppress(OSError):  # a script may compare times, to see whether a cache is up to date
                os.utime(path, ns=(time.time_ns(), int(change.was.stamp.split(":")[1])))
        return path

    def _publish(self) -> None:
        content = self.watch.address, self._compared_at, self._table, self._answers
        write_whole(os.path.join(self._scratch, _TABLE), marshal.dumps(content, 2))  # every Python reads version 2

    def _set_the_variables(self) -> None:
        """Lead the processes that are about to start to the table, and bring `held_back` up to date."""
        self.held_back.clear()
        self.held_back.update(
            {path: copy for path, (copy, _) in self._table.items() if copy not in ("", self._scratch)}
        )
        env = self._env
        env[frozen.VARIABLE] = os.path.join(self._scratch, _TABLE)
        if self._table and frozen.STARTUP_FOLDER not in env.get("PYTHONPATH", "").split(":"):
            env["PYTHONPATH"] = ":".join(filter(None, (frozen.STARTUP_FOLDER, env.get("PYTHONPATH"))))


def _shown(change: Change) -> str:
    name = os.path.relpath(change.path)
    name = change.path if name.startswith("../../") else name
    return name + (" (new)" if not change.was.stamp else "" if change.stamp else " (removed)")
