"""Naming a process group for the user, from what a rank's trace says of it."""

from __future__ import annotations

from ..node.wire.progress import Group
from .stacks import name_ranks


def is_the_default(key: str) -> bool:
    return key.partition("/")[0] == "0"


def describe(group: Group) -> str:
    """Return a phrase such as "the default group" or "group tp (ranks 0-3)"."""
    if is_the_default(group.name):
        return "the default group"
    label = group.name.partition("/")[0][:12] if group.label in ("", "undefined") else group.label
    return f"group {label}" + (f" ({name_ranks(sorted(group.members))})" if group.members else "")
