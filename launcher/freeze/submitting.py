"""Submitting a job to Slurm with its frozen copy, which is complete before Slurm hears of the job."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import sys
import threading
import time
from collections.abc import Callable

from ..archive import copies, git, invocation, store
from ..config.job import Job
from ..config.repeating import invocation_of
from ..errors import LaunchError
from ..node.errands.run_files import run_path, state_dir
from ..node.system import mounts
from ..node.wire.frozen import MAYBE_OUTPUT, SETTINGS, Writes
from ..schedulers.slurm import batch, request
from . import roots, taking
from .earlier import QUEUED_CODE

_DISK_TIMEOUT = 10.0
_IN_THE_PROJECT, _KEPT_THERE = ".launch/code", 60 * 86400.0


def submit(composed: batch.Batch, job: Job) -> batch.Submission:
    run_id, written = store.new_run_id(), list[str]()
    try:
        folder = "" if job.no_freeze else _freeze(job, run_id, request.waits_for_another(composed.directives), written)
        command = invocation_of(job, composed.given)
        if is_recorded := _within_the_timeout(lambda: invocation.write(run_id, command)) is None:
            written.append(run_path(run_id))
        return batch.submit(composed, job, run_id, {QUEUED_CODE: folder}, is_recorded)
    except LaunchError:
        for path in written:
            shutil.rmtree(path, ignore_errors=True)
        raise


def _freeze(job: Job, run_id: str, waits_for_another: bool, written: list[str]) -> str:
    """Store the job's copy, and return its folder, or "" after a warning. Folders that are made go into `written`."""
    source = taking.source_of(job)
    save: Callable[[str], object]
    if job.code_from:
        save = functools.partial(_share, job.code_from, waits_for_another)
    else:
        taken = taking.take(job, source, roots.interpreter_of(job)[1])
        for text in taken.warnings:
            print(f"launch: warning: {text}", file=sys.stderr)
        taken.origin.commit = git.commit_of(source) if source else None
        listing = taking.without_settings(taken.listing) if waits_for_another else taken.listing
        save = functools.partial(copies.save, listing=listing, contents=taken.contents, origin=taken.origin)
    folder, is_shared = copies.folder_of(run_id), list[bool]()

    def in_the_state_folder() -> None:
        store.make_folder(run_id)
        save(folder)
        is_shared.append(not source or _may_be_shared(state_dir(), source))

    trouble = _within_the_timeout(in_the_state_folder)
    if source and (trouble or not is_shared[0]):
        with contextlib.suppress(OSError, copies.Unreadable):
            save(spare := _folder_in_the_project(source, run_id))
            written.append(spare)
            return spare
    if trouble:
        then = "so the job will run the code as it is when it starts"
        print(f"launch: warning: cannot keep a copy of the code in {state_dir()}: {trouble}, {then}", file=sys.stderr)
    return "" if trouble else folder


def _share(source: str, waits_for_another: bool, folder: str) -> None:
    """Give a rerun the copy of its original. If it waits for another job, that counts as writing all settings."""
    (copy := copies.StoredCopy(source)).share_with(folder)
    if waits_for_another:
        settings = [path for path, file in copy.listing.files.items() if SETTINGS <= file.doubt < MAYBE_OUTPUT]
        copies.save_writes(folder, "awaited", Writes(settings, []))


def _within_the_timeout(work: Callable[[], object]) -> str | None:
    """Do work on a disk that may be full or hang. Return what went wrong, if anything did."""
    outcome: list[str | None] = []

    def attempt() -> None:
        try:
            work()
            outcome.append(None)
        except (OSError, copies.Unreadable) as error:
            outcome.append(getattr(error, "strerror", None) or str(error))

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(_DISK_TIMEOUT)
    return outcome[0] if outcome else "it does not answer"


def _may_be_shared(state: str, project: str) -> bool:
    """Tell whether the nodes, which see the project, may well see the state folder too."""
    return os.stat(state).st_dev in (os.stat(project).st_dev, *mounts.network_devices())


def _folder_in_the_project(project: str, run_id: str) -> str:
    """Make a private place for a copy in the project, and remove those there that no job has used for long."""
    top = os.path.join(project, _IN_THE_PROJECT)
    os.makedirs(top, exist_ok=True)
    with open(os.path.join(top, ".gitignore"), "w") as file:
        file.write("*\n")
    for entry in os.scandir(top):
        if entry.is_dir(follow_symlinks=False) and entry.stat().st_mtime < time.time() - _KEPT_THERE:
            copies.remove(entry.path)
    return os.path.join(top, run_id)
