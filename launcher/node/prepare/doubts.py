"""Doubts about finished preprocessing: signs that the command has kept something that it should have made anew.

Many commands skip what they find done. launch can run one again, but only the user can judge what it has skipped. The
recorder raises a doubt, and later jobs repeat it until its files are gone or rewritten, or --prepare-force is used.
"""

from __future__ import annotations

import os
from typing import Callable, Iterator, Sequence

from ..system.wording import listed
from .facts import Doubt

STALE = "stale"  # they are of an earlier run, and what they were made from has changed
ALTERED = "altered"  # something else has changed these outputs
UNFINISHED = "unfinished"  # a try failed just as it wrote them
MISSING = "missing"  # they had vanished, and the command made nothing
_MOST_PATHS = 50
_IF_NOT = "If that is wrong, remove it; if not, run once with --prepare-force"
_WORDING = {
    STALE: "{cause} changed, but --prepare kept {paths} of an earlier run",
    ALTERED: "{paths} changed after it was made, and --prepare kept it",
    UNFINISHED: "a try that failed was writing {paths}, which may be cut short, and --prepare kept it",
    MISSING: "{paths} vanished, and --prepare did not make it again",
}


def raise_one(kind: str, paths: list[str], cause: str = "", lasts: bool = True) -> list[Doubt]:
    """Return a list with that doubt, or an empty one if it is about no path."""
    return [Doubt(kind, sorted(paths)[:_MOST_PATHS], cause, lasts)] if paths else []


def still_open(earlier: Sequence[Doubt], is_settled: Callable[[Doubt, str], bool]) -> Iterator[Doubt]:
    """Yield the doubts of an earlier run, without the paths that a new run has settled."""
    for doubt in earlier:
        if doubt.lasts:
            yield from raise_one(doubt.kind, [path for path in doubt.paths if not is_settled(doubt, path)], doubt.cause)


def warnings(doubts: Sequence[Doubt], is_new: bool) -> Iterator[str]:
    """Word the doubts that still stand, each path once. `is_new` says that this job has just done the work."""
    named: set[str] = set()
    for doubt in doubts:
        paths = [path for path in doubt.paths if path not in named and os.path.exists(path) != (doubt.kind == MISSING)]
        if paths and (doubt.lasts or is_new) and doubt.kind in _WORDING:
            named.update(paths)
            if doubt.kind == MISSING:
                fix = "If it is needed, remove what makes the command skip its work, and run once with --prepare-force"
            else:
                fix = _IF_NOT if doubt.lasts else "If that is wrong, remove it"
            yield f"{_WORDING[doubt.kind].format(cause=doubt.cause, paths=listed(paths))}. {fix}"
