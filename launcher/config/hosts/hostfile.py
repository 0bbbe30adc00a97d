"""Parses --hosts into a list of `Host`s: a hostfile, an inline list such as 'node[1-4]:8', or a list of lines.

One parser takes the hostfiles of DeepSpeed, Open MPI, MPICH, PBS, SGE and LSF. A slot is room for one rank, and a host
that is named several times has its slots added up. Helpers raise ValueError with what they expected, which `parse`
turns into an error with the line's number.
"""

from __future__ import annotations

import ipaddress
import os
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ...errors import LaunchError
from ...text import ansi, ranges
from ...text.files import read_lines
from ...text.words import suggest

MAX_SLOTS = 4096
_MAX_ENTRIES = 1 << 20  # PBS names a host once for each slot
_FORMS = "`host`, `host slots=N` or `host:N`"
# Most lines of a generated file are "node1" or "node1 slots=8". Those skip the full parser.
_SIMPLE_LINE = re.compile(r"([a-z][a-z0-9.-]{0,99})(?: slots=([0-9]{1,3}))?")
_KEY_SPELLINGS = {
    "slots": "slots", "cpu": "slots", "cpus": "slots", "count": "slots", "port": "port", "user": "user",
    "username": "user", "user_name": "user", "max_slots": "max", "slots_max": "max", "max_cpu": "max", "cpu_max": "max",
    "max_count": "max", "count_max": "max",
}  # fmt: skip
# Text that was pasted from a document may have invisible characters, and dashes for hyphens.
_TYPOGRAPHY = str.maketrans({
    **dict.fromkeys("\u200b\u200c\u200d\u200e\u200f\u2060"), **dict.fromkeys("\u2010\u2011\u2013\u2212", "-"),
})  # fmt: skip


class Host(NamedTuple):
    """One host of a job, and how to log in to it. `slots` is None where the host is to count its own GPUs.

    `label` is how output names it. `devices` are the slots that --include or --exclude leave it, or empty for all.
    `without` are the excluded slots of a host whose number of slots is not known yet.
    """

    label: str
    name: str
    user: str | None = None
    port: int | None = None
    slots: int | None = None
    devices: tuple[int, ...] = ()
    without: tuple[int, ...] = ()


class _Entry(NamedTuple):
    """One mention of a host in a hostfile."""

    host: Host
    declared: bool  # its count came from `slots=`, which a host may have only once


def load(source: str | tuple[str, ...]) -> list[Host]:
    """Read a hostfile, an inline list, or a list of lines."""
    if isinstance(source, tuple):
        return parse(source, "hosts", "entry")
    # It is an inline list only if it is no file, has no slash, and has a colon, a comma or a bracket.
    if os.path.lexists(source) or "/" in source or not re.search(r"[:,\[]", source):
        if not os.path.exists(source):
            hint = "" if "/" in source else f" For a host of that name, write {source}:1 or '{source},'."
            raise LaunchError(f"there is no hostfile {source}. Check the path.{hint}", options=("hosts",))
        return parse(read_lines(source, "hostfile"), source)
    return parse(ranges.split(source), "--hosts", "entry")


def parse(lines: Iterable[str], origin: str, unit: str = "line") -> list[Host]:
    """Return the hosts that have a slot, in their order. An error names its place by `origin` and `unit`."""
    hosts: dict[tuple[str, str | None, int | None], Host] = {}
    declared = set()  # the hosts that have had a `slots=`
    entries = 0
    for number, line in _uncommented(lines, origin):
        try:
            for host, has_slots_key in _parse_line(line):
                key = host.name.lower(), host.user, host.port
                if has_slots_key and key in declared:
                    raise ValueError(f"one `slots=` for {host.name}, and this is its second")
                if has_slots_key:
                    declared.add(key)
                if key in hosts:
                    total = sum(1 if each.slots is None else each.slots for each in (host, hosts[key]))
                    host = hosts[key]._replace(slots=_number(str(total), "slots", 0, MAX_SLOTS))
                hosts[key] = host
                entries += 1
                if len(hosts) > ranges.MAX_HOSTS or entries > _MAX_ENTRIES:
                    raise ValueError(f"at most {ranges.MAX_HOSTS:,} hosts, in {_MAX_ENTRIES:,} entries")
        except ValueError as error:
            shown = line if len(line) <= 60 else line[:57] + "..."
            message = f"{origin}, {unit} {number}: {shown!r}: expected {error}"
            raise LaunchError(message if message.endswith("?") else message + ".", options=("hosts",)) from None
    usable = [host for host in hosts.values() if host.slots != 0]
    if not usable:
        raise LaunchError(f"{origin} names no host with a slot. Expected lines such as {_FORMS}.", options=("hosts",))
    return _with_unique_labels(usable)


def _uncommented(lines: Iterable[str], origin: str) -> Iterator[tuple[int, str]]:
    """Yield the number and the tidied text of each line that holds more than comments: #, // or /* */."""
    comment_start_line = 0  # the number of the line with the /* that is still open, or 0
    for number, raw in enumerate(lines, 1):
        if not comment_start_line and _SIMPLE_LINE.fullmatch(raw):
            yield number, raw
            continue
        kept = []
        for piece in re.split(r"(/\*|\*/|#|//)", ansi.strip(raw)):
            if comment_start_line:
                comment_start_line = 0 if piece == "*/" else comment_start_line
            elif piece in ("#", "//"):
                break
            elif piece == "/*":
                comment_start_line = number
            else:
                kept.append(piece)
        if line := " ".join(" ".join(kept).translate(_TYPOGRAPHY).split()):
            yield number, line
    if comment_start_line:
        raise LaunchError(
            f"{origin}, line {comment_start_line}: expected */ to close this comment.", options=("hosts",)
        )


def _parse_line(line: str) -> Iterator[_Entry]:
    """Yield the hosts of one line, with ranges such as node[1-4] expanded.

    After the host, a line may have KEY=VALUE words, and plain words, called columns here, as batch systems write them.
    """
    if simple := _SIMPLE_LINE.fullmatch(line):
        yield _Entry(Host(simple[1], simple[1], slots=int(simple[2]) if simple[2] else None), bool(simple[2]))
        return
    if len(line) > 1 << 20:
        raise ValueError("a line of at most 1 MiB")
    # Close up loose spacing: "slots = 8" becomes "slots=8", "a, b" becomes "a,b", and "a : 8" becomes "a:8".
    line = re.sub(r" ?([=,]) ?", r"\1", line)
    words = ranges.split(re.sub(r"(?<!:) ?: ?(?=[0-9]+(?: |,|$))", ":", line), " ")
    columns = [word for word in words[1:] if "=" not in word]
    keys = _parse_keys(word for word in words[1:] if "=" in word)
    # Tell the line's format. The result pairs each list of hosts with the count in its column, or with "".
    if len(words) > 2 and len(words) % 2 == 0 and all(map(str.isdigit, words[1::2])) and "@" not in words[2]:
        names_and_counts = list(zip(words[::2], words[1::2], strict=True))  # LSF: "a 4 b 4"
    elif not columns:
        names_and_counts = [(words[0], "")]  # "a", "a:4" or "a slots=4"
    elif columns[0].isdigit() and (len(columns) == 1 or (len(columns) <= 3 and re.search(r"@|\.q$", columns[1]))):
        names_and_counts = [(words[0], columns[0])]  # "a 4", or SGE's host, slots, queue, processors: "a 4 all.q@a 0"
    elif columns[0].isdigit() and len(columns) == 3 and re.fullmatch(r"(?i)undefined|<null>|[0-9,:]+", columns[2]):
        names_and_counts = [(words[0], columns[0])]  # SGE with a plain queue name: "a 4 gpu UNDEFINED"
    else:
        raise ValueError(f"{_FORMS}, one host to a line")
    for names, count_in_column in names_and_counts:
        for item in ranges.split(names):
            user, pattern, count_after_colon = _split_address(item)
            counts = [each for each in (count_after_colon, count_in_column, keys.get("slots")) if each]
            if len(counts) > 1:
                raise ValueError("one count of slots. `host:N` is a count too; a port is `port=N`")
            slots_text = counts[0] if counts else keys.get("max")
            slots = _number(slots_text, "slots", 0, MAX_SLOTS) if slots_text else None
            port = _number(keys["port"], "port", 1, 65535) if "port" in keys else None
            user = user or keys.get("user")
            if user is not None and not re.fullmatch(r"\w[\w.@\\-]{0,254}", user):
                raise ValueError("a user name of letters, digits and . _ -, that does not start with -")
            # A name with a colon is an IPv6 address, which `_split_address` has checked.
            for name in [pattern] if ":" in pattern else map(_checked_name, ranges.expand(pattern)):
                yield _Entry(Host(name, name, user, port, slots), "slots" in keys)


def _parse_keys(words: Iterable[str]) -> dict[str, str]:
    """Read KEY=VALUE words into a dictionary with the keys slots, max, port and user."""
    keys: dict[str, str] = {}
    for word in words:
        written, _, value = word.rstrip(",").partition("=")
        key = _KEY_SPELLINGS.get(written.lower().replace("-", "_"))
        if key is None:
            hint = (
                " To bind ranks, use --bind"
                if written.lower() == "binding"
                else suggest(written.lower(), _KEY_SPELLINGS)
            )
            raise ValueError(f"slots=, max_slots=, port= or user=, and not {written[:30]}=.{hint}".rstrip("."))
        if key in keys or not value:
            raise ValueError(f"one value for {written}")
        keys[key] = value.strip("\"'") or value
    return keys


def _split_address(item: str) -> tuple[str | None, str, str]:
    """Split `user@name:count`."""
    user, at, rest = item.rpartition("@")
    if rest.count(":") < 2:
        name, colon, count = rest.partition(":")
        if not name or (colon and not count):
            raise ValueError(_FORMS)
        return user if at else None, name, count
    # An IPv6 address: "[fd00::1]:8", "[fd00::1]" or "fd00::1".
    match = re.fullmatch(r"\[([\w:.%-]+)\](?::(.+))?|([\w:.%-]+)", rest)
    try:
        ipaddress.IPv6Address(name := match[1] or match[3] if match else "")
    except ValueError:
        raise ValueError("`host:N`, or an IPv6 address such as [fd00::1]:N. A port is `port=N`") from None
    return user if at else None, name, (match and match[2]) or ""


def _checked_name(name: str) -> str:
    if name.startswith("-"):
        raise ValueError("a host name, which cannot start with -")
    if not re.fullmatch(r"\w[\w.-]{0,252}", name, re.A) or name.isdigit():
        raise ValueError(f"a host name of letters, digits and . _ -, in the form {_FORMS}")
    return name


def _number(text: str, what: str, lowest: int, highest: int) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not lowest <= int(text) <= highest:
        raise ValueError(f"{what} to be a whole number from {lowest} to {highest}")
    return int(text)


def _with_unique_labels(hosts: list[Host]) -> list[Host]:
    """Add the user and port to the labels of hosts that share a name, as containers behind ports do."""
    seen: dict[str, int] = {}
    for host in hosts:
        seen[host.name.lower()] = seen.get(host.name.lower(), 0) + 1

    def label(host: Host) -> str:
        return (f"{host.user}@" if host.user else "") + host.name + (f":{host.port}" if host.port else "")

    return [host._replace(label=label(host)) if seen[host.name.lower()] > 1 else host for host in hosts]
