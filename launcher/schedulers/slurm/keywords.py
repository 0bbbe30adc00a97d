"""Turning the arguments of `launcher.submit()` into a batch script.

The script runs `launch run`, so each Python value has to become the word that the command line would have for it.
"""

from __future__ import annotations

import datetime
import os
from collections.abc import Mapping, Sequence

from ...config.job import OPTIONS, FlagValues, Job, build
from ...config.repeating import as_typed
from ...config.spellings import refuse_a_launcher
from ...errors import LaunchError
from ...text.words import suggest
from . import batch
from .request import BATCH_OPTIONS


def compose(target: object, args: Sequence[object], keywords: Mapping[str, object]) -> tuple[Job, batch.Batch]:
    if callable(target) or callable(keywords.get("prepare")):
        raise LaunchError("a batch job runs a script, and not a function. Put the call in a script, and submit that.")
    if target is None and not keywords.get("prepare_only"):
        raise LaunchError("expected a script to submit.")
    for name in keywords.keys() - OPTIONS.keys() - BATCH_OPTIONS.keys():
        if hint := suggest(name, BATCH_OPTIONS):
            raise LaunchError(f"there is no option {name}.{hint}")
    options = {name: value for name, value in keywords.items() if name not in BATCH_OPTIONS}
    job = build(target, args, options, by_the_library=True)
    refuse_a_launcher(job)
    own = {name: as_typed(name, getattr(job, name)) for name in OPTIONS if name in job.given}
    for_slurm: FlagValues = {
        name: _as_typed_for_slurm(name, value)
        for name, value in keywords.items()
        if name in BATCH_OPTIONS and value is not None and value is not False
    }
    return job, batch.compose(job, own, for_slurm)


def _as_typed_for_slurm(name: str, value: object) -> str | bool | list[str]:
    if not BATCH_OPTIONS[name].metavar and isinstance(value, bool):
        return value
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, list | tuple | range):
        words = [str(each) for each in value]
        return words if BATCH_OPTIONS[name].repeats else ("-" if name == "nodes" else ",").join(words)
    return os.fsdecode(value) if isinstance(value, os.PathLike) else str(value)
