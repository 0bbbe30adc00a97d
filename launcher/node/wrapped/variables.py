"""The environment variables by which `launch wrap` reaches the programs that its COMMAND starts.

`SITE`, the folder of our sitecustomize.py, comes first in PYTHONPATH. Where PYTHONPATH was empty, `EMPTY` stands in for
that, so that a script's `$PYTHONPATH:src` can still be told to begin with an empty entry, which Python takes for the
working folder. bash_env.sh follows the same rules.
"""

from __future__ import annotations

import os

SETTINGS = "LAUNCH_WRAP"  # the fields of `Settings` in takeover.py, as JSON
FOLDER = "LAUNCH_WRAP_FOLDER"  # wrap's own, which exists only on its machine and while it runs
OWN_BASH_ENV = "LAUNCH_WRAP_BASH_ENV"  # the value that the user had in BASH_ENV
# From a program that launch replaces to that launch: each word of the command line, with its number, and the caller.
WORD, CALLER = "LAUNCH_WRAP_WORD_", "LAUNCH_WRAP_CALLER"

BASH_ENV = os.path.join(os.path.dirname(os.path.abspath(__file__)), "bash_env.sh")
SITE = os.path.join(os.path.dirname(BASH_ENV), "site")
EMPTY = SITE + "/."


def without_site(path: str) -> str:
    """Return the value that PYTHONPATH would have without wrap."""
    return ":".join("" if entry == EMPTY else entry for entry in path.split(":") if entry != SITE)


def with_site(path: str) -> str:
    own = without_site(path)
    return f"{SITE}:{own}" if own else EMPTY
