"""Telling each dump's rank from its file's name, since a dump does not hold it.

torch appends the rank to whatever TORCH_FR_DUMP_TEMP_FILE says, which may end in digits itself, as a job's id does.
People who collect the files add more numbers, such as a host's.
"""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from .dump import Dump

_NUMBER = re.compile(r"(\d+)")
_BEFORE_A_RANK = re.compile(r"(rank|trace|dump)[-_.]?$")
_MOST_DIGITS = 7


def with_ranks(dumps: Sequence[Dump]) -> list[Dump]:
    """Return the dumps whose names give a rank, with `rank` and `prefix` filled in."""
    alike: dict[str, list[Dump]] = {}
    for dump in dumps:
        alike.setdefault(_NUMBER.sub("0", os.path.basename(dump.path)), []).append(dump)
    return [dump for its_dumps in alike.values() for dump in _number(its_dumps)]


def _number(dumps: Sequence[Dump]) -> list[Dump]:
    """Number files whose names differ only in their digits, by the part of the name that tells most of them apart."""
    names = [_NUMBER.split(os.path.basename(dump.path)) for dump in dumps]  # the numbers are at the odd places
    world = max(dump.world for dump in dumps) or 10**_MOST_DIGITS
    choices = []
    for place in range(1, len(names[0]), 2):
        numbers = [name[place] for name in names]
        for skipped in range(min(map(len, numbers))):  # leading digits that all have may belong to the prefix
            if len({each[:skipped] for each in numbers}) > 1:
                break
            if all(len(each) - skipped <= _MOST_DIGITS and int(each[skipped:]) < world for each in numbers):
                is_marked = bool(_BEFORE_A_RANK.search(names[0][place - 1]))
                choices.append((len(set(numbers)), is_marked, place, skipped))
                break
    if not choices:
        return []
    *_, place, skipped = max(choices)
    return [
        dump._replace(
            rank=int(name[place][skipped:]),
            prefix=os.path.join(os.path.dirname(dump.path), "".join(name[:place]) + name[place][:skipped]),
        )
        for dump, name in zip(dumps, names, strict=True)
    ]
