"""Summing up an error that one rank has just printed, so that a terminal need not show it once for each rank.

`console/folding.py` passes in each burst of output that looks like a traceback. The result, its *gist*, says which
lines are the error, whether another rank printed the same, and whether it only follows from another rank's failure.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

from . import rules
from .diagnose import blame_of
from .errors import Error, Gravity
from .output import ErrorReader, clean
from .tracebacks import CUT_OFF

# The numbers that differ between ranks with the same error: ranks, times, sizes and addresses, but not line numbers.
_VARYING = re.compile(r"(?<=0x)[0-9a-f]+|(?<!line )(?<!\d)\d+")
# Lines that torch, CUDA and gloo print around an error, and that are folded away with it.
_AROUND_AN_ERROR = re.compile(
    r"\s*$|\[?[EF] ?\d+ \d|\[[EF] |Exception raised from|frame #|Extension modules|CUDA kernel errors|For debugging"
    r"|Compile with|Search for|This is typically caused by a remote worker|\s*GLHF|Last error:"
)
_AS_A_VICTIM = {rules.PEER_GONE: "lost a peer", rules.TIMED_OUT: "timed out", rules.ALERTED: "timed out"}


class Gist(NamedTuple):
    lines: frozenset[int]  # the numbers of the lines that belong to an error
    text: str  # equal for ranks that printed the same error
    as_a_victim: str  # "lost a peer" or "timed out" if the error only follows from another rank's, else empty
    only_aborts: bool  # the output only says that the process aborted, and not why


def gist_of(output: str) -> Gist | None:
    """Return the gist of a burst of output, or None unless it holds a complete error."""
    return _gist_of(_VARYING.sub("0", output))


@functools.lru_cache(32)  # a thousand ranks print the same
def _gist_of(output: str) -> Gist | None:
    found: list[Error] = []
    reader, error_lines = ErrorReader(found.append), {}
    for number, raw in enumerate(output.removesuffix("\n").split("\n")):
        line, hooked = clean(raw)
        if reader.feed(line, hooked) or hooked or _AROUND_AN_ERROR.match(line):
            error_lines[number] = line
    reader.close()
    errors = [error for error in found if error.is_exception or error.gravity == Gravity.FATAL]
    if not errors or any(error.chain[-1].name == CUT_OFF for error in errors):
        return None
    blames = [blame_of(error) for error in errors if not error.is_bare_abort]
    is_victim = bool(blames) and all(blame in rules.VICTIMS for blame in blames)
    return Gist(
        frozenset(error_lines),
        "\n".join(error_lines.values()),
        _AS_A_VICTIM[blames[0]] if is_victim else "",
        not blames,
    )
