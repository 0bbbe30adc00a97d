"""Applies --include and --exclude to a list of hosts, and tells whether a host is this machine.

The grammar is deepspeed's, with host ranges added. `a@b:0,2` means all of host a, and slots 0 and 2 of host b. A slot
is a GPU, or room for one rank.
"""

from __future__ import annotations

import re
import socket

from ...errors import LaunchError
from ...text import ranges
from ...text.words import suggest
from .hostfile import Host


def this_machine() -> Host:
    name = socket.gethostname().partition(".")[0] or "localhost"
    return Host(name, name)


def is_this_machine(name: str) -> bool:
    own = socket.gethostname().lower()
    return name.lower() in ("localhost", "127.0.0.1", "::1", own, own.partition(".")[0])


def select(hosts: list[Host], include: str | None, exclude: str | None) -> list[Host]:
    """Filter the hosts, and keep their order."""
    if include:
        wanted = _resolve(include, "--include", hosts)
        hosts, known = [host._replace(devices=wanted[host.label]) for host in hosts if host.label in wanted], hosts
    else:
        known = hosts
    if exclude:
        unwanted = _resolve(exclude, "--exclude", known)
        kept = (_without(host, unwanted[host.label]) if host.label in unwanted else host for host in hosts)
        hosts = [host for host in kept if host]
        if not hosts:
            raise LaunchError("--exclude leaves no host. Exclude fewer.")
    return hosts


def _without(host: Host, slots: tuple[int, ...]) -> Host | None:
    """Return the host without these slots, or None if it has none left. An empty `slots` excludes the whole host."""
    if slots and host.slots is None and not host.devices:
        return host._replace(without=slots)  # only the node knows how many it has
    devices = tuple(slot for slot in host.devices or range(host.slots or 0) if slot not in slots)
    return host._replace(devices=devices) if slots and devices else None


def _resolve(text: str, flag: str, hosts: list[Host]) -> dict[str, tuple[int, ...]]:
    """Map the label of each host that a filter names to the slots that it names there, or to () for all of them."""
    by_name: dict[str, list[Host]] = {}
    for host in hosts:
        aliases = {host.name.lower(), host.label.lower()}
        if is_this_machine(host.name):
            aliases.add("localhost")
        for name in aliases:
            by_name.setdefault(name, []).append(host)
    chosen: dict[str, set[int]] = {}
    try:
        for names, slots in _split_filter(text, by_name):
            for name in names:
                if name.lower() not in by_name:
                    hint = suggest(name, list(by_name)[:2000]) or f" They are {ranges.fold(h.label for h in hosts)}."
                    raise LaunchError(f"{flag} names {name}, which is not one of the hosts.{hint}")
                for host in by_name[name.lower()]:
                    if slots and host.slots and max(slots) >= host.slots:
                        raise LaunchError(f"{flag}: {name} has no slot {max(slots)}, only 0 to {host.slots - 1}.")
                    chosen.setdefault(host.label, set()).update(slots)
        if not chosen:
            raise ValueError("hosts such as node1@node2:0,2")
    except ValueError as error:
        raise LaunchError(f"{flag} {text!r}: expected {error}.") from None
    return {label: tuple(sorted(slots)) for label, slots in chosen.items()}


def _split_filter(text: str, known: dict[str, list[Host]]) -> list[tuple[list[str], set[int]]]:
    """Split a filter into its items, each with host names and slots. A number after a slot is another slot."""
    items: list[tuple[list[str], set[int]]] = []
    for word in ranges.split(text, r"@,\s"):
        if items and items[-1][1] and re.fullmatch(r"[0-9]+(-[0-9]+)?", word):
            items[-1][1].update(ranges.expand_numbers(word))
        elif word.strip("[]").lower() in known:
            items.append(([word.strip("[]")], set()))
        else:
            name, colon, slots = word.rpartition(":") if ":" in word else (word, "", "")
            names = [name.strip("[]")] if ":" in name else ranges.expand(name)
            items.append((names, set(ranges.expand_numbers(slots)) if colon else set()))
    return items
