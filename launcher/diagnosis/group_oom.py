"""Messages for a job in a cgroup with `memory.oom.group` set, as a Kubernetes pod may be.

There the OOM killer kills every process at once, launch's agent on that node too, so all that the launcher sees is a
connection that closes. This module warns beforehand, and explains such a loss by the last figures that the agent sent.
"""

from __future__ import annotations

from ..node.wire.evidence import GroupMemory
from ..text.words import show_size
from . import kinds
from .hosts import Problem

_NEARLY_FULL_SHARE = 0.9


def warning(memory: GroupMemory) -> str:
    """Return a warning if memory is nearly used up.

    It has to come beforehand: if the launcher is in that cgroup too, it is killed before it can give a verdict.
    """
    if not memory.limit or memory.used < _NEARLY_FULL_SHARE * memory.limit:
        return ""
    return (
        f"the job uses over {_NEARLY_FULL_SHARE:.0%} of its memory limit of {show_size(memory.limit)}. Past that,"
        " the kernel kills every process there at once (memory.oom.group), launch's too"
    )


def explained(problem: Problem, memory: GroupMemory | None) -> Problem:
    """Blame memory for a host that was lost without a word, if it has such a cgroup."""
    if not (problem.sudden and memory):
        return problem
    share = f" of its limit of {show_size(memory.limit)}" if memory.limit else ""
    cause = (
        "all its processes went at once, as they do there when memory runs out (memory.oom.group)."
        f" It last used {show_size(memory.used)}{share}"
    )
    check = "To be sure, look for OOMKilled in the pod's status, or for oom-kill in dmesg."
    return Problem(kinds.HOST_OOM, cause, f"{kinds.OVER_ITS_LIMIT.fix}\n{check}")
