"""Keeps secret words of launch's own command line from other users, who can read a batch script and `ps`.

In a batch script, `hide` puts a reference such as @LAUNCH_HIDDEN_1 in a word's place, and the word travels in the job's
environment. When the job starts, `restore` puts it back. `blank_out` deals with `ps`.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Collection

from ..errors import LaunchError

PREFIX = "LAUNCH_HIDDEN_"


def hide(word: str, env: dict[str, str]) -> str:
    """Add the word to that environment, and return its reference."""
    name = f"{PREFIX}{sum(each.startswith(PREFIX) for each in env) + 1}"
    env[name] = word
    return f"@{name}"


def restore(words: list[str]) -> list[str]:
    """Replace references by their words. Their variables leave the environment, so the ranks do not inherit them."""
    hidden = {f"@{name}": os.environ.pop(name) for name in list(os.environ) if name.startswith(PREFIX)}
    if lost := [word for word in words if re.fullmatch(rf"@{PREFIX}\d+", word) and word not in hidden]:
        raise LaunchError(
            f"{lost[0][1:]} is not set. It holds a word that launch sbatch keeps out of its batch script:"
            " submit the job with launch sbatch, or write that word in its place."
        )
    return [hidden.get(word, word) for word in words]


def blank_out(words: Collection[str], secrets: Collection[str]) -> None:
    """Overwrite whole `words`, and `secrets` anywhere, with stars in the command line that `ps` shows for launch.

    `sys.argv` is a copy, and stays as it is.
    """
    whole = [b"\0%s\0" % os.fsencode(word) for word in words]
    if not (whole or secrets):
        return
    with contextlib.suppress(OSError, ValueError), open("/proc/self/stat", "rb") as stat:
        start, end = map(int, stat.read().rpartition(b")")[2].split()[45:47])  # arg_start and arg_end in proc(5)
        with open("/proc/self/mem", "r+b", 0) as memory:
            line = os.pread(memory.fileno(), end - start, start)
            for text in (*whole, *map(os.fsencode, secrets)):
                line = line.replace(text, re.sub(rb"[^\0]", b"*", text))
            os.pwrite(memory.fileno(), line, start)
