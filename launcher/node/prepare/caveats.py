"""Caveats about finished preprocessing: signs that the command has kept something that it should have made anew.

Many commands skip what they find done. launch can run one again, but only the user can judge what it has skipped. The
recorder raises a caveat, and later jobs repeat it until its files are gone or rewritten, or --prepare-force is used.
"""

from __future__ import annotations

import os
from typing import Callable, Iterator, Sequence

from ..system.wording import listed
from .facts import Caveat, Fact

STALE = "stale"  # they are of an earlier run, and what they were made from has changed
ALTERED = "altered"  # something else has changed these outputs
UNFINISHED = "unfinished"  # a try failed just as it wrote them
MISSING = "missing"  # they had vanished, and the command made nothing
_MOST_PATHS = 50
_LAST_MOMENTS = 2 * 10**9  # nanoseconds before a try's last write, in which a file counts as being written
_IF_NOT = "If that is wrong, remove it; if not, run once with --prepare-force"
_WORDING = {
    STALE: "{cause} changed, but --prepare kept {paths} of an earlier run",
    ALTERED: "{paths} changed after it was made, and --prepare kept it",
    UNFINISHED: "a try that failed was writing {paths}, which may be cut short, and --prepare kept it",
    MISSING: "{paths} vanished, and --prepare did not make it again",
}


def raise_one(kind: str, paths: list[str], cause: str = "", lasts: bool = True) -> list[Caveat]:
    """Return a list with that caveat, or an empty one if it is about no path."""
    return [Caveat(kind, sorted(paths)[:_MOST_PATHS], cause, lasts)] if paths else []


def of_a_failed_try(written: list[Fact], name_of: Callable[[Fact], str]) -> list[Caveat]:
    """Return a caveat about the files that a try wrote last, of those that it has `written` in place."""
    files = [fact for fact in written if fact.stamp]
    last_write = max((fact.stamp[1] for fact in files), default=0)
    return raise_one(UNFINISHED, [name_of(fact) for fact in files if fact.stamp[1] > last_write - _LAST_MOMENTS])


def still_open(earlier: Sequence[Caveat], is_settled: Callable[[Caveat, str], bool]) -> Iterator[Caveat]:
    """Yield the caveats of an earlier run, without the paths that a new run has settled."""
    for caveat in earlier:
        if caveat.lasts:
            yield from raise_one(
                caveat.kind, [path for path in caveat.paths if not is_settled(caveat, path)], caveat.cause
            )


def warnings(caveats: Sequence[Caveat], is_new: bool) -> Iterator[str]:
    """Word the caveats that still stand, each path once. `is_new` says that this job has just done the work."""
    named: set[str] = set()
    for caveat in caveats:
        paths = [
            path for path in caveat.paths if path not in named and os.path.exists(path) != (caveat.kind == MISSING)
        ]
        if paths and (caveat.lasts or is_new) and caveat.kind in _WORDING:
            named.update(paths)
            if caveat.kind == MISSING:
                fix = "If it is needed, remove what makes the command skip its work, and run once with --prepare-force"
            else:
                fix = _IF_NOT if caveat.lasts else "If that is wrong, remove it"
            yield f"{_WORDING[caveat.kind].format(cause=caveat.cause, paths=listed(paths))}. {fix}"
