"""Putting a job's progress into words, alike for its closing line, `launch top` and `launch report`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ..results import PeakMemory, Progress
from .words import plural, show_duration, show_rate, show_size

_ACCOUNTS = {
    "startup": "start-up",
    "prepare": "prepare",
    "training": "training",
    "stalls": "stalls",
    "restarts": "restarts",
}
_STARTUP = {"connecting": "connecting", "prepare": "preprocessing", "imports": "imports", "setup": "set-up"}
_LARGE_SHARE = 0.15  # of "other", for its line to be named
_FEW_SECONDS = 10  # shares from a shorter time may be off by more than 5 points


def steps_and_rate(progress: Progress) -> str:
    rate = f" at {show_rate(progress.steps_per_second)}" if progress.steps_per_second else ""
    return plural(progress.steps or 0, "step") + rate


def accounts(progress: Progress, details: Mapping[str, str] = {}) -> str:
    """Word the seconds of each account. `details` has what is to follow an account in brackets."""
    shown = [name for name in _ACCOUNTS if progress.seconds.get(name, 0) >= 0.05]
    brackets = {name: f" ({text})" for name, text in details.items() if text}
    return ", ".join(
        f"{_ACCOUNTS[name]} {show_duration(progress.seconds[name])}{brackets.get(name, '')}" for name in shown
    )


def startup(progress: Progress, without: str = "") -> str:
    seconds = {label: progress.startup.get(part) or 0 for part, label in _STARTUP.items() if part != without}
    return ", ".join(f"{label} {show_duration(each)}" for label, each in seconds.items() if each >= 0.05)


def phase_name(phase: str, shares: Mapping[str, float | None]) -> str:
    if phase == "compute" and shares.get("communication") is None:
        return "compute and communication"
    return "checkpoints" if phase == "checkpoint" else phase


def split(shares: Mapping[str, float | None] | None, unsure: Sequence[str] = (), other_at: str | None = None) -> str:
    """Word the shares of the time, but for those below half a percent. `unsure` names those that a GPU may hide."""
    if not shares:
        return ""
    shown = {phase: share for phase, share in shares.items() if share and share >= 0.005}
    words = ", ".join(f"{phase_name(phase, shares)} {share:.0%}" for phase, share in shown.items())
    words += f", mostly at {other_at}" if other_at and shown.get("other", 0) >= _LARGE_SHARE else ""
    doubtful = " and ".join(f'"{phase}"' for phase in shown if phase in unsure)
    return words + (f"; how much of {doubtful} the GPU hides is not known" if doubtful else "")


def split_of_the_training(progress: Progress) -> str:
    is_rough = progress.shares and progress.seconds.get("training", 0) < _FEW_SECONDS
    return ("roughly " if is_rough else "") + split(progress.shares, progress.unsure_shares, progress.other_at)


def peak(memory: PeakMemory) -> str:
    where = f"on {memory.host}" if memory.rank is None else f"by rank {memory.rank} on {memory.host}"
    return f"{show_size(memory.used)} of {show_size(memory.limit)} ({memory.used / memory.limit:.0%}), {where}"


def closing(progress: Progress) -> str:
    """Return what a finished job's last line adds, if it took steps."""
    details = {"startup": startup(progress, without="prepare"), "training": split_of_the_training(progress)}
    return f": {steps_and_rate(progress)}; {accounts(progress, details)}" if progress.steps else ""
