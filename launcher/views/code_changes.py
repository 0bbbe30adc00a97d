"""Working out how a run's frozen code differed from its git commit or, without one, from the script's previous run."""

from __future__ import annotations

import contextlib
import hashlib
import os
from typing import Any, NamedTuple

from ..archive import copies, git
from ..archive.copies import StoredCopy, Unreadable
from ..errors import LaunchError
from ..text.words import plural
from . import catalogue, comparing
from .run import Run

_RUNS_SEARCHED = 200
_MOST_FILES = 200  # that are compared line by line


class Changes(NamedTuple):
    summary: str
    files: list[dict[str, Any]]  # as in `Comparison.code`


def of(run: Run) -> Changes:
    try:
        copy = StoredCopy(copies.folder_of(run.run_id))
        return _since_the_commit(run, copy) or _since_the_previous_run(run, copy)
    except Unreadable:
        return Changes("no copy of it is here: it was pruned, or the run had --no-freeze or an earlier release", [])


def _since_the_commit(run: Run, copy: StoredCopy) -> Changes | None:
    """Return None unless the run's commit is still in its checkout."""
    commit = ((run.has_report and run.result.commit) or (run.record and run.record.commit) or "").removesuffix("-dirty")
    top = git.top_of(copy.listing.folder) if copy.listing.folder and commit.isalnum() else None
    if not (top and (committed := git.blobs_of(top, commit))):
        return None
    files: list[dict[str, Any]] = []
    for name, file in sorted(comparing.code_files(copy, comparing.written_by(copy)).items()):
        path = os.path.relpath(os.path.realpath(os.path.join(copy.listing.folder, name)), top)
        blob = committed.get(path)
        # A file of settings that git does not know may well be an output, or hold secrets.
        if not file.digest or path.startswith("../") or not (blob or file.is_tracked or path.endswith(".py")):
            continue
        content = copy.content(file.digest)
        if not (blob and blob == _name_of_a_blob(content, len(blob))) and len(files) < _MOST_FILES:
            files.append(comparing.difference(path, git.git(top, "cat-file", "blob", blob) if blob else None, content))
    files = [each for each in files if each["lines"]]
    return _changes(files, "that commit")


def _changes(files: list[dict[str, Any]], base: str) -> Changes:
    differ = f"{plural(len(files), 'file')} {'differ' if files[1:] else 'differs'} from" if files else "as in"
    return Changes(f"{differ} {base}", files)


def _name_of_a_blob(content: bytes, digits: int) -> str:
    """Return git's name for a file's content: see "Object Storage" in the Pro Git book."""
    return hashlib.new("sha1" if digits == 40 else "sha256", b"blob %d\0%s" % (len(content), content)).hexdigest()


def _since_the_previous_run(run: Run, copy: StoredCopy) -> Changes:
    own = run.record
    for other in catalogue.recent(_RUNS_SEARCHED) if own else ():
        if own and (record := other.record) and record.started < own.started:
            if (record.cwd, record.program) != (own.cwd, own.program):
                continue
            with contextlib.suppress(Unreadable, LaunchError):
                files = comparing.code_differences(StoredCopy(copies.folder_of(other.run_id)), copy)
                return _changes(files, f"the script's previous run, {other.title}")
    return Changes("there is no commit, and no earlier run of the script, to compare it with", [])
