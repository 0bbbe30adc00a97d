"""torchrun's and deepspeed's command lines, each translated into launch's own options."""

from __future__ import annotations


def owner_of(word: str) -> str | None:
    """Name the launcher that has this flag."""
    from . import deepspeed, torchrun

    for name, table in (("torchrun", torchrun.FLAGS), ("deepspeed", deepspeed.FLAGS)):
        if any(word.lstrip("-").replace("-", "_") == key or word in option.aliases for key, option in table.items()):
            return name
    return None
