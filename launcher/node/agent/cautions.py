"""Warnings about a job that will run, but perhaps not as it was meant to. The agent gives them before each attempt.

There are three: another run uses the same GPUs, the code reads variables that were not forwarded to this host, or the
code has been edited since the last attempt. A check that fails must not end the job. All the checks may block, so the
caller runs them in a thread.
"""

from __future__ import annotations

import contextlib
import os
import threading
from typing import Iterator

from ..checks.survey import Survey
from ..code import training
from ..system import strays
from ..system.private_dir import NodeError, write_whole
from ..system.procs import read_text
from ..wire.outbox import Outbox
from ..wire.to_agent import Start

_READ_TIMEOUT = 0.5  # seconds for which the ranks' start waits for the code to be read
_SLOTS_FILE = "slots"  # in an agent's folder: its run's id, then a line for each GPU or slot that it uses


class Cautions:
    """Makes those checks on one node, and remembers the code's digests from one attempt to the next."""

    def __init__(self, outbox: Outbox, survey: Survey) -> None:
        self._outbox, self._survey, self._spec = outbox, survey, survey.spec
        self._digests: dict[str, str] | None = None  # by path. None until the code has been read once
        self._given_before_detaching: list[str] = []

    def ahead_of_detaching(self, run_id: str) -> list[str]:
        """Return the first attempt's warnings early, while the user of `--detach` is still there to read them.

        The attempt itself may begin hours later, and does not repeat them.
        """
        with contextlib.suppress(OSError, NodeError):
            self._given_before_detaching += self._shared_gpu_warnings(run_id)
        if self._spec.not_forwarded:
            self._given_before_detaching += self._check_code_for_the_first_time()
            self._digests = None  # or an edit before the first attempt would be reported as one between attempts
        return self._given_before_detaching

    def before_an_attempt(self, layout: Start) -> None:
        """Send the warnings. The code is read in a thread, since that may take longer than the ranks should wait."""
        if self._spec.each_host:  # `launch exec`, which starts no ranks
            return
        with contextlib.suppress(OSError, NodeError):
            for text in self._shared_gpu_warnings(layout.run_id):
                self._warn(text)
        if self._spec.not_forwarded or layout.max_restarts:
            reader = threading.Thread(target=self._check_code, daemon=True)
            reader.start()
            reader.join(_READ_TIMEOUT)

    def _warn(self, text: str) -> None:
        if text not in self._given_before_detaching:
            self._outbox.note(text, warning=True)

    def _check_code(self) -> None:
        if self._digests is None:
            for text in self._check_code_for_the_first_time():
                self._warn(text)
            return
        if edited := training.edited_since(self._digests):
            self._warn(f"{edited} changed since the last attempt began, and this one runs the new version")
        self._digests = training.digests(list(self._digests))

    def _check_code_for_the_first_time(self) -> list[str]:
        """Take the code's first digests, and return the warning about variables, if there is one."""
        spec, survey = self._spec, self._survey
        with contextlib.suppress(OSError, NodeError):
            paths = training.files_of(spec.mode, spec.target, spec.args, survey.python, survey.env)
            self._digests = training.digests(paths)
            return list(filter(None, [training.missing_variables_warning(spec.not_forwarded, paths, survey.env)]))
        return []

    def _shared_gpu_warnings(self, run_id: str) -> Iterator[str]:
        """Yield a warning for each other run on this machine that uses our GPUs or slots.

        Our own list is written first, so that of two jobs that start at once, at least one sees the other.
        """
        # `shares` has entries such as "GPU 0". `scratch` is this agent's folder, beside those of the other agents.
        ours, scratch = self._survey.shares, self._survey.upkeep.scratch
        if not ours:
            return
        write_whole(os.path.join(scratch, _SLOTS_FILE), "\n".join([run_id, *ours]).encode())
        for agent in strays.neighbours_of(os.path.basename(scratch)):
            other, *theirs = read_text(os.path.join(os.path.dirname(scratch), agent, _SLOTS_FILE)).split("\n")
            if other != run_id and (in_common := [each for each in ours if each in theirs]):
                kind, numbers = in_common[0].split()[0], ",".join(each.split()[1] for each in in_common)
                fix = "Choose others with --include or --exclude, or see launch ps"
                yield f"run {other} is already using {kind}{'s' if in_common[1:] else ''} {numbers}. {fix}"
