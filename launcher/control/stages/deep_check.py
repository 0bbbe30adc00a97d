"""The deep check, which tests the hosts' GPUs and network under load, for `launch check --deep` and --deep-check.

It runs in the controller, which only says what to measure: the agent on each host does the work. One measurement is
called a trial. There are three parts:

1. Every device multiplies matrices, which shows one that is slow or computes wrongly.
2. Every host opens a TCP connection to the others, which shows a pair that cannot talk.
3. Pairs of hosts run an all-reduce, which shows a slow or broken link. A host paired with itself tests the links
   between its own GPUs.

What looks slow or broken is tried again, and its best try counts. But a wrong result is never forgiven. `DeepCheck`
takes the measurements, diagnosis/fitness.py interprets them, and `conclude` decides which hosts must leave.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from ...config.job import Job
from ...diagnosis import fitness, hosts
from ...diagnosis.fitness import Measurements, Pair
from ...node.wire import from_agent, to_agent
from ...node.wire.records import Word
from ...node.wire.trials import AllReducePart, Trial, Trials
from ...text.ranges import fold
from .. import pairing
from ..exchange import Exchange, Resumable
from ..host_state import Checkup
from ..roster import Node
from . import reaching
from .checking import ANSWER_TIMEOUT, warn

_TRIES_IF_SLOW, _TRIES_IF_BROKEN = 3, 2
_RETRY_ROUNDS = 6  # rounds in which bad links are tried again. A host is in at most one pair in a round
_MOST_CONNECTIONS = 512  # each host connects to at most this many of the hosts that follow it in the list


class DeepCheck:
    """One run of the deep check on some hosts. `run` fills in `measured`, where hosts go by their labels.

    Methods that return a `Resumable` are generators, which yield while they wait for the agents' answers.
    """

    def __init__(self, exchange: Exchange, nodes: Sequence[Node]) -> None:
        self._exchange, self._nodes = exchange, {node.label: node for node in nodes}
        with_infiniband = {node.label for node in nodes if any(node.health.ports.values())}
        self.measured = Measurements(list(self._nodes), with_infiniband)
        self._tries = Counter[Pair]()  # how often each pair's link has been measured

    def run(self) -> Resumable[None]:
        """Measure the devices, then the links of the hosts whose devices work, and then try the bad links again."""
        measured = self.measured
        yield from self._measure_devices(measured.hosts)
        for _ in range(_TRIES_IF_SLOW - 1):
            yield from self._measure_devices([host for host, _ in fitness.slow_devices(measured)])
        yield from self._test_connections()
        tested = [host for host in measured.hosts if measured.devices.get(host)]
        fit = [host for host in tested if not any(each.error for each in measured.devices[host])]
        yield from self._measure_links([(host, host) for host in fit if self._gpu_count(host) > 1])
        for pairs in pairing.rounds(fit):
            yield from self._measure_links([pair for pair in pairs if pair not in measured.links])
        for _ in range(_RETRY_ROUNDS):
            broken = (pair for pair in self._broken_pairs() if 0 < self._tries[pair] < _TRIES_IF_BROKEN)
            slow = (pair for pair in fitness.slow_links(measured) if self._tries[pair] < _TRIES_IF_SLOW)
            yield from self._measure_links(pairing.at_once([*broken, *slow]))

    def _broken_pairs(self) -> list[Pair]:
        """List the pairs whose link has failed, between two hosts or among one host's GPUs."""
        within = (pair for pair, trial in self.measured.links.items() if trial.error and pair[0] == pair[1])
        return [*fitness.broken_links(self.measured), *within]

    def _gpu_count(self, host: str) -> int:
        return sum(trial.on_a_gpu for trial in self.measured.devices[host])

    def _run_trials(self, meetings: dict[str, AllReducePart | None]) -> Resumable[dict[str, Trials]]:
        """Have each host run its part of an all-reduce, or matrix products where it has None, and return the results.

        A host that cannot run trials is left out, and its reason is noted. There is no time-out here, since the agents
        have their own.
        """
        questions = {self._nodes[host]: to_agent.Try(meeting) for host, meeting in meetings.items()}
        replies = yield from self._exchange.ask(questions, from_agent.Tried)
        for node, reply in replies.items():
            if reply.trials.obstacle:
                self.measured.obstacles.setdefault(node.label, reply.trials.obstacle)
        return {node.label: reply.trials for node, reply in replies.items() if not reply.trials.obstacle}

    def _measure_devices(self, hosts: Sequence[str]) -> Resumable[None]:
        """Run matrix products on these hosts. For each device, keep a try that failed, or else the fastest."""
        for host, trials in (yield from self._run_trials(dict.fromkeys(hosts))).items():
            both = zip(trials.each, self.measured.devices.get(host, trials.each), strict=False)
            self.measured.devices[host] = [max(tries, key=lambda each: (each.error, each.rate)) for tries in both]
            facts = self._nodes[host].facts
            if facts and facts.gpus and not any(each.on_a_gpu or each.error for each in trials.each):
                self.measured.obstacles.setdefault(host, "its torch was built without support for GPUs")

    def _test_connections(self) -> Resumable[None]:
        """Have every host connect to the others, and record each failure as a broken link.

        In a large job only some pairs run an all-reduce, so this is what finds the one pair that cannot talk.
        """
        ring = list(self._nodes.values())
        places = {node: place for place, node in enumerate(ring)}
        wanted = {node: [*ring[place + 1 :], *ring[:place]][:_MOST_CONNECTIONS] for node, place in places.items()}
        for gap in (yield from reaching.find_gaps(self._exchange, wanted)):
            first, second = sorted((gap.caller, gap.called), key=places.__getitem__)
            self._record_link((first.label, second.label), Trial(error=str(gap)))

    def _measure_links(self, pairs: Sequence[Pair]) -> Resumable[None]:
        """Run an all-reduce in each pair, all at the same time. No host may be in two pairs.

        First the pair's first host listens on a free port and the second connects to it. That finds an address and a
        port at which their processes can then meet.
        """
        exchange, nodes = self._exchange, self._nodes
        self._tries.update(pairs)
        calls = yield from reaching.listen(exchange, [nodes[first] for first, _ in pairs])
        pairs = [pair for pair in pairs if nodes[pair[0]] in calls]
        questions = {nodes[second]: calls[nodes[first]] for first, second in pairs}
        probes = yield from exchange.ask(questions, from_agent.Probed, ANSWER_TIMEOUT)
        yield from reaching.close_ports(exchange, calls)  # torch's store is about to listen on these same ports
        meetings: dict[str, AllReducePart | None] = {}
        for first, second in pairs:
            if probe := probes.get(nodes[second]):
                if probe.reached:
                    meetings |= self._plan_all_reduce(first, second, calls[nodes[first]], probe.reached)
                else:
                    self._record_link(
                        (first, second), Trial(error=str(reaching.Gap(nodes[second], nodes[first], probe.error)))
                    )
        answers = yield from self._run_trials(meetings)
        for pair in pairs:
            if all(host in answers for host in pair):
                self._record_all_reduce(pair, answers)

    def _plan_all_reduce(
        self, first: str, second: str, call: to_agent.Probe, routes: list[from_agent.ProbedRoute]
    ) -> dict[str, AllReducePart]:
        """Tell each host of a pair where to meet, and which ranks it runs.

        They meet at the first host's first address that the second has reached. There is a rank for each GPU if both
        hosts have GPUs, and otherwise one on each host's CPU.
        """
        route = next(each for address in call.addresses for each in routes if each.address == address)
        on_gpus = bool(self._gpu_count(first) and self._gpu_count(second))
        sizes = {host: self._gpu_count(host) if on_gpus else 1 for host in (first, second)}
        # Each host's first rank, and its own address on that route.
        ends = {second: (sizes[first], route.own), first: (0, route.remote)}
        return {
            host: AllReducePart(Word(route.address), call.port, rank, sum(sizes.values()), on_gpus, Word(own))
            for host, (rank, own) in ends.items()
        }

    def _record_all_reduce(self, pair: Pair, answers: dict[str, Trials]) -> None:
        """Record a pair's all-reduce as failed if any rank's did, and note the hosts on which NCCL used TCP."""
        trials = [trial for host in pair for trial in answers[host].each]
        if pair[0] != pair[1]:
            self.measured.reduced.update(pair)
            self.measured.on_tcp.update(host for host in pair if any(t.used == "Socket" for t in answers[host].each))
        # A rank that finds a wrong result leaves, and its peers' errors only follow from that.
        self._record_link(pair, max(trials, key=lambda trial: (trial.is_wrong, bool(trial.error))))

    def _record_link(self, pair: Pair, trial: Trial) -> None:
        """Add a try of a link to the measurements. One with a wrong result is kept, or else the fastest."""
        if all(self._nodes[host].linked for host in pair):  # the links of a lost host are not to blame
            tries = self.measured.links.get(pair, trial), trial
            self.measured.links[pair] = max(tries, key=lambda each: (each.is_wrong, each.rate))


def conclude(exchange: Exchange, job: Job, nodes: Sequence[Node], measured: Measurements) -> list[str]:
    """Act on the measurements: set `problem` on each host that must leave the job, and print the warnings.

    Return a line for each finding.
    """
    by_label, roster = {node.label: node for node in nodes}, exchange.roster
    problems, links = fitness.broken_hosts(measured), fitness.broken_links(measured)
    warnings = fitness.warnings(measured)
    lines = [f"{names}: {each.cause}" for names, each in hosts.folded(problems.items())]
    lines += (each.cause for each in links.values())
    lines += (f"{names}: {each.cause}" for names, each in hosts.folded(warnings))
    # One end of each broken link has to leave the job: that with the most broken links, or else the later host.
    counts, leaving = Counter(host for pair in links for host in pair), dict(problems)
    for pair, problem in links.items():
        if leaving.keys().isdisjoint(pair):
            leaving[max(reversed(pair), key=lambda host: (roster.may_leave(by_label[host]), counts[host]))] = problem
    # Where no job would go on without them, there is no choice to make, so both ends are named.
    if job.only_checks or not roster.can_go_on(also_without=(by_label[host] for host in leaving)):
        leaving = {host: problem for pair, problem in links.items() for host in pair} | leaving
    for node in nodes:
        node.due.discard(Checkup.DEEP_CHECK)
        node.problem = node.problem or leaving.get(node.label)
    warn(exchange, warnings)
    if not (lines or job.only_checks or roster.troubled()):
        exchange.say(f"the deep check found nothing wrong with {fold(measured.hosts)}")
    return lines
