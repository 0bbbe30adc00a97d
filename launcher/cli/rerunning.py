"""The command line of `launch rerun`, which runs a job again with its code, its options and its arguments.

It goes to the folder in which the run was started. A run that `launch sbatch` submitted is submitted again.
"""

from __future__ import annotations

import dataclasses
import os
import sys

from .. import schedulers
from ..archive import copies, invocation
from ..archive.record import RunRecord
from ..config import repeating
from ..config.job import OPTIONS, FlagValues, Job, flag
from ..errors import LaunchError
from ..node.system.wording import first_few
from ..schedulers.slurm import batch
from ..schedulers.slurm.request import BATCH_OPTIONS
from ..views import catalogue
from . import flags

_USAGE = "Usage: launch rerun RUN [OPTIONS] [-- ARGS...]"
# These said when the first submission was to start, and how the command was to wait for it.
_OF_ONE_SUBMISSION = ("dependency", "begin", "hold", "wait", "parsable")
_MOST_NAMES = 20


def read(words: list[str]) -> tuple[Job, batch.Batch | None]:
    """Return the job that the words ask for, and its batch script if it is to be submitted."""
    own, args = (words[: words.index("--")], words[words.index("--") + 1 :]) if "--" in words else (words, [])
    try:
        before = flags.read(own, OPTIONS, BATCH_OPTIONS)
        after = flags.read(before.args, OPTIONS, BATCH_OPTIONS)
    except flags.UnknownFlag as error:
        hint = error.suggestion or " Arguments for the script go after --."
        raise LaunchError(f"there is no option {error.word}.{hint}") from None
    if before.script is None:
        raise LaunchError(f"there is no run to repeat. {_USAGE}")
    if after.script is not None:
        raise LaunchError(f"{after.script} is no option. Arguments for the script go after --. {_USAGE}")
    line = flags.read(own[: -len(before.args) - 1] + before.args, OPTIONS, BATCH_OPTIONS)
    run = catalogue.to_look_at(before.script)
    try:
        return _repeat(run.run_id, run.record, before.script, *line.options, args=args)
    except LaunchError as error:
        raise LaunchError(f"cannot rerun {run.title}: {error}") from None


def _repeat(
    run_id: str, record: RunRecord | None, wanted: str, overrides: FlagValues, for_slurm: FlagValues, *, args: list[str]
) -> tuple[Job, batch.Batch | None]:
    if not (record and (earlier := invocation.read(run_id))):
        typed = f" To run today's code, type this in {record.cwd}: {record.command}" if record else ""
        raise LaunchError(f"its code and exact options were not kept, as no earlier release of launch did.{typed}")
    if earlier.batch is None and for_slurm:
        raise LaunchError(f"{flag(next(iter(for_slurm)))} is an option of launch sbatch, which did not submit it.")
    is_placed = "hosts" in overrides or "hosts" in earlier.options or schedulers.batch_system(os.environ).batch_job()
    if earlier.batch is None and record.scheduler and not is_placed:
        raise LaunchError(
            f"it ran in a {record.scheduler} job that launch did not submit. Rerun it in such a job, or give --hosts."
        )
    overrides = {name: _counted_from_here(name, value) for name, value in overrides.items()}
    _go_to(record.route.folder)
    job, options = repeating.repeated(earlier, overrides, args)
    # The interpreter may have come from the shell of that time. This shell may have another environment active.
    python = record.route.python
    if python != job.interpreter and not job.given & {"python", "setup"} and os.path.isfile(python):
        job, options = repeating.repeated(earlier, overrides | {"python": python}, args)
    if not job.no_freeze:
        job = dataclasses.replace(job, code_from=_copy_of(run_id))
    if "notify" in earlier.options and not job.notify:
        print("launch: warning: its --notify may hold a secret, and was not kept. Give it again.", file=sys.stderr)
    if differing := repeating.other_variables(earlier, job):
        names, fix = first_few(differing, _MOST_NAMES), "If the job reads one, give its old value with --env"
        print(f"launch: warning: your shell's variables differ from the run's: {names}. {fix}.", file=sys.stderr)
    if earlier.batch is None:
        return job, None
    kept = {name: value for name, value in earlier.batch.items() if name not in _OF_ONE_SUBMISSION}
    if record.task_id and wanted not in (record.array_id, record.name):  # one task was named, and not the array
        kept["array"] = record.task_id.partition("_")[2]
    if "nnodes" in overrides or "hosts" in overrides:
        kept.pop("nodes", None)
    if "nodes" in for_slurm and "nnodes" not in overrides:
        job, options = dataclasses.replace(job, nnodes=None), {key: options[key] for key in options if key != "nnodes"}
    return job, batch.compose(job, options, kept | for_slurm)


def _counted_from_here(name: str, value: str | bool | list[str]) -> str | bool | list[str]:
    """Make a path that was typed just now absolute, since the job starts in another folder."""
    if OPTIONS[name].metavar not in ("FILE", "DIR", "PATH") or isinstance(value, bool):
        return value
    if isinstance(value, list):
        return [os.path.abspath(os.path.expanduser(each)) for each in value]
    is_no_path = (name == "hosts" and not os.path.exists(value)) or (name == "python" and "/" not in value)
    return value if is_no_path else os.path.abspath(os.path.expanduser(value))


def _go_to(folder: str) -> None:
    try:
        os.chdir(folder)
    except OSError as error:
        raise LaunchError(f"it was started in {folder}: {error.strerror}. Make that folder again.") from None
    os.environ["PWD"] = folder


def _copy_of(run_id: str) -> str:
    folder, fix = copies.folder_of(run_id), "To run the code as it now is, add --no-freeze."
    if not copies.exists(folder):
        raise LaunchError(f"there is no copy of its code: that was pruned, or only its hosts had the code. {fix}")
    try:
        return copies.StoredCopy(folder).folder
    except copies.Unreadable as why:
        raise LaunchError(f"the copy of its code cannot be read: {why}. {fix}") from None
