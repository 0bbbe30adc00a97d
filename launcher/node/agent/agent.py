"""The agent: one on each node, doing what the controller says and stopping its ranks once it hears no more."""

from __future__ import annotations

import json
import os
import signal
import sys
import threading
import time
from typing import TYPE_CHECKING

from ..checks.survey import Survey
from ..processes.child import Child
from ..processes.command import Command, memory_file
from ..processes.stacks import StackRequest
from ..processes.supervisor import Supervisor
from ..system import forensics, network, procs, strays
from ..system.private_dir import NodeError
from ..wire import frames
from ..wire.channel import Channel
from ..wire.frames import Message, ProtocolError
from ..wire.loop import Loop
from ..wire.outbox import Outbox
from . import ranks

if TYPE_CHECKING:
    from ..prepare.preparer import Preparer
    from ..processes.preload import Preloader

_ALWAYS = ("beat", "pause", "bye", "credit", "stop", "signal", "dump")
_FOR_THE_SPEC = 600.0  # the controller may be importing from a slow disk
_FOR_THE_CHECKS = 120.0  # they take milliseconds on a healthy host
_WORDS = ("run_id", "nonce", "token", "master_addr", "own_addr")


def serve(link: tuple[int, int], agent_id: str) -> None:
    procs.adopt_orphans()
    loop = Loop()
    if "LAUNCH_DIAL" in os.environ:
        channel = Channel(loop, *[_dial_back(json.loads(os.environ["LAUNCH_DIAL"]))] * 2)
    else:
        channel = Channel(loop, *link)
        channel.write(frames.MARKER)
    agent = Agent(loop, channel, agent_id)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    loop.run_until(lambda: agent.finished)
    loop.run_until(lambda: not channel.backed_up, timeout=0.5)


def _dial_back(listener: Message) -> int:
    """Under srun, reach the controller by the address that srun itself uses."""
    from ..wire.handshake import Refused, dial

    problems = []
    for host in filter(None, (os.environ.get("SLURM_LAUNCH_NODE_IPADDR"), listener["host"])):
        for tries_left in reversed(range(10)):
            try:
                return dial(
                    host, listener["port"], listener["token"], {"name": os.environ.get("SLURMD_NODENAME")}
                ).detach()
            except (OSError, Refused, ProtocolError) as error:
                if not (tries_left and isinstance(error, (ConnectionResetError, BrokenPipeError))):  # a crowded port
                    problems.append(f"{host}: {error}")
                    break
    print(
        f"launch-agent: cannot reach the launcher on port {listener['port']} ({'; '.join(problems)})", file=sys.stderr
    )
    os._exit(1)


class Agent:
    def __init__(self, loop: Loop, channel: Channel, agent_id: str) -> None:
        self.finished = False
        self._loop, self._channel, self._id = loop, channel, agent_id
        self._outbox = Outbox(loop, channel)
        self._supervisor = Supervisor(self._outbox)
        self._spec: Message = {}
        self._survey: Survey | None = None
        self._preparer: Preparer | None = None
        self._preloader: Preloader | None = None
        self._master_port: network.MasterPort | None = None
        self._payloads: dict[int, int] = {}
        self._payload_due = 0  # bytes
        self._lease = 0.0  # until when its processes may live, unless it is paused
        self._stdin: int | None = None
        self._signalled_at: dict[int, float] = {}
        self._paused = False
        # A spare node of an allocation hears nothing until it is needed.
        self._patience = float("inf") if "LAUNCH_DIAL" in os.environ else _FOR_THE_SPEC
        self._leaving = self._faulty = False
        loop.on_error = self._on_own_error
        channel.on_frame = self._on_frame
        channel.on_close = self._leave
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
            loop.on_signal(number, self._told_to_stop)
        for number in (signal.SIGUSR1, signal.SIGUSR2):
            loop.on_signal(number, lambda received: self._signalled_at.update({received: loop.now}))
        loop.every(forensics.SAMPLE_PERIOD, self._tick)

    def _tick(self) -> None:
        if self._supervisor.children:
            forensics.gauges.sample()
        silent = self._loop.now - self._channel.heard > self._patience
        if not self._paused and (silent or (self._supervisor.children and self._loop.now > self._lease)):
            self._leave("it lost touch with the launcher")

    def _on_own_error(self, error: Exception) -> None:
        """The controller orders a stop as usual. If that is what is broken, the guardian ends it all in time."""
        if not self._faulty:
            import traceback

            self._faulty = True
            limit = self._spec.get("grace", 0) + procs.KILL_PATIENCE
            self._loop.later(frames.ORPHAN_GRACE if self._leaving else limit, self._finish)
            self._outbox.send("fault", traceback="".join(traceback.format_exception(None, error, error.__traceback__)))

    def _finish(self) -> None:
        self.finished = True

    def _told_to_stop(self, number: int) -> None:
        if number == signal.SIGTERM and self._spec.get("scheduled"):
            self._supervisor.already_told = True
            self._outbox.send("signalled", number=number)
        else:
            self._leave(
                "its guardian died" if number == signal.SIGHUP else f"its agent got {signal.Signals(number).name}"
            )

    def _leave(self, reason: str) -> None:
        if self._leaving:
            return
        self._leaving = True
        if reason:
            self._outbox.send("leaving", reason=reason)
        self._outbox.grant(1 << 60)  # nobody will read it, and a rank must not block on its way out

        def finish(_: object) -> None:
            if self._preparer:
                cleaner = threading.Thread(target=self._preparer.close, daemon=True)
                cleaner.start()
                cleaner.join(2)
            self._finish()

        if self._preparer:
            self._preparer.cancel()
        if self._survey:
            self._supervisor.stop(finish, frames.ORPHAN_GRACE)
        else:
            finish(None)

    def _on_frame(self, kind: int, rank: int, body: bytes) -> None:
        if self._leaving:
            return
        if kind == frames.STDIN:
            self._feed(body)
        elif kind == frames.PAYLOAD and self._payload_due:
            if rank not in self._payloads:
                self._payloads[rank] = memory_file()
            with open(self._payloads[rank], "ab", closefd=False) as file:
                file.write(body)
            self._payload_due -= len(body)
            self._survey_when_briefed()
        elif not self._spec:
            self._begin(frames.decode(body, {"spec": {}}))
        else:
            message = frames.decode(body, frames.TO_AGENT)
            name = message["type"]
            fields = {key: message[key] for key in frames.TO_AGENT[name]}
            if not all(frames.is_word(fields[key]) for key in _WORDS if key in fields):
                raise ProtocolError(f"a malformed {name!r} message")
            if not (self._survey or name in _ALWAYS) or (
                name in ("mark", "look", "prepare", "verify") and not self._preparer
            ):
                raise ProtocolError(f"{name!r} out of turn")
            getattr(self, "_on_" + name)(**fields)

    def _begin(self, spec: Message) -> None:
        """Beats start at once, since a function's payload may take long to follow."""
        self._spec, self._payload_due, self._patience = spec, spec["payload_bytes"], spec["node_timeout"]
        self._outbox.grant(spec["window"])
        self._outbox.send("hello", agent_id=self._id)
        self._beat()
        self._loop.every(spec["beat"], self._beat)
        self._survey_when_briefed()

    def _beat(self) -> None:
        self._outbox.beat(self._paused, self._supervisor.expects_output())

    def _survey_when_briefed(self) -> None:
        if not self._payload_due:
            patience = float("inf") if self._spec["setup"] else _FOR_THE_CHECKS
            self._loop.background_within(patience, self._take_survey, self._surveyed)

    def _show_setup(self, text: bytes) -> None:
        while self._outbox.room <= 0:
            time.sleep(0.05)
        sent = threading.Event()
        self._loop.post(lambda: self._outbox.output(frames.STDERR, frames.SETUP, text))
        self._loop.post(sent.set)
        sent.wait()

    def _take_survey(self) -> Survey | NodeError:
        try:
            if count := strays.sweep_after_the_dead():
                self._outbox.note(f"ended {count} of an earlier job's processes, which had outlived it", warning=True)
            survey = Survey(self._spec, self._id, self._show_setup)
            if self._spec["preload"]:
                from ..processes import preload  # noqa: F401  (here, since the loop must not import)
            if self._spec["prepare"] and self._spec["prepare"]["words"]:
                from ..prepare.preparer import Preparer

                self._preparer = Preparer(self._supervisor, survey, self._payloads.get(frames.PREPARE))
        except NodeError as error:
            return error
        except OSError as error:
            return NodeError(f"cannot be checked: {error}")
        return survey

    def _surveyed(self, survey: Survey | NodeError | None) -> None:
        fix = "Look for a hung file system or GPU driver on it."
        survey = survey or NodeError(f"its checks did not finish within {_FOR_THE_CHECKS:.0f} s", fix)
        facts, errors = (None, [survey]) if isinstance(survey, NodeError) else (survey.facts, survey.trouble)
        self._outbox.send("ready", facts=facts, trouble=[{"cause": e.cause, "fix": e.fix} for e in errors])
        if isinstance(survey, Survey) and not self._leaving:
            self._survey = survey
            self._supervisor.begin()
            if self._spec["preload"] and not errors:
                from ..processes.preload import Preloader

                self._preloader = Preloader(self._supervisor, self._spec, survey.python, ranks.node_environment(survey))

    def _on_beat(self, until: float) -> None:
        left = until - time.monotonic()
        if self._paused:  # this beat may have waited all that time
            left = max(left, self._patience)
        self._lease, self._paused = max(self._lease, self._loop.now + left), False

    def _on_pause(self) -> None:
        self._paused = True
        self._outbox.send("pause")

    def _on_bye(self) -> None:
        self._leave("")

    def _on_credit(self, bytes: int) -> None:
        self._outbox.grant(bytes)

    def _on_dump(self, number: int, ending: bool) -> None:
        children = [child for child in self._supervisor.running() if child.pid]
        env = self._survey.env if self._survey else {}
        StackRequest(
            self._loop, children, env, ending, lambda found: self._outbox.send("stacks", number=number, ranks=found)
        )

    def _on_signal(self, number: int) -> None:
        def relay() -> None:
            # `scancel --full` signals every process, so the ranks have had it if this agent has.
            if not (self._spec["scheduled"] and self._loop.now - self._signalled_at.get(number, -9) < 1):
                for child in self._supervisor.running():
                    if child.rank >= 0:
                        child.signal(number)

        self._loop.later(0.5 if self._spec["scheduled"] else 0, relay)

    def _on_listen(self, port: int, avoid: list[int]) -> None:
        assert self._survey
        self._release_master_port()
        try:
            self._master_port = network.MasterPort(self._loop, port, avoid)
        except (OSError, OverflowError) as error:
            reason = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else str(error)
            self._outbox.send("listening", port=port, addresses=[], nonce="", error=reason.lower())
            return
        addresses = network.candidates(self._survey.own_addresses)
        self._outbox.send(
            "listening", port=self._master_port.port, addresses=addresses, nonce=self._master_port.nonce, error=""
        )

    def _release_master_port(self) -> None:
        if self._master_port:
            self._master_port.close()
            self._master_port = None

    def _on_probe(self, addresses: list[str], port: int, nonce: str) -> None:
        self._loop.background(
            lambda: network.probe(addresses[:17], port, nonce), lambda found: self._outbox.send("probed", **found)
        )

    def _on_mark(self, nonce: str, index: int) -> None:
        preparer = self._preparer
        assert preparer
        self._loop.background(lambda: preparer.leave_nonce(nonce, index), lambda _: self._outbox.send("marked"))

    def _on_look(self, nonce: str) -> None:
        preparer = self._preparer
        assert preparer
        self._loop.background(
            lambda: preparer.first_nonce(nonce), lambda first: self._outbox.send("looked", first=first)
        )

    def _on_prepare(self, run_id: str, accept: list[str]) -> None:
        assert self._preparer
        self._preparer.prepare(run_id, accept)

    def _on_verify(self, token: str) -> None:
        assert self._preparer
        self._preparer.verify(token)

    def _on_start(self, **layout: object) -> None:
        assert self._survey
        if self._supervisor.children:
            raise ProtocolError("'start' out of turn")
        self._release_master_port()
        forensics.gauges.reset()
        starts = []
        for local in range(self._survey.ranks):
            error_file = os.path.join(self._survey.upkeep.scratch, f"error-{layout['attempt']}-{local}.json")
            command = ranks.command(self._survey, layout, local, error_file)
            rank, stdin = int(command.env["RANK"]), None
            if rank == self._spec["debug_rank"]:
                stdin, self._stdin = os.pipe()
                self._outbox.send("fed")
            shimmed, grace = self._spec["mode"] != "program", self._spec["grace"]
            child = Child(self._outbox, rank, shimmed=shimmed, grace=grace, payload=self._payloads.get(0), stdin=stdin)
            child.error_file = error_file
            self._supervisor.children.append(child)
            starts.append((child, command))
        self._loop.background(self._restore, lambda trouble: self._spawn(starts, trouble))

    def _restore(self) -> NodeError | None:
        assert self._survey
        try:
            self._survey.upkeep.restore()
        except OSError as error:
            return NodeError(f"cannot put back its agent's code: {error}", "Free some space, or set LAUNCH_NODE_DIR.")
        except NodeError as error:
            return error
        return None

    def _spawn(self, starts: list[tuple[Child, Command]], trouble: NodeError | None) -> None:
        try:
            for child, command in () if trouble else starts:
                if self._preloader:
                    self._preloader.start(child, command)
                elif child.returncode is None:  # else it was stopped meanwhile
                    child.spawn(command)
        except OSError as error:
            fix = "Check its free memory and the limit on processes (`ulimit -u`), or start fewer ranks."
            trouble = NodeError(f"cannot start a rank: {error.strerror}", fix)
        if trouble:
            self._outbox.send("unable", cause=trouble.cause, fix=trouble.fix)

    def _on_stop(self, grace: float, signal: int, term_if_handled: bool) -> None:
        if self._preparer:
            self._preparer.cancel()

        def idle(survivors: list[int]) -> None:
            self._outbox.send("idle", survivors=survivors)

        if not self._survey:
            idle([])
        elif self._spec["scheduled"] and grace > 1 and self._supervisor.running() and not self._supervisor.already_told:
            # Slurm's own SIGTERM may still be on its way, and a rank must not get two.
            self._loop.later(0.5, lambda: self._supervisor.stop(idle, grace - 0.5, signal, term_if_handled))
        else:
            self._supervisor.stop(idle, grace, signal, term_if_handled)

    def _feed(self, data: bytes) -> None:
        """Pass the launcher's stdin to the debugged rank, one piece at a time. An empty piece is its end."""
        fd = self._stdin
        if fd is None:
            return
        if not data:
            self._stdin = None
            os.close(fd)
            return

        def write() -> bool:
            try:
                return os.write(fd, data) == len(data)
            except OSError:
                return False

        self._loop.background(write, lambda taken: self._outbox.send("fed") if taken else None)
