"""Asks git about the user's project: for a run's commit and the files in that, and for --sync's choice of files.

A job never fails for it: without git or a checkout, the answer is empty.
"""

from __future__ import annotations

import os
import re
import subprocess


def top_of(folder: str) -> str | None:
    """Return the top of the checkout that a folder is in."""
    folder = os.path.realpath(folder)
    while not os.path.exists(os.path.join(folder, ".git")):
        if folder == "/":
            return None
        folder = os.path.dirname(folder)
    return folder


def git(folder: str, *words: str) -> bytes:
    """Run git in a folder and return its output, or nothing if it fails. It takes no lock and starts no daemon."""
    argv = ["git", "--no-optional-locks", "-c", "core.fsmonitor=", "-C", folder, *words]
    try:
        return subprocess.run(argv, stdin=subprocess.DEVNULL, capture_output=True, timeout=20, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return b""


def blobs_of(top: str, commit: str) -> dict[str, str]:
    """Return git's name for the content of each file in a commit, by its path from the checkout's top."""
    rows = re.findall(rb"\d+ blob (\w+)\t([^\0]+)\0", git(top, "ls-tree", "-r", "-z", commit))
    return {os.fsdecode(path): name.decode() for name, path in rows}


def commit_of(folder: str) -> str | None:
    """Return the hash of the commit that a folder has checked out, plus "-dirty" if a tracked file has changed."""
    status = git(folder, "status", "--porcelain=v2", "--branch", "--untracked-files=no") if top_of(folder) else b""
    found = re.search(rb"^# branch.oid ([0-9a-f]+)$", status, re.M)
    if not found:
        return None
    # In this format, headers begin with "#", and every other line is a changed file.
    return found[1].decode() + ("-dirty" if re.search(rb"^[^#]", status, re.M) else "")
