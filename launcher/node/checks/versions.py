"""The versions of the ranks' Python, torch and deepspeed. They are read from folder names: importing takes seconds."""

from __future__ import annotations

import contextlib
import os
import sys

from ..system import programs
from ..system.digests import digest
from ..system.private_dir import node_dir, write_whole
from ..system.procs import read_text
from ..wire.facts import Versions

_STEERING = ("PYTHONPATH", "PYTHONHOME", "PYTHONUSERBASE", "PYTHONNOUSERSITE", "PYTHONPLATLIBDIR", "HOME")
_QUESTION = """
import os, site, sys
print("version python", *sys.version.split()[:1])
for folder in filter(os.path.isdir, reversed(sys.path)):
    for name in os.listdir(folder) if os.access(folder, os.R_OK) else ():
        if name.endswith(".dist-info") and name.startswith(("torch-", "deepspeed-")):
            print("version", *name[:-10].split("-", 1))
for folder in filter(None, (*sys.path, site.USER_SITE)):
    print("searched", folder)
"""


def ask_for_versions(python: str, env: dict[str, str]) -> tuple[int, str]:
    """Starting it is an eighth of a host's start-up, so its answer is kept until a folder that it searched changes.

    That is only for the agent's own interpreter: another may be a wrapper, which picks any.
    """
    if python != sys.executable:
        return _ask(python, env)
    steering = sorted((name, value) for name, value in env.items() if name in _STEERING)
    here = os.getcwd() if "PYTHONPATH" in env else ""  # which its entries may count from
    path = os.path.join(node_dir("versions"), digest(python, steering, here))
    stamp, _, text = read_text(path).partition("\n")
    if stamp == _stamp(python, text):
        return 0, text
    status, text = _ask(python, env)
    if not status:
        with contextlib.suppress(OSError):
            write_whole(path, os.fsencode(f"{_stamp(python, text)}\n{text}"))
    return status, text


def _ask(python: str, env: dict[str, str]) -> tuple[int, str]:
    return programs.capture([python, "-c", _QUESTION], env, timeout=60)


def parse_versions(text: str) -> Versions:
    rows = (line.split() for line in text.splitlines())
    said = {row[1]: row[2] for row in rows if len(row) == 3 and row[0] == "version"}
    return Versions(said.get("python", ""), said.get("torch", ""), said.get("deepspeed", ""))


def _stamp(python: str, answer: str) -> str:
    """Installing or removing a package changes its folder's time."""
    folders = [line.partition(" ")[2] for line in answer.splitlines() if line.startswith("searched ")]
    found = [os.stat(path) if os.path.exists(path) else None for path in (python, *folders)]
    return digest(answer, [each and (each.st_dev, each.st_ino, each.st_mtime_ns) for each in found])
