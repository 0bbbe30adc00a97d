"""The deep check: matrix products on every device, a connection between any two hosts, and all-reduces in pairs.

What looks slow or broken is tried again before it is named, and its best try counts. A wrong result stays.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ...config.job import Job
from ...diagnosis import fitness, hosts
from ...diagnosis.fitness import Measurements, Pair
from ...node.wire import from_agent, to_agent
from ...node.wire.records import Word
from ...node.wire.trials import WRONG, Meeting, Trial, Trials
from ...text.ranges import fold
from .. import pairing
from ..exchange import Exchange, Step
from ..roster import Node
from . import reaching
from .checking import PATIENCE, warn

_TRIES_IF_SLOW, _TRIES_IF_BROKEN, _FURTHER_ROUNDS = 3, 2, 6
_MOST_CALLS = 512  # by each host, of those that follow it


class DeepCheck:
    def __init__(self, exchange: Exchange, nodes: Sequence[Node]) -> None:
        self._exchange, self._nodes = exchange, {node.label: node for node in nodes}
        with_infiniband = {node.label for node in nodes if any(node.health.ports.values())}
        self.measured = Measurements(list(self._nodes), with_infiniband)
        self._tries = Counter[Pair]()

    def run(self) -> Step[None]:
        measured = self.measured
        yield from self._multiply(measured.hosts)
        for _ in range(_TRIES_IF_SLOW - 1):
            yield from self._multiply([host for host, _ in fitness.slow_devices(measured)])
        yield from self._connect_all()
        tested = [host for host in measured.hosts if measured.devices.get(host)]
        fit = [host for host in tested if not any(each.error for each in measured.devices[host])]
        yield from self._all_reduce([(host, host) for host in fit if self._gpus(host) > 1])
        for pairs in pairing.rounds(fit):
            yield from self._all_reduce([pair for pair in pairs if pair not in measured.links])
        for _ in range(_FURTHER_ROUNDS):
            broken = (pair for pair in self._suspects() if 0 < self._tries[pair] < _TRIES_IF_BROKEN)
            slow = (pair for pair in fitness.slow_links(measured) if self._tries[pair] < _TRIES_IF_SLOW)
            yield from self._all_reduce(pairing.at_once([*broken, *slow]))

    def _suspects(self) -> list[Pair]:
        within = (pair for pair, trial in self.measured.links.items() if trial.error and pair[0] == pair[1])
        return [*fitness.broken_links(self.measured), *within]

    def _gpus(self, host: str) -> int:
        return sum(trial.on_a_gpu for trial in self.measured.devices[host])

    def _trials(self, meetings: dict[str, Meeting | None]) -> Step[dict[str, Trials]]:
        """The agents time these themselves."""
        questions = {self._nodes[host]: to_agent.Try(meeting) for host, meeting in meetings.items()}
        replies = yield from self._exchange.ask(questions, from_agent.Tried)
        for node, reply in replies.items():
            if reply.trials.obstacle:
                self.measured.obstacles.setdefault(node.label, reply.trials.obstacle)
        return {node.label: reply.trials for node, reply in replies.items() if not reply.trials.obstacle}

    def _multiply(self, hosts: Sequence[str]) -> Step[None]:
        for host, trials in (yield from self._trials(dict.fromkeys(hosts))).items():
            both = zip(trials.each, self.measured.devices.get(host, trials.each), strict=False)
            self.measured.devices[host] = [max(tries, key=lambda each: (each.error, each.rate)) for tries in both]
            facts = self._nodes[host].facts
            if facts and facts.gpus and not any(each.on_a_gpu or each.error for each in trials.each):
                self.measured.obstacles.setdefault(host, "its torch was built without support for GPUs")

    def _connect_all(self) -> Step[None]:
        """This finds the one pair that cannot talk, whether or not the two are paired later."""
        ring = list(self._nodes.values())
        places = {node: place for place, node in enumerate(ring)}
        wanted = {node: [*ring[place + 1 :], *ring[:place]][:_MOST_CALLS] for node, place in places.items()}
        for gap in (yield from reaching.find_gaps(self._exchange, wanted)):
            first, second = sorted((gap.caller, gap.called), key=places.__getitem__)
            self._record((first.label, second.label), Trial(error=str(gap)))

    def _all_reduce(self, pairs: Sequence[Pair]) -> Step[None]:
        exchange, nodes = self._exchange, self._nodes
        self._tries.update(pairs)
        calls = yield from reaching.listen(exchange, [nodes[first] for first, _ in pairs])
        pairs = [pair for pair in pairs if nodes[pair[0]] in calls]
        questions = {nodes[second]: calls[nodes[first]] for first, second in pairs}
        probes = yield from exchange.ask(questions, from_agent.Probed, PATIENCE)
        yield from reaching.close_ports(exchange, calls)  # before anybody takes one for torch's
        meetings: dict[str, Meeting | None] = {}
        for first, second in pairs:
            if probe := probes.get(nodes[second]):
                if probe.reached:
                    meetings |= self._meetings(first, second, calls[nodes[first]], probe.reached)
                else:
                    self._record(
                        (first, second), Trial(error=str(reaching.Gap(nodes[second], nodes[first], probe.error)))
                    )
        answers = yield from self._trials(meetings)
        for pair in pairs:
            if all(host in answers for host in pair):
                self._judge(pair, answers)

    def _meetings(
        self, first: str, second: str, call: to_agent.Probe, routes: list[from_agent.Route]
    ) -> dict[str, Meeting]:
        route = next(each for address in call.addresses for each in routes if each.address == address)
        on_gpus = bool(self._gpus(first) and self._gpus(second))
        sizes = {host: self._gpus(host) if on_gpus else 1 for host in (first, second)}
        ends = {second: (sizes[first], route.own), first: (0, route.remote)}
        return {
            host: Meeting(Word(route.address), call.port, rank, sum(sizes.values()), on_gpus, Word(own))
            for host, (rank, own) in ends.items()
        }

    def _judge(self, pair: Pair, answers: dict[str, Trials]) -> None:
        trials = [trial for host in pair for trial in answers[host].each]
        if pair[0] != pair[1]:
            self.measured.reduced.update(pair)
            self.measured.on_tcp.update(host for host in pair if any(t.used == "Socket" for t in answers[host].each))
        self._record(pair, next((trial for trial in trials if trial.error), trials[0]))

    def _record(self, pair: Pair, trial: Trial) -> None:
        if all(self._nodes[host].linked for host in pair):  # else the loss explains it
            tries = self.measured.links.get(pair, trial), trial
            self.measured.links[pair] = max(tries, key=lambda each: (WRONG in each.error, each.rate))


def conclude(exchange: Exchange, job: Job, nodes: Sequence[Node], measured: Measurements) -> list[str]:
    """Leave the problems on the nodes and give the warnings. Return a line for each finding."""
    by_label, roster = {node.label: node for node in nodes}, exchange.roster
    problems, links = fitness.broken_hosts(measured), fitness.broken_links(measured)
    warnings = fitness.warnings(measured)
    lines = [f"{names}: {each.cause}" for names, each in hosts.folded(problems.items())]
    lines += (each.cause for each in links.values())
    lines += (f"{names}: {each.cause}" for names, each in hosts.folded(warnings))
    # One end of a broken link has to go: that with most such links, or the later one.
    counts, leaving = Counter(host for pair in links for host in pair), dict(problems)
    for pair, problem in links.items():
        if leaving.keys().isdisjoint(pair):
            leaving[max(reversed(pair), key=lambda host: (roster.may_leave(by_label[host]), counts[host]))] = problem
    if job.only_checks or not roster.can_go_on(also_without=(by_label[host] for host in leaving)):
        leaving = {host: problem for pair, problem in links.items() for host in pair} | leaving
    for node in nodes:
        node.deep_checked = True
        node.problem = node.problem or leaving.get(node.label)
    warn(exchange, warnings)
    if not (lines or job.only_checks or roster.troubled()):
        exchange.say(f"the deep check found nothing wrong with {fold(measured.hosts)}")
    return lines
