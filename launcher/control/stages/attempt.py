"""The train stage: one attempt, from starting the ranks until every one of them is gone."""

from __future__ import annotations

import dataclasses
import math
import signal

from ...config.job import Job
from ...diagnosis import hosts
from ...diagnosis.outcome import Fate
from ...events import RankExited
from ...node.wire.protocol import Message
from ...results import RankResult, Verdict
from ..exchange import Exchange, Step
from ..outcomes import Tally
from ..roster import Node

SETTLE = 5.0  # a victim often fails first; this is how long the culprit has to show itself
GATHER = 1.0  # after a real failure, for the ranks that are about to fail in the same way
_BENIGN_AFTER_WARNING = ("exit-code", "killed", "peer-lost", "collective-timeout")


class Attempt:
    def __init__(self, exchange: Exchange, job: Job) -> None:
        self._exchange, self._job = exchange, job
        self.nodes = list(exchange.roster.active)
        self.tally = Tally([Fate(rank, node.label) for node in self.nodes for rank in node.ranks])
        self.lost: list[Node] = []
        self.running = True
        self._quiet: set[Node] = set()  # for as long as --hang-timeout, by their own word
        self._dumps: dict[int, Message] = {}
        self._hung = False

    def receive(self, node: Node, message: Message) -> None:
        if message["rank"] in node.ranks:
            fate = self.tally.fates[message["rank"]]
            news = message["type"] == "exited" and fate.returncode is None
            self.tally.record(fate, message, self._exchange.now)
            if news:
                self._exchange.emit(RankExited(node.label, fate.rank, message["returncode"]))

    def heard_beat(self, node: Node, quiet: float) -> None:
        """Agents time the silence, since output that is still on its way is none."""
        if self._job.debug_rank is None and quiet >= (self._job.hang_timeout or math.inf):
            self._quiet.add(node)
        else:
            self._quiet.discard(node)

    def lose(self, node: Node) -> None:
        """A host whose ranks have all exited is no loss to the attempt."""
        if node in self.nodes and any(self.tally.fates[rank].returncode is None for rank in node.ranks):
            self.lost.append(node)
        elif node in self.nodes:
            self._quiet.add(node)

    def watch(self) -> Step[None]:
        """Wait until the attempt has succeeded, or has failed and the evidence is in."""
        exchange, tally = self._exchange, self.tally
        while not (tally.failures or self.lost or tally.exited == len(tally.fates)):
            if len(self._quiet) == len(self.nodes):
                self._hung = True
                yield from self._take_stacks()
                return
            yield from exchange.pause(tally.explain_wait(exchange, self._job.grace))
        while tally.silent and not self.lost and exchange.now < (deadline := self._settle_deadline()):
            yield from exchange.pause(deadline)
        if tally.silent and not tally.own_errors and not self.lost:
            yield from self._take_stacks()

    def _settle_deadline(self) -> float:
        tally = self.tally
        # Nobody has just died when a collective times out: it took minutes. The stacks tell more.
        sooner = next(reversed(tally.own_errors.values()), next(iter(tally.timeouts.values()), math.inf))
        return min(next(iter(tally.errors.values())) + SETTLE, sooner + GATHER)

    def _take_stacks(self) -> Step[None]:
        timeout = self._job.node_timeout + SETTLE
        question = {"type": "dump", "number": 0, "ending": True}
        replies = yield from self._exchange.ask(dict.fromkeys(self.nodes, question), "stacks", timeout)
        for node, reply in replies.items():
            for dump in reply["ranks"]:
                if dump["rank"] in node.ranks and not self.tally.fates[dump["rank"]].order:
                    self._dumps[dump["rank"]] = dump

    def await_checkpoints(self, seconds: float) -> Step[None]:
        """After Slurm's warning: let ranks save and leave. One that leaves makes victims, which mean nothing."""
        exchange, tally = self._exchange, self.tally
        stop = exchange.stop
        yield from exchange.until(lambda: tally.exited == len(tally.fates) or exchange.stop is not stop, seconds, False)

    def failed_despite_warning(self) -> bool:
        return any(fate.cause and fate.cause.kind not in _BENIGN_AFTER_WARNING for fate in self.tally.fates)

    @property
    def failed(self) -> bool:
        return bool(self.tally.failures or self.lost or self._hung)

    def verdict(self) -> Verdict | None:
        fates = self.tally.fates
        if not self.failed:
            return None
        gone = {rank for node in self.lost for rank in node.ranks}
        # A machine that goes down signals its ranks first, and that is no cause of its own.
        real = (
            fate
            for fate in fates
            if fate.cause and fate.cause.blame == "own" and not (fate.rank in gone and fate.cause.kind == "killed")
        )
        if self.lost and not any(real) and not (self._hung and self._dumps.keys() >= gone):
            found = [(node.label, node.problem) for node in self.lost if node.problem]
            return dataclasses.replace(hosts.verdict(found, "train", gone), aftermath="All other ranks were stopped.")
        return self.tally.verdict("train", self._dumps, self._job.hang_timeout if self._hung else None)

    def told_from_outside(self, verdict: Verdict) -> bool:
        """Tell whether the ranks died of a signal that was meant for the whole job."""
        told = (-signal.SIGTERM, -signal.SIGINT, -signal.SIGHUP, -self._job.requeue_signal)
        return verdict.returncode in told or verdict.kind in (
            "exit-code",
            "peer-lost",
            "rank-exited-early",
            "host-lost",
        )

    def results(self, verdict: Verdict | None) -> list[RankResult]:
        culprits = set(verdict.ranks if verdict else ())

        def role(fate: Fate) -> str:
            if fate.rank in culprits:
                return "culprit"
            if fate.cause and (not verdict or verdict.kind != "interrupted"):
                return "victim" if fate.cause.blame != "own" or not culprits else "culprit"
            return "ok" if fate.finished else "stopped"

        return [RankResult(fate.rank, fate.host, fate.returncode, role(fate)) for fate in self.tally.fates]
