"""A running job's socket in the user's private folder, on which it answers commands such as `launch stop`.

The launcher listens on it, and `launch ps`, `top`, `stacks`, `signal` and `stop` connect from another terminal. This
module has their requests, the answers, and the listening side.
"""

from __future__ import annotations

import contextlib
import functools
import os
import socket
import threading
import time
from collections.abc import Callable, Sequence

from ..archive.series import Series
from ..control.usage import shares_of
from ..node.errands import job_socket
from ..node.system.private_dir import NodeError, node_dir
from ..node.wire import messages, to_agent
from ..node.wire.channel import Channel
from ..node.wire.evidence import RankStack
from ..node.wire.from_agent import ProfilePiece
from ..node.wire.progress import Reading
from ..node.wire.records import Record, Word, dumps, unreachable
from ..results import Finding, SlowRank
from .controller import Controller
from .frontend import Frontend


# The requests. Each is answered by one line of JSON.
class Status(Record):
    pass


class Stacks(Record):
    pass


class Stop(Record):
    pass


class Top(Record):
    pass


class SoFar(Record):
    """Send the job's series, with what its report would say by now."""


class StartProfile(Record):
    """As the order of that name to the agents. The answer is a `ProfilePiece` for each rank that is asked."""

    name: Word
    steps: int
    ranks: list[int]


class ReadProfile(Record):
    """As the order of that name to an agent. The answer is a list of one `ProfilePiece`."""

    name: Word
    rank: int
    offset: int


class Signal(Record):
    """Send a signal to the ranks. Unless it `may_kill`, those without a handler are spared."""

    number: int
    may_kill: bool


class Signalled(Record):
    """The answer to `Signal`."""

    stage: str
    is_led_here: bool  # this launcher is the job's controller, and not a follower
    ranks: int  # how many ranks got the signal
    spared: list[int]


STAGES_WITH_RANKS = "train", "exec"
Request = Status | Stacks | Stop | Top | SoFar | StartProfile | ReadProfile | Signal


class JobStatus(Record):
    """The answer to `Status`. A launcher that is suspended cannot answer, and only that is known of it."""

    stage: str
    pid: int | None = None
    age: float | None = None
    command: str = ""
    hosts: str = ""
    ranks: int = 0


class RankRow(Record):
    """A rank's `Reading`, with its host, and with shares as the report has them."""

    rank: int
    host: str
    steps: int | None
    steps_per_second: float | None
    waiting: float | None
    memory: int | None
    gpu_use: float | None
    gpu_memory: int | None
    at: str | None
    shares: dict[str, float | None] | None = None


class Snapshot(Record):
    """The answer to `Top`: the job's progress, and the readings of each rank."""

    stage: str
    steps: int | None
    steps_per_second: float | None
    idle: float | None
    ranks: list[RankRow]
    slow: list[SlowRank]
    findings: Sequence[Finding] = ()
    shares: dict[str, float | None] | None = None  # of the ranks' recent time
    unsure_shares: Sequence[str] = ()


def _remove(path: str) -> str:
    """Remove a socket's file, and return "", the path that stands for having none."""
    with contextlib.suppress(OSError):
        os.unlink(path)
    return ""


class ControlSocket:
    """Listens for the requests of commands, and has the frontend answer them.

    A job that cannot have a socket still runs. A thread keeps the socket in place, since /tmp may be cleaned, and since
    a follower learns its run's id only when it has joined.
    """

    def __init__(self, frontend: Frontend, stop: Callable[[], object]) -> None:
        self._frontend, self._stop, self._began = frontend, stop, time.time()
        self._callers: set[Channel] = set()
        self._server: socket.socket | None = None
        self._closed = threading.Event()
        self._keeper = threading.Thread(target=self._keep, daemon=True)
        self._keeper.start()

    @property
    def listening(self) -> bool:
        return self._server is not None

    def close(self) -> None:
        self._closed.set()
        self._keeper.join(2)
        self._answer_on(None)
        for channel in self._callers:
            channel.close()

    def _keep(self) -> None:
        """On the thread: keep a socket under the run's current id until `close`, and make it anew if it goes."""
        path, run_id = "", None
        while not self._closed.is_set():
            if run_id != (wanted := self._frontend.answers_for):
                path, run_id = _remove(path), wanted
            if run_id and not os.path.exists(path):
                with contextlib.suppress(OSError, NodeError):
                    path = self._listen(run_id)
            self._closed.wait(1 if self._frontend.keeper.recorder or not run_id else 0.1)
        _remove(path)

    def _listen(self, run_id: str) -> str:
        """Make the socket and return its path. Return "" if the job's first launcher has it, on this same machine."""
        path = os.path.join(node_dir("runs"), run_id + ".sock")
        if not isinstance(self._frontend, Controller) and os.path.exists(path):
            return ""
        with contextlib.ExitStack() as undo:
            folder = os.open(node_dir("runs"), os.O_RDONLY)
            undo.callback(os.close, folder)
            server = undo.enter_context(socket.socket(socket.AF_UNIX))
            draft = job_socket.address(folder, run_id + ".new")
            server.bind(draft)
            os.chmod(draft, 0o600)
            server.listen(16)
            os.rename(draft, path)  # only once it listens, since `launch ps` removes a socket that refuses connections
            self._frontend.loop.post(functools.partial(self._answer_on, server.dup()))
        return path

    def _answer_on(self, server: socket.socket | None) -> None:
        """On the loop: accept callers on this socket in place of the last one, or on none."""
        if self._server:
            self._frontend.loop.discard(self._server.detach())
        if server and self._closed.is_set():
            server.close()
            server = None
        self._server = server
        if server:
            server.setblocking(False)
            self._frontend.loop.watch(server.fileno(), lambda: self._accept(server))

    def _accept(self, server: socket.socket) -> None:
        with contextlib.suppress(OSError):
            channel = Channel(self._frontend.loop, server.accept()[0].detach())
            self._callers.add(channel)
            channel.on_close = lambda _: self._callers.discard(channel)
            channel.on_frame = lambda _kind, _rank, body: self._serve(channel, messages.decode(body, Request))

    def _serve(self, channel: Channel, request: Request) -> None:
        def reply(
            answer: JobStatus | Snapshot | Signalled | Series | list[RankStack] | list[ProfilePiece] | None,
        ) -> None:
            channel.write(dumps(answer).encode() + b"\n")

        match request:
            case Status():
                reply(self._status())
            case Stacks():
                self._frontend.stacks(reply)
            case Top():
                self._frontend.readings(lambda found: reply(self._snapshot(found)))
            case SoFar():
                reply(self._frontend.series())
            case StartProfile():
                self._frontend.profile(functools.partial(to_agent.StartProfile, **vars(request)), None, reply)
            case ReadProfile():
                self._frontend.profile(functools.partial(to_agent.ReadProfile, **vars(request)), request.rank, reply)
            case Signal():
                self._signal(request, reply)
            case Stop():
                self._stop()  # the caller waits for the socket to close
            case _:
                unreachable(request)

    def _signal(self, request: Signal, reply: Callable[[Signalled], object]) -> None:
        stage, _, ranks, *_ = self._frontend.overview()
        if stage not in STAGES_WITH_RANKS or not ranks:
            reply(Signalled(stage, bool(ranks), 0, []))
        elif request.may_kill:
            self._frontend.relay(request.number, may_kill=True)
            reply(Signalled(stage, True, ranks, []))
        else:
            self._frontend.signal_those_that_survive(
                request.number, lambda signalled, spared: reply(Signalled(stage, True, len(signalled), spared))
            )

    def _status(self) -> JobStatus:
        job, (stage, hosts, ranks, *_) = self._frontend.job, self._frontend.overview()
        return JobStatus(stage, os.getpid(), time.time() - self._began, job.title_with_args, hosts, ranks)

    def _snapshot(self, found: list[tuple[str, Reading]]) -> Snapshot:
        overview = self._frontend.overview()
        rows = [_row(host, reading) for host, reading in found]
        # A rank's CPU may be many steps ahead of its GPU, so the job is only as far as the rank that is behind.
        last = min((row for row in rows if row.steps), key=lambda row: row.steps or 0, default=None)
        steps, rate = (last.steps, last.steps_per_second) if last else (None, None)
        snapshot = Snapshot(overview.stage, steps, rate, overview.idle, rows, list(overview.slow), overview.findings)
        splits = [reading.split for _, reading in found if reading.split]
        snapshot.shares = shares_of([split.seconds for split in splits])
        snapshot.unsure_shares = sorted({phase for split in splits for phase in split.unsure})
        return snapshot


def _row(host: str, reading: Reading) -> RankRow:
    fields = {name: value for name, value in vars(reading).items() if name != "split"}
    return RankRow(**fields, host=host, shares=shares_of([reading.split.seconds]) if reading.split else None)
