"""The connect and check stages: reaching every host, judging its facts, and finding a master address.

They run in the controller's state machine, for `assembly.py` and `growth.py`. A host's facts are what its agent has
found there, such as GPUs, versions and free space. A host that cannot run the job gets a `problem`, and the caller
decides what follows. The master address is the one at which the ranks meet, on the first host.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from ...config.hosts.hostfile import MAX_SLOTS
from ...config.job import Job
from ...config.plan import Plan
from ...diagnosis import hosts, kinds
from ...diagnosis.hosts import HostWarning, Problem
from ...node.wire import from_agent, to_agent
from ...node.wire.facts import GPU_FIX
from ...node.wire.records import Word
from ...text.ranges import fold
from ...text.words import plural
from ..exchange import Connect, Exchange, Linked, Resumable
from ..host_state import HostEvent, HostState
from ..roster import Node

ANSWER_TIMEOUT = 120.0  # for an answer that takes milliseconds on a healthy host


def call(exchange: Exchange, nodes: list[Node]) -> None:
    """Ask for a link to each of these hosts, without waiting for it."""
    for node in nodes:
        node.advance(HostEvent.CALL)
        exchange.actions.append(Connect(node.index))


def connect(exchange: Exchange, nodes: list[Node]) -> Resumable[None]:
    """Ask for a link to each of these hosts, and wait until each has one or is lost."""
    call(exchange, nodes)
    yield from exchange.ask(dict.fromkeys(nodes), Linked)


def receive_facts(node: Node, ready: from_agent.Ready) -> None:
    """Store what an agent has found on its host, with any trouble that it reports. Only its first report counts."""
    if node.facts:
        return
    node.facts = ready.facts
    node.health = (ready.facts and ready.facts.health) or node.health
    if ready.trouble:
        node.problem = Problem(kinds.CHECK_FAILED, ready.trouble[0].cause, ready.trouble[0].fix)
    elif not node.facts or not 0 < node.facts.ranks <= MAX_SLOTS:
        node.problem = Problem(kinds.CHECK_FAILED, "its answer makes no sense")


def check(exchange: Exchange, job: Job, plan: Plan, peers: Sequence[Node] = ()) -> Resumable[None]:
    """Wait for the facts of the newly called hosts, and set `problem` on each that cannot run the job.

    They are compared with the other active hosts, and with `peers`.
    """
    active = exchange.roster.active
    fresh = [node for node in active if node.state is HostState.CALLED]
    waiting = [node for node in fresh if not node.facts and not node.problem]
    yield from exchange.ask(dict.fromkeys(waiting), from_agent.Ready)  # the agent times its own checks
    facts = {node.label: node.facts for node in (*peers, *active) if node.facts}
    found = hosts.check(facts, job.min_shm, job.title)
    by_label = {node.label: node for node in fresh}
    found += _against_the_allocation(active, job, plan)
    for node in fresh:
        # The job may not need nvidia-smi. So a GPU fault rules a host out only in a check, or if there is a spare.
        if gpu_problem(node) and not node.problem and (job.only_checks or exchange.roster.has_a_spare_for(node)):
            node.problem = gpu_problem(node)
    warnings = []
    for label, problem in found:
        if label not in by_label or ((known := by_label[label].problem) and known.cause == problem.cause):
            continue
        if isinstance(problem, HostWarning):
            warnings.append((label, problem))
        else:
            by_label[label].problem = by_label[label].problem or problem
    warn(exchange, warnings)
    for node in fresh:
        node.advance(HostEvent.FINISH_CHECKS)


def gpu_problem(node: Node) -> Problem | None:
    return Problem(kinds.CHECK_FAILED, node.facts.gpu_fault, GPU_FIX) if node.facts and node.facts.gpu_fault else None


def warn(exchange: Exchange, warnings: list[tuple[str, HostWarning]]) -> None:
    """Print these warnings, each once for all the hosts that have it."""
    for names, warning in hosts.folded(warnings):
        exchange.say(f"{names}: {warning.cause}. {warning.fix}", warning=True)


def _against_the_allocation(nodes: list[Node], job: Job, plan: Plan) -> Iterator[tuple[str, HostWarning | Problem]]:
    """Yield each host whose GPUs differ from what the batch system gave the job, unless the user chose the size."""
    if job.nproc_per_node or job.each_host or not plan.grant:
        return
    for node in nodes:
        if not (node.facts and node.facts.gpus_are_counted):
            continue
        seen, given = node.facts.gpus, plan.grant.gpus.get(node.label, 0)
        if seen < given and not plan.grant.may_see_more:
            cause = f"{plan.scheduler} gave it {plural(given, 'GPU')}, and its ranks can see only {seen}"
            yield node.label, HostWarning(cause, "Check CUDA_VISIBLE_DEVICES and nvidia-smi there.")
        elif 0 < given < seen and plan.grant.may_see_more:
            cause = f"it shows {seen} GPUs, and {plan.scheduler} gave the first node only {given}"
            fix = "Some may be another job's. Start launch on each node with mpiexec, or give --nproc-per-node."
            yield node.label, Problem(kinds.CHECK_FAILED, cause, fix)
        elif not seen and plan.grant.tasks > len(plan.hosts):
            cause = (
                f"it has no GPU, so it starts one rank, though the {plan.scheduler} job has {plan.grant.tasks} tasks"
            )
            yield node.label, HostWarning(cause, "Ask for GPUs, or give --nproc-per-node.")


def find_master(
    exchange: Exchange, job: Job, plan: Plan, port: int, used: list[int]
) -> Resumable[tuple[str, int] | None]:
    """Return an address and port of the first host that every other host has just connected to.

    `port` is 0 for any free one that is not among those `used`. If there is no such address, return None, and the hosts
    at fault have a `problem`.
    """
    (master, *others), given_address = exchange.roster.active, plan.master_addr
    offers = yield from exchange.ask({master: to_agent.Listen(port, avoid=used)}, from_agent.Listening, ANSWER_TIMEOUT)
    if not (offer := offers.get(master)):
        return None
    if offer.error and port and job.dialect.port_may_move:
        exchange.say(f"port {port} is taken, so the ranks meet on a free one")
        return (yield from find_master(exchange, job, plan, 0, used))
    port = offer.port
    if offer.error:
        kind = kinds.PORT_IN_USE if "in use" in offer.error else kinds.CHECK_FAILED
        fix = "Leave out --master-port, so that a free one is picked, or stop what holds it."
        master.problem = Problem(kind, f"cannot listen on port {port}: {offer.error}", fix)
        return None
    master.own_addr = ""
    if not others:
        return given_address or "127.0.0.1", port
    on_several_machines = len({node.facts.machine for node in (master, *others) if node.facts}) > 1
    addresses = [given_address] if given_address else offer.addresses if on_several_machines else ["127.0.0.1"]
    if (
        plan.rendezvous and not given_address
    ):  # behind a Kubernetes service, only the rendezvous's own port may answer there
        addresses = [plan.rendezvous.address, *addresses]
    question = to_agent.Probe(addresses, port, Word(offer.nonce))
    replies = yield from exchange.ask(dict.fromkeys(others, question), from_agent.Probed, ANSWER_TIMEOUT)
    if exchange.roster.troubled():
        return None
    reached = {node: {each.address: each for each in reply.reached} for node, reply in replies.items()}
    best = max(addresses, key=lambda address: sum(address in routes for routes in reached.values()), default="")
    cut_off = [node for node in others if best not in reached[node]]
    fix = "Open that port between the hosts, or choose others with --master-addr and --master-port."
    if given_address in ("localhost", "::1") or (given_address or "").startswith("127."):
        fix = "On each host that address is the host itself. Leave out --master-addr."
    tried = f"{master.label} on port {port} at {', '.join(addresses[:4]) or 'any address'}"
    if len(cut_off) == len(others) > 1:
        why = replies[others[0]].error
        master.problem = Problem(
            kinds.CHECK_FAILED, f"{fold(n.label for n in others)} cannot connect to {tried}: {why}", fix
        )
    else:
        for node in cut_off:
            node.problem = Problem(kinds.CHECK_FAILED, f"it cannot connect to {tried}: {replies[node].error}", fix)
    if cut_off:
        return None
    for node in others:
        node.own_addr = reached[node][best].own if on_several_machines else ""
        if on_several_machines and not reached[node][best].remote.startswith("127."):
            master.own_addr = reached[node][best].remote
    return best, port
