"""Reading and writing ranges of hosts, such as `node[01-03,7]`, and of numbers, such as `0,8-9`.

The syntax is Slurm's. Options and hostfiles are read with `expand`, which keeps the order, since that decides the
ranks. Messages name many hosts or ranks with `fold`.
"""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable

MAX_HOSTS = 65536


def split(text: str, separators: str = ",") -> list[str]:
    """Split at separators outside brackets."""
    return [item for item in re.findall(rf"(?:\[[^\[\]]*\]|[^{separators}])+", text) if item.strip()]


def expand(text: str) -> list[str]:
    """Expand a list of names and ranges. Raises ValueError with what was expected."""
    names: list[str] = []
    for item in split(text, r",\s"):
        # The pieces at odd indexes are what stood in brackets: "n[1-2]x" gives "n", "1-2" and "x".
        pieces = re.split(r"\[([^\[\]]*)\]", item)
        if any("[" in piece or "]" in piece for piece in pieces):
            raise ValueError("brackets in pairs, as in node[1-4]")
        groups = [[_span(part) for part in piece.split(",")] for piece in pieces[1::2]]
        if len(names) + math.prod(sum(len(span) for span, _ in group) for group in groups) > MAX_HOSTS:
            raise ValueError(f"at most {MAX_HOSTS:,} hosts")
        choices = [[str(n).zfill(width) for span, width in group for n in span] for group in groups]
        # As in Slurm, the last group changes fastest, then the first, then the second.
        for picked in itertools.product(*choices[-2::-1], *choices[-1:]):
            pieces[1::2] = [*picked[-2::-1], *picked[-1:]]
            names.append("".join(pieces))
    return names


def _span(part: str) -> tuple[range, int]:
    """Parse `01-03` or `7`, and return the numbers and the width to which they are padded with zeros."""
    match = re.fullmatch(r"\s*([0-9]{1,18})\s*(?:-\s*([0-9]{1,18})\s*)?", part)
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise ValueError("numbers and rising ranges in brackets, as in node[1-4,7]")
    return range(int(match[1]), int(match[2] or match[1]) + 1), len(match[1])


def expand_numbers(written: str) -> frozenset[int]:
    found: set[int] = set()
    for part in written.replace(" ", "").split(","):
        match = re.fullmatch(r"([0-9]{1,6})(?:-([0-9]{1,6}))?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise ValueError("numbers and ranges such as 0,8-9")
        found.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return frozenset(found)


def _consecutive(numbers: Iterable[int]) -> list[tuple[int, int]]:
    """Return the first and the last number of each run of consecutive numbers."""
    runs: list[tuple[int, int]] = []
    for number in sorted(set(numbers)):
        if runs and runs[-1][1] == number - 1:
            runs[-1] = runs[-1][0], number
        else:
            runs.append((number, number))
    return runs


def _listed(parts: list[str], most: int) -> str:
    return ",".join(parts[:most]) + (",..." if len(parts) > most else "")


def fold_numbers(numbers: Iterable[int], width: int = 0, most: int = 12) -> str:
    """Write numbers as `0-3,7`, padded with zeros to `width`, and cut short after `most` parts."""
    return _listed([f"{a:0{width}}" + (f"-{b:0{width}}" if b > a else "") for a, b in _consecutive(numbers)], most)


def fold(names: Iterable[str], most: int = 12) -> str:
    """Write names for people to read, as `node[1-31]`, cut short after `most` parts."""
    # Split each name around its last number: "gpu07.lab" has the head "gpu", the digits "07" and the tail ".lab".
    parsed = [re.fullmatch(r"(.*?)([0-9]{1,18})?(\D*)", name, re.S) for name in dict.fromkeys(names)]
    parts = [(match[1], match[2] or "", match[3]) for match in parsed if match]
    padded = {(head, len(digits), tail) for head, digits, tail in parts if digits.startswith("0") and digits[1:]}
    # The numbers of the names that fold together, by head, padded width (or 0) and tail.
    families: dict[tuple[str, int, str], list[int]] = {}
    for head, digits, tail in parts:
        key = head, len(digits), tail
        if not digits or ":" in head:  # such a name stays whole, with no numbers and the width -1
            families[head + digits + tail, -1, ""] = []
        else:
            families.setdefault(key if key in padded else (head, 0, tail), []).append(int(digits))
    folded = []
    for (head, width, tail), numbers in families.items():
        middle = fold_numbers(numbers, max(width, 0), most)
        folded.append(f"{head}[{middle}]{tail}" if len(numbers) > 1 else head + middle + tail)
    return _listed(folded, most)
