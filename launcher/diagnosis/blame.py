"""From how every rank ended to one verdict: the culprit, told from its victims."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..results import Verdict
from ..text.ranges import fold
from ..text.words import show_duration, signal_name
from . import kinds, rules, stacks
from .cause import Cause, signal_of
from .kinds import Kind
from .outcome import Outcome
from .stacks import Stack, name_ranks
from .tracebacks import place


def name_culprits(culprits: Sequence[Outcome], everyone: Sequence[Outcome]) -> str:
    hosts = list(dict.fromkeys(outcome.host for outcome in culprits))
    if culprits[0].rank < 0:
        return f"preprocessing on {fold(hosts)}"
    if len(culprits) == len(everyone) > 1:
        return f"all {len(culprits)} ranks" if len(culprits) > 2 else "both ranks"
    unharmed = {outcome.host for outcome in everyone}.difference(hosts)
    if (
        len(unharmed) == 1
        and len(hosts) > 1
        and len(culprits) == sum(outcome.host not in unharmed for outcome in everyone)
    ):
        return f"{name_ranks(outcome.rank for outcome in culprits)}, on every host but {unharmed.pop()},"
    return f"{name_ranks(outcome.rank for outcome in culprits)} on {fold(hosts)}"


def sentence(who: str, cause: Cause, many: bool = False) -> str:
    what = "were" + cause.what[3:] if many and cause.what.startswith("was ") else cause.what
    guess = not cause.measured and cause.kind not in (
        kinds.PYTHON_EXCEPTION,
        kinds.EXIT_CODE,
        kinds.SIGBUS,
        kinds.PEER_LOST,
    )
    return f"{who} {what}".strip() + (f": {'likely, ' if guess else ''}{cause.why}" if cause.why else "")


def failure(everyone: Sequence[Outcome], stage: str, seen: Mapping[int, Stack]) -> Verdict:
    """Judge an attempt in which some process failed. `seen` holds the survivors' stacks."""
    failed = sorted(((outcome, outcome.cause) for outcome in everyone if outcome.cause), key=lambda pair: pair[0].order)
    own = [pair for pair in failed if not pair[1].is_victim]
    if not own:
        return _from_victims(everyone, failed, stage, seen)
    _, cause = min(own, key=lambda pair: pair[1].blame != rules.OWN)
    culprits = sorted(
        (outcome for outcome, each in own if each.signature == cause.signature), key=lambda outcome: outcome.rank
    )
    cause = culprits[0].cause or cause
    others: dict[tuple[object, ...], tuple[list[Outcome], Cause]] = {}
    for outcome, each in own:
        if each.signature != cause.signature:
            others.setdefault(each.signature, ([], each))[0].append(outcome)
    also = [
        f"also, {sentence(name_culprits(who, everyone), each, len(who) > 1)}" for who, each in [*others.values()][:2]
    ]
    cause = cause._replace(evidence=(*cause.evidence, *_pattern(culprits, everyone, cause), *also))
    return _verdict(cause, culprits, everyone, stage)


def _pattern(culprits: Sequence[Outcome], everyone: Sequence[Outcome], cause: Cause) -> list[str]:
    """Say what the spread of equal failures suggests."""
    hit, hosts = {outcome.host for outcome in culprits}, list(dict.fromkeys(outcome.host for outcome in everyone))
    if len(hosts) < 2 or len(culprits) < 2 or len(culprits) != sum(outcome.host in hit for outcome in everyone):
        return []
    if len(hit) == len(hosts):
        return ["every host failed alike, so look at the code or the data, not at one machine"]
    if hit == set(hosts[1:]) and cause.kind in (kinds.MISSING_FILE, kinds.SIGBUS, kinds.SIGBUS_MAPPED_FILE):
        return [f"only {hosts[0]} was spared, as when the first machine alone prepares or rewrites the data"]
    return [
        f"every rank on {fold(host for host in hosts if host in hit)} failed alike: compare hosts with launch check"
    ]


def _from_victims(
    everyone: Sequence[Outcome], failed: list[tuple[Outcome, Cause]], stage: str, seen: Mapping[int, Stack]
) -> Verdict:
    timed_out = [pair for pair in failed if pair[1].blame == rules.TIMED_OUT]
    first, complaint = (timed_out or failed)[0]
    where = f" at {complaint.at}" if complaint.at else ""
    heard = [f"rank {first.rank} {'timed out' if timed_out else 'lost a peer'}{where}", *complaint.evidence[:1]]
    # A straggler that wakes up and leaves after the time-out did not cause it by leaving.
    early = [
        each
        for each in everyone
        if each.finished and not (timed_out and each.order > first.order and each.rank in seen)
    ]
    waiting = {outcome.rank for outcome, _ in timed_out}
    seen = {rank: stack for rank, stack in seen.items() if rank not in waiting}
    absent, sure = stacks.odd_ones(seen, others_wait=True)
    if early and not (timed_out and sure):
        cause = of_kind(kinds.RANK_EXITED_EARLY, "exited with status 0", heard, not absent)
        return _verdict(cause, early, everyone, stage)
    if absent and (timed_out or len(stacks.group(seen)) == 1 or sure):
        stack = seen[absent[0]]
        if timed_out:
            cause = of_kind(
                kinds.COLLECTIVE_TIMEOUT, "never arrived", [*stacks.summarise(seen), *heard], sure and not early
            )
        else:
            cause = of_kind(kinds.PEER_LOST, "may have dropped out", [*stacks.summarise(seen), *heard], False)
            cause = cause._replace(why="the others lost a peer, and the cause is not established")
        return _verdict(_located(cause, stack), [everyone[rank] for rank in absent], everyone, stage)
    who = name_culprits(
        sorted((outcome for outcome, _ in timed_out or failed), key=lambda outcome: outcome.rank), everyone
    )
    summary = f"{who} {'timed out waiting' if timed_out else 'lost a peer'}, and the culprit is not established"
    places = {each.at: outcome for outcome, each in reversed(timed_out) if each.at}
    spread = [f"rank {outcome.rank} waited at {at}" for at, outcome in [*places.items()][:4] if len(places) > 1]
    cause = complaint._replace(measured=False, evidence=(*complaint.evidence, *spread, *stacks.summarise(seen)))
    return _verdict(cause, [], everyone, stage, summary)


def hang(everyone: Sequence[Outcome], seen: Mapping[int, Stack], silence: float) -> Verdict:
    odd, sure = stacks.odd_ones(seen)
    early = [outcome for outcome in everyone if outcome.finished]
    lines = stacks.summarise(seen)
    if early:
        lines.append(f"{name_ranks(outcome.rank for outcome in early)} had exited with status 0")
    culprits = [everyone[rank] for rank in odd]
    if not culprits and all(stack.waits_in for stack in seen.values()):
        culprits, sure = early, True
    elif not culprits and len(seen) == 1:
        culprits, sure = [everyone[rank] for rank in seen], True
    cause = of_kind(kinds.HANG, "", lines, sure or not culprits)
    shown = seen.get(culprits[0].rank) if culprits else next(iter(seen.values()), None)
    summary = f"no rank printed anything for {show_duration(silence)}"
    if len(lines) <= 2:
        summary, cause = f"{summary}: {'; '.join(lines)}", cause._replace(evidence=())
    elif culprits:
        summary += f": {name_culprits(culprits, everyone)} {'' if sure else 'likely '}held up the others"
    return _verdict(
        _located(cause, shown) if shown else cause,
        culprits,
        everyone,
        "train",
        summary,
        exit_code=kinds.HANG.exit_status,
    )


def of_kind(kind: Kind, what: str, evidence: Iterable[str], measured: bool) -> Cause:
    return Cause(kind, what, kind.wording, measured=measured, evidence=tuple(evidence), advice=tuple(kind.advice))


def _located(cause: Cause, stack: Stack) -> Cause:
    frame = place(stack.frames)
    return cause._replace(at=frame and str(frame), traceback=stacks.as_traceback(stack) or None)


def _verdict(
    cause: Cause,
    culprits: Sequence[Outcome],
    everyone: Sequence[Outcome],
    stage: str,
    summary: str = "",
    exit_code: int | None = None,
) -> Verdict:
    lowest = culprits[0] if culprits else None
    named = set(culprits)
    victims = sorted(
        (outcome for outcome in everyone if outcome.cause and outcome not in named), key=lambda outcome: outcome.order
    )
    status = next(filter(None, (outcome.own_status for outcome in (*culprits[:1], *victims[:1]))), 1)
    if lowest and lowest.cause and not lowest.cause.is_victim:
        status = lowest.own_status or 1
    number = signal_of(lowest.own_status) if lowest else None
    many = len(culprits) > 1 and culprits[0].rank >= 0
    return Verdict(
        kind=cause.kind.name,
        summary=summary or sentence(name_culprits(culprits, everyone), cause, many),
        stage=stage,
        host=lowest.host if lowest else None,
        rank=lowest.rank if lowest and lowest.rank >= 0 else None,
        returncode=lowest.returncode if lowest else None,
        signal=signal_name(number) if number else None,
        hosts=list(dict.fromkeys(outcome.host for outcome in culprits)),
        ranks=[outcome.rank for outcome in culprits if outcome.rank >= 0],
        measured=cause.measured,
        at=cause.at,
        evidence=list(cause.evidence),
        advice=list(cause.advice),
        traceback=cause.traceback,
        aftermath=_aftermath(everyone, named) if stage == "train" else "No rank was started.",
        exit_code=exit_code or (128 - status if status < 0 else status),
    )


def _aftermath(everyone: Sequence[Outcome], culprits: set[Outcome]) -> str | None:
    rest = [outcome for outcome in everyone if outcome not in culprits]
    groups = {
        "then failed as victims": [
            each for each in rest if each.cause and each.cause.blame == rules.PEER_GONE and culprits
        ],
        "timed out waiting": [each for each in rest if each.cause and each.cause.blame == rules.TIMED_OUT and culprits],
        "were stopped": [each for each in rest if not each.cause and not each.finished],
    }
    parts = []
    for what, members in groups.items():
        if members:
            what = what if len(members) > 1 else what.replace("as victims", "as a victim").replace("were", "was")
            parts.append(f"{name_ranks(outcome.rank for outcome in members)} {what}")
    text = "; ".join(parts)
    return text[0].upper() + text[1:] + "." if text else None
