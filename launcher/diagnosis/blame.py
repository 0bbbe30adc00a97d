"""From how every rank ended to one verdict: the culprit, told from its victims."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from ..results import Verdict
from ..text.ranges import fold
from ..text.words import show_duration, signal_name
from . import rules, stacks
from .cause import Cause, signal_of
from .outcome import Fate
from .stacks import Stack, name_ranks
from .tracebacks import place


def name_culprits(culprits: Sequence[Fate], everyone: Sequence[Fate]) -> str:
    hosts = list(dict.fromkeys(fate.host for fate in culprits))
    if culprits[0].rank < 0:
        return f"preprocessing on {fold(hosts)}"
    if len(culprits) == len(everyone) > 1:
        return f"all {len(culprits)} ranks" if len(culprits) > 2 else "both ranks"
    spared = {fate.host for fate in everyone}.difference(hosts)
    if len(spared) == 1 and len(hosts) > 1 and len(culprits) == sum(fate.host not in spared for fate in everyone):
        return f"{name_ranks(fate.rank for fate in culprits)}, on every host but {spared.pop()},"
    return f"{name_ranks(fate.rank for fate in culprits)} on {fold(hosts)}"


def sentence(who: str, cause: Cause, many: bool = False) -> str:
    what = "were" + cause.what[3:] if many and cause.what.startswith("was ") else cause.what
    guess = not cause.measured and cause.kind not in ("python-exception", "exit-code", "sigbus", "peer-lost")
    return f"{who} {what}".strip() + (f": {'likely, ' if guess else ''}{cause.why}" if cause.why else "")


def failure(fates: Sequence[Fate], stage: str, seen: Mapping[int, Stack]) -> Verdict:
    """Judge an attempt in which some process failed. `seen` holds the survivors' stacks."""
    failed = sorted(((fate, fate.cause) for fate in fates if fate.cause), key=lambda pair: pair[0].order)
    own = [pair for pair in failed if not pair[1].is_victim]
    if not own:
        return _from_victims(fates, failed, stage, seen)
    _, cause = min(own, key=lambda pair: pair[1].blame != rules.OWN)
    culprits = sorted((fate for fate, each in own if each.signature == cause.signature), key=lambda fate: fate.rank)
    cause = culprits[0].cause or cause
    others: dict[tuple[object, ...], tuple[list[Fate], Cause]] = {}
    for fate, each in own:
        if each.signature != cause.signature:
            others.setdefault(each.signature, ([], each))[0].append(fate)
    also = [f"also, {sentence(name_culprits(who, fates), each, len(who) > 1)}" for who, each in [*others.values()][:2]]
    cause = cause._replace(evidence=(*cause.evidence, *_pattern(culprits, fates, cause), *also))
    return _verdict(cause, culprits, fates, stage)


def _pattern(culprits: Sequence[Fate], fates: Sequence[Fate], cause: Cause) -> list[str]:
    """Say what the spread of equal failures suggests."""
    hit, hosts = {fate.host for fate in culprits}, list(dict.fromkeys(fate.host for fate in fates))
    if len(hosts) < 2 or len(culprits) < 2 or len(culprits) != sum(fate.host in hit for fate in fates):
        return []
    if len(hit) == len(hosts):
        return ["every host failed alike, so look at the code or the data, not at one machine"]
    if hit == set(hosts[1:]) and cause.kind in ("missing-file", "sigbus", "sigbus-mapped-file"):
        return [f"only {hosts[0]} was spared, as when the first machine alone prepares or rewrites the data"]
    return [
        f"every rank on {fold(host for host in hosts if host in hit)} failed alike: compare hosts with launch check"
    ]


def _from_victims(
    fates: Sequence[Fate], failed: list[tuple[Fate, Cause]], stage: str, seen: Mapping[int, Stack]
) -> Verdict:
    timed_out = [pair for pair in failed if pair[1].blame == rules.TIMED_OUT]
    first, complaint = (timed_out or failed)[0]
    where = f" at {complaint.at}" if complaint.at else ""
    heard = [f"rank {first.rank} {'timed out' if timed_out else 'lost a peer'}{where}", *complaint.evidence[:1]]
    # A straggler that wakes up and leaves after the time-out did not cause it by leaving.
    early = [f for f in fates if f.finished and not (timed_out and f.order > first.order and f.rank in seen)]
    waiting = {fate.rank for fate, _ in timed_out}
    seen = {rank: stack for rank, stack in seen.items() if rank not in waiting}
    absent, sure = stacks.odd_ones(seen, others_wait=True)
    if early and not (timed_out and sure):
        cause = of_kind("rank-exited-early", "exited with status 0", heard, not absent)
        return _verdict(cause, early, fates, stage)
    if absent and (timed_out or len(stacks.group(seen)) == 1 or sure):
        stack = seen[absent[0]]
        if timed_out:
            cause = of_kind(
                "collective-timeout", "never arrived", [*stacks.summarise(seen), *heard], sure and not early
            )
        else:
            cause = of_kind("peer-lost", "may have dropped out", [*stacks.summarise(seen), *heard], False)
            cause = cause._replace(why="the others lost a peer, and the cause is not established")
        return _verdict(_located(cause, stack), [fates[rank] for rank in absent], fates, stage)
    who = name_culprits(sorted((fate for fate, _ in timed_out or failed), key=lambda fate: fate.rank), fates)
    summary = f"{who} {'timed out waiting' if timed_out else 'lost a peer'}, and the culprit is not established"
    places = {each.at: fate for fate, each in reversed(timed_out) if each.at}
    spread = [f"rank {fate.rank} waited at {at}" for at, fate in [*places.items()][:4]] * (len(places) > 1)
    cause = complaint._replace(measured=False, evidence=(*complaint.evidence, *spread, *stacks.summarise(seen)))
    return _verdict(cause, [], fates, stage, summary)


def hang(fates: Sequence[Fate], seen: Mapping[int, Stack], silence: float) -> Verdict:
    odd, sure = stacks.odd_ones(seen)
    early = [fate for fate in fates if fate.finished]
    lines = stacks.summarise(seen) + [f"{name_ranks(fate.rank for fate in early)} had exited with status 0"] * bool(
        early
    )
    culprits = [fates[rank] for rank in odd]
    if not culprits and all(stack.waits_in for stack in seen.values()):
        culprits, sure = early, True
    elif not culprits and len(seen) == 1:
        culprits, sure = [fates[rank] for rank in seen], True
    cause = of_kind("hang", "", lines, sure or not culprits)
    shown = seen.get(culprits[0].rank) if culprits else next(iter(seen.values()), None)
    summary = f"no rank printed anything for {show_duration(silence)}"
    if len(lines) <= 2:
        summary, cause = f"{summary}: {'; '.join(lines)}", cause._replace(evidence=())
    elif culprits:
        summary += f": {name_culprits(culprits, fates)} {'likely ' * (not sure)}held up the others"
    return _verdict(_located(cause, shown) if shown else cause, culprits, fates, "train", summary, exit_code=124)


def of_kind(kind: str, what: str, evidence: Iterable[str], measured: bool) -> Cause:
    rule = rules.named(kind)
    return Cause(
        kind, what, rule.cause, measured=measured, evidence=tuple(evidence), advice=tuple(rule.fix.split("\n"))
    )


def _located(cause: Cause, stack: Stack) -> Cause:
    frame = place(stack.frames)
    return cause._replace(at=frame and str(frame), traceback=stacks.as_traceback(stack) or None)


def _verdict(
    cause: Cause, culprits: Sequence[Fate], fates: Sequence[Fate], stage: str, summary: str = "", exit_code: int = 0
) -> Verdict:
    lowest = culprits[0] if culprits else None
    named = set(culprits)
    victims = sorted((fate for fate in fates if fate.cause and fate not in named), key=lambda fate: fate.order)
    status = next(filter(None, (fate.own_status for fate in (*culprits[:1], *victims[:1]))), 1)
    if lowest and lowest.cause and not lowest.cause.is_victim:
        status = lowest.own_status or 1
    number = signal_of(lowest.own_status) if lowest else None
    many = len(culprits) > 1 and culprits[0].rank >= 0
    return Verdict(
        kind=cause.kind,
        summary=summary or sentence(name_culprits(culprits, fates), cause, many),
        stage=stage,
        host=lowest.host if lowest else None,
        rank=lowest.rank if lowest and lowest.rank >= 0 else None,
        returncode=lowest.returncode if lowest else None,
        signal=signal_name(number) if number else None,
        hosts=list(dict.fromkeys(fate.host for fate in culprits)),
        ranks=[fate.rank for fate in culprits if fate.rank >= 0],
        measured=cause.measured,
        at=cause.at,
        evidence=list(cause.evidence),
        advice=list(cause.advice),
        traceback=cause.traceback,
        aftermath=_aftermath(fates, named) if stage == "train" else "No rank was started.",
        exit_code=exit_code or (128 - status if status < 0 else status),
    )


def _aftermath(fates: Sequence[Fate], culprits: set[Fate]) -> str | None:
    rest = [fate for fate in fates if fate not in culprits]
    groups = {
        "then failed as victims": [f for f in rest if f.cause and f.cause.blame == rules.PEER_GONE and culprits],
        "timed out waiting": [f for f in rest if f.cause and f.cause.blame == rules.TIMED_OUT and culprits],
        "were stopped": [f for f in rest if not f.cause and not f.finished],
    }
    parts = []
    for what, members in groups.items():
        if members:
            what = what if len(members) > 1 else what.replace("as victims", "as a victim").replace("were", "was")
            parts.append(f"{name_ranks(fate.rank for fate in members)} {what}")
    text = "; ".join(parts)
    return text[0].upper() + text[1:] + "." if text else None
