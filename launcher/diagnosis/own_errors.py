"""The verdict for an exception in launch's own code, in the launcher or in its agent on a node.

It says plainly that the user's job is not at fault, and keeps the traceback for a bug report.
"""

from __future__ import annotations

import dataclasses
import traceback

from ..results import Verdict
from . import kinds


def describe(error: Exception) -> str:
    return "".join(traceback.format_exception(error))


def verdict(traceback: str, stage: str | None, host: str | None = None) -> Verdict:
    lines = traceback.strip().splitlines() or [""]
    error = next((line for line in reversed(lines) if not line.startswith(" ")), "")[:200]
    summary = f"{kinds.LAUNCHER_ERROR.wording}{f' on {host}' if host else ''}, not your job: {error}"
    verdict = kinds.LAUNCHER_ERROR.verdict(summary, stage)
    return dataclasses.replace(verdict, host=host, hosts=[host] if host else [], traceback=traceback.strip())
