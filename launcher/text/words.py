"""Writing sizes, durations, rates, signals and counts for people to read, alike in all of the launcher's messages."""

from __future__ import annotations

import difflib
import signal
from collections.abc import Iterable

_SIGNAL_WORDS = {  # what a shell prints of a process that a signal has killed
    "hangup": 1, "interrupt": 2, "illegal instruction": 4, "aborted": 6, "bus error": 7, "floating point exception": 8,
    "floating-point exception": 8, "killed": 9, "segmentation fault": 11, "terminated": 15,
}  # fmt: skip


def show_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if count < 1024:
            return f"{count:.1f}".removesuffix(".0") + " " + unit
        count /= 1024
    return f"{count:.1f} TiB"


def show_duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60} min".removesuffix(" 0 min")
    if minutes:
        return f"{minutes} min {rest} s".removesuffix(" 0 s")
    return f"{rest} s" if seconds >= 10 else f"{max(seconds, 0.1) if seconds else 0:.1f}".removesuffix(".0") + " s"


def show_rate(steps_per_second: float) -> str:
    if 0 < steps_per_second < 1:
        return f"{1 / steps_per_second:.3g} s each" if steps_per_second > 0.01 else f"{1 / steps_per_second:.0f} s each"
    return f"{steps_per_second:.3g}/s" if steps_per_second < 100 else f"{steps_per_second:.0f}/s"


def show_speed(bytes_per_second: float) -> str:
    return _in_thousands(bytes_per_second, "B/s")


def show_flops(operations_per_second: float) -> str:
    return _in_thousands(operations_per_second, "FLOP/s")


def _in_thousands(count: float, unit: str) -> str:
    # From 999.5 on, three digits would round to 1000, so the next prefix is taken.
    power = next((power for power in range(5) if count < 999.5 * 1000**power), 5)
    return f"{count / 1000**power:.3g} {' kMGTP'[power].strip()}{unit}"


def signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def signal_named(word: str) -> int | None:
    """Return the signal that a word stands for: a number, an exit status, a name, or what a shell prints."""
    if word.lstrip("-").isdigit():
        return abs(int(word)) % 128 or None  # an exit status is 128 plus the signal
    return _SIGNAL_WORDS.get(word.lower()) or getattr(signal.Signals.__members__.get(word.upper()), "value", None)


def shorten(text: str, most: int = 200) -> str:
    text = text.replace("\r", r"\r")
    return text if len(text) <= most else text[: most - 3] + "..."


def plural(count: int, noun: str) -> str:
    return f"{count} {noun}" + ("" if count == 1 else "s")


def suggest(word: str, known: Iterable[str]) -> str:
    """Return " Did you mean X?", or nothing."""
    close = difflib.get_close_matches(word, list(known), n=1, cutoff=0.7)
    return f" Did you mean {close[0]}?" if close else ""
