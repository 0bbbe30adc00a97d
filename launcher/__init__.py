"""Launch distributed training: `launcher.run("train.py", hosts="hostfile")`.

This module lists the library's public names. `run` and `start` (api.py) run a job that belongs to the calling program.
`submit` and `runs` (handles.py) deal with jobs that outlive it. `once_per_machine` (once.py) is for use inside a
training script.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from . import events
    from .api import RunningJob, run, start
    from .errors import JobFailed, LaunchError, RemoteError
    from .handles import RunHandle, runs, submit
    from .once import once_per_machine
    from .results import Finding, RankResult, Result, Verdict

__version__ = "0.2.0"
__all__ = [
    "Finding", "JobFailed", "LaunchError", "RankResult", "RemoteError", "Result", "RunHandle", "RunningJob", "Verdict",
    "events", "once_per_machine", "run", "runs", "start", "submit",
]  # fmt: skip

# Loaded on first use: a rank that wants only `once_per_machine` should not pay for the controller.
_MODULES = {
    "JobFailed": "errors", "LaunchError": "errors", "RemoteError": "errors", "RankResult": "results",
    "Result": "results", "Verdict": "results", "RunningJob": "api", "run": "api", "start": "api",
    "once_per_machine": "once", "RunHandle": "handles", "runs": "handles", "submit": "handles", "Finding": "results",
}  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name == "events":
            return import_module(".events", __name__)
        if name not in _MODULES:
            raise AttributeError(f"module 'launcher' has no attribute {name!r}")
        return getattr(import_module("." + _MODULES[name], __name__), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
