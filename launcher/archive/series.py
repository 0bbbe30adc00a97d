"""A run's *series*: how it has gone over time, rank by rank and stack by stack. It is series.json.gz, in format 1.

The launcher writes it now and then, and at the end, and `launch report` reads it. Fields may only be added, and each
new one needs a default. Times are seconds since `began`, and sizes are bytes.
"""

from __future__ import annotations

import gzip
import json
import zlib
from typing import Any

from ..errors import LaunchError
from ..node.wire.records import Record, dumps, load

VERSION = 1
FILE = "series.json.gz"


class Span(Record):
    """A stretch of the run's time.

    `part` is "connecting", "prepare", "imports", "setup", "training" or "stalls", or "running" for ranks that have
    shown no progress. Where imports could not be told from the script's own set-up, both are "starting".
    """

    part: str
    attempt: int
    began: float
    ended: float


class Point(Record):
    """The run at one moment. The counts are over all attempts so far."""

    at: float
    intervals: int  # between two steps of one attempt
    stepping: float  # the seconds that those have taken
    memory: int  # the most that the ranks of one host have used since the point before, or 0 if that is not known


class RankTime(Record):
    """What one rank has used, over all attempts. A size that is not known is 0."""

    rank: int
    host: str
    seconds: dict[str, float]  # by phase. It lacks "communication" where that counts as "compute"
    peak: int
    gpu_peak: int
    gpu_total: int


class Series(Record):
    version: int
    began: float  # by the calendar's clock
    spans: list[Span]
    points: list[Point]
    ranks: list[RankTime]
    # The seconds of all ranks in each stack. That is a phase, or "workers", and then the frames from the outermost on,
    # with semicolons between them.
    stacks: dict[str, float]
    so_far: Any = None  # until the run has a report, what that would say


def encode(series: Series) -> bytes:
    return gzip.compress(dumps(series).encode(), 3)


def decode(content: bytes) -> Series | None:
    """Return None if the file is damaged or empty. Raises LaunchError if a later release has written it."""
    try:
        return from_json(json.loads(gzip.decompress(content)))
    except (OSError, EOFError, zlib.error, ValueError, TypeError, KeyError):
        return None


def from_json(stored: Any) -> Series:
    if stored["version"] > VERSION:
        raise LaunchError(f"the run's series has format {stored['version']}, newer than this launch. Upgrade it.")
    return load(Series, stored)
