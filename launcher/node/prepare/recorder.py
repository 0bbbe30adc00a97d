"""The recorder: the process that watches one run of the `--prepare` command, and then writes its facts.

It runs beside the command, which stays the agent's own child. Its arguments are a file with its `Assignment`, a socket
to the agent, and a socket to the command's process, which waits before its exec. `recording.py` is the agent's side.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
from typing import Callable

from ..location import NODE_FOLDER
from ..observe import tracer
from ..observe.tracee import Tracee
from ..observe.uses import Sight, Uses, sight_of
from ..rank import frozen
from ..system import procs
from ..system.paths import is_below
from ..system.private_dir import node_dir
from ..wire.records import loads
from . import caveats, declared, facts, outputs, states, variables
from .claims import server_time
from .conclusions import Conclusions, as_served
from .earlier_run import EarlierRun
from .facts import Caveat, Fact, Heading
from .recording import OBSTRUCTED, SUCCEEDED, TRACED, Assignment


def main() -> None:
    for number in (*procs.STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)  # a scheduler signals every process, and the command may still need us
    assignment_fd, agent_fd, command_fd = map(int, sys.argv[1:])
    with open(assignment_fd, "rb") as file, socket.socket(fileno=agent_fd) as agent:
        try:
            with socket.socket(fileno=command_fd) as command:
                recorder = Recorder(loads(Assignment, file.read()))
                recorder.attach(command)
            recorder.follow(lambda: agent.sendall(OBSTRUCTED))
            recorder.write_facts(has_succeeded=agent.recv(1) == SUCCEEDED)
            agent.sendall(SUCCEEDED)
        except Exception as error:
            with contextlib.suppress(OSError):
                agent.sendall(os.fsencode(getattr(error, "strerror", None) or repr(error)))


class Recorder:
    """Making one reads the facts of the earlier run, and takes the state of what the user has declared."""

    def __init__(self, assignment: Assignment) -> None:
        self._assignment, self._uses = assignment, Uses()
        self._output, self._here = os.path.realpath(assignment.output), os.getcwd()
        self._present = states.Present(self._output)
        self._earlier = EarlierRun(assignment.state, self._output, assignment.command, self._present)
        self._began = server_time(assignment.state)
        self._declared = {pattern: self._sights_of(pattern) for pattern in assignment.inputs}
        self._named = {word: sight_of(word) for word in assignment.words if os.path.isfile(word)}
        self._is_obstructed = bool(assignment.obstruction)

    def _sights_of(self, pattern: str) -> dict[str, Sight]:
        paths = list(declared.files(pattern, self._output))
        sights = states.in_parallel(lambda path: self._present.sight_of(os.path.join(self._here, path)), paths)
        return dict(zip(paths, sights))

    def attach(self, command: socket.socket) -> None:
        """Trace the command's process, if possible. It goes on once it is told so, or the socket closes."""
        pid = int(command.recv(16))
        if why := self._assignment.obstruction or tracer.why_impossible() or _why_not_seized(pid):
            self._uses.cannot_see(why)
        else:
            command.sendall(TRACED)

    def follow(self, tell_the_agent: Callable[[], object]) -> None:
        """Return once the last traced process has ended."""

        def on_obstructed() -> None:
            if not self._is_obstructed:
                self._is_obstructed = True
                tell_the_agent()

        tracer.Tracer(self._uses, self._assignment.env, self._assignment.redo_maps, on_obstructed).run()

    def write_facts(self, has_succeeded: bool) -> None:
        """A failed try has facts too: a cache that it has filled may keep the next from reading the same inputs."""
        assignment, uses, earlier = self._assignment, self._uses, self._earlier
        self._present.frozen = frozen.copies(assignment.env)  # a module may have been held back since the start
        made, kept = outputs.sort_out(self._output, self._is_new, earlier.outputs, self._written_behind_links())
        all_outputs = set(map(self._present.path_of, (*made, *kept)))
        conclusions = Conclusions(
            uses, self._output, self._ignored(), variables.scratch_paths(assignment.env), all_outputs
        )
        inputs = [*conclusions.of_paths(has_succeeded), *conclusions.of_listings(), *conclusions.of_things_made()]
        if uses.unseen:
            inputs += conclusions.of_named(self._named)
        inputs = as_served(inputs, uses, self._present)
        files = [self._present.path_of(fact) for fact in inputs if fact.kind == facts.FILE and not fact.is_own]

        heading = Heading(
            facts.VERSION, assignment.command, self._here, assignment.program_folder,
            variables.conclude(uses, files, assignment.env, earlier.variables),
            looks_upwards=uses.looks_upwards, unseen=uses.unseen, obstructs_tracing=self._is_obstructed,
        )  # fmt: skip
        rewritten = {os.path.dirname(fact.path) for fact in made}
        in_use = [fact for fact in kept if os.path.dirname(fact.path) not in rewritten or self._is_in_use(fact)]
        of_caches = earlier.caveats_of_its_caches(uses, all_outputs) if has_succeeded else []
        heading.caveats = [*of_caches, *self._caveats(made, in_use, has_succeeded)]
        inputs = earlier.carry_over(inputs, uses, all_outputs, has_succeeded)
        left_over = {fact.path for fact in kept} - {fact.path for fact in in_use}
        results = [*made, *in_use, *(Fact(facts.LEFT_OVER, path) for path in sorted(left_over))]
        if has_succeeded:
            for pattern, first in self._declared.items():
                inputs += as_served(conclusions.of_declared(pattern, first), uses, self._present)
            inputs, results = (states.with_digests(each, self._present.source_of) for each in (inputs, results))
        facts.write(assignment.state, heading, [*inputs, *results])
        earlier.note_the_end()

    def _caveats(self, made: list[Fact], in_use: list[Fact], has_succeeded: bool) -> list[Caveat]:
        """Return the caveats about the outputs. `in_use` are those of earlier runs that the command has kept."""
        assignment, earlier, uses, name_of = self._assignment, self._earlier, self._uses, self._present.name_of
        if assignment.is_forced and has_succeeded:
            return []

        rewritten, kept = set(map(name_of, made)), set(map(name_of, in_use))

        def is_settled(caveat: Caveat, path: str) -> bool:
            if caveat.kind == caveats.MISSING:
                return bool(made)
            is_dropped = caveat.kind == caveats.UNFINISHED and path not in kept
            return is_dropped or path in rewritten or uses.is_own(os.path.join(self._here, path))

        found = [*caveats.still_open(earlier.caveats, is_settled)]
        found += caveats.raise_one(caveats.ALTERED, [name_of(fact) for fact in in_use if earlier.was_altered(fact)])
        if not has_succeeded:
            in_place = [fact for fact in made if self._present.path_of(fact) not in uses.put_in_place]
            return found + caveats.of_a_failed_try(in_place, name_of)
        if assignment.cause:  # a command that has made something may rightly have kept the rest
            return found + caveats.raise_one(caveats.STALE, sorted(kept), assignment.cause, lasts=not made)
        gone = [] if made else [facts.label(path, self._here) for path in earlier.vanished()]
        return found + caveats.raise_one(caveats.MISSING, gone)

    def _written_behind_links(self) -> list[str]:
        """Return the files that the command has written where a link in its folder leads, as to a larger disk."""
        links = (path for path in self._uses.links if is_below(path, self._output))
        targets = tuple(os.path.realpath(path) + "/" for path in links if os.path.isdir(path))
        written = (path for path in self._uses.written if path.startswith(targets) and not is_below(path, self._output))
        return [path for path in written if os.path.isfile(path) and outputs.is_a_result(path)]

    def _ignored(self) -> list[str]:
        """Return launch's own folders, and the files in which Hugging Face's client keeps its login and its notes."""
        home = self._assignment.env.get("HF_HOME") or os.path.expanduser("~/.cache/huggingface")
        home = os.path.realpath(home)
        hidden = (path for path in self._uses.seen if path.startswith(home + "/."))
        hubs = f"{home}/token", f"{home}/stored_tokens", *hidden
        return list(map(os.path.realpath, (os.path.dirname(NODE_FOLDER), node_dir(), *hubs)))

    def _is_new(self, path: str, changed_at: float) -> bool:
        return self._uses.is_own(path) or (bool(self._uses.unseen) and changed_at >= self._began)

    def _is_in_use(self, kept: Fact) -> bool:
        """Tell whether the command may know of an earlier output that it has not written again."""
        uses, path = self._uses, self._present.path_of(kept)
        return bool(uses.unseen) or path in uses.seen or path in uses.links or os.path.dirname(path) in uses.listed_for


def _why_not_seized(pid: int) -> str:
    try:
        Tracee(pid).seize()
    except OSError:
        return "ptrace is not allowed here"
    return ""
