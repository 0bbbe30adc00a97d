"""Dialects: the command lines of other launchers, which launch runs unchanged, as in `launch torchrun ...`.

Each dialect has `FLAGS`, the table of that launcher's flags, and `translate`. That turns the flags into launch's own
options, and into a `Dialect` record for the behaviour that no option of launch expresses. reading.py picks
the dialect for a command line, and makes its job.
"""

from __future__ import annotations


def owner_of(word: str) -> str | None:
    """Name the other launcher that has this flag, for the hint that a user gets who gives it to plain `launch`."""
    from . import accelerate, deepspeed, torchrun

    tables = {
        "torchrun": torchrun.FLAGS | torchrun.OLD_FLAGS,
        "deepspeed": deepspeed.FLAGS,
        "accelerate": accelerate.FLAGS,
    }
    for name, table in tables.items():
        if any(word.lstrip("-").replace("-", "_") == key or word in option.aliases for key, option in table.items()):
            return name
    return None
