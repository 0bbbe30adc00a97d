"""`launch exec`, which runs one command once on each host, and then lists how it ended on each.

It reaches the hosts as a training job does, and takes those of launch's options that make sense without training.
"""

from __future__ import annotations

import dataclasses
import re
import sys

from ..config.job import HOSTS, OPTIONS, flag
from ..console.tables import table
from ..control.roster import Node
from ..errors import LaunchError
from ..results import RankResult
from ..runtime.dry_run import dry_run
from ..runtime.opening import open_session
from ..runtime.signals import run_in_the_foreground
from ..text.ansi import printable
from ..text.ranges import fold
from ..text.words import signal_name
from . import flags
from .project import CONFIG_OPTIONS, MergedOptions

# launch exec takes the options of the group HOSTS except for these, which only a training job needs.
_TRAINING_HOST_OPTIONS = ("nproc_per_node", "node_rank", "master_addr", "master_port", "min_shm", "grow")
# Of the options in other groups, it takes only these.
_TAKEN_FROM_OTHER_GROUPS = (
    "python", "env", "env_file", "cwd", "sync", "sync_force", "setup", "node_timeout", "grace", "no_prefix",
    "timestamps", "dedup", "log_dir", "quiet", "verbose", "dry_run",
)  # fmt: skip
EXEC_OPTIONS = {
    name: option
    for name, option in OPTIONS.items()
    if name in _TAKEN_FROM_OTHER_GROUPS or (option.group == HOSTS and name not in _TRAINING_HOST_OPTIONS)
}


def run(words: list[str]) -> int:
    """Run the command in `words`, and return the exit status. A single word with shell syntax in it goes to bash."""
    # The parser calls the first word after the options the script. Here that word is the command.
    line = flags.read(words, OPTIONS, CONFIG_OPTIONS)
    if refused := [flag(name) for name in line.options[0] if name not in EXEC_OPTIONS]:
        raise LaunchError(f"{refused[0]} is for training jobs, and launch exec runs one command on each host. Drop it.")
    if not line.script:
        raise LaunchError("there is no command to run. Usage: launch exec [--hosts FILE] -- COMMAND [ARGS...]")
    is_shell_code = not line.args and re.search(r"[\s;|&<>]", line.script)
    program, *args = ["bash", "-c", line.script] if is_shell_code else [line.script, *line.args]
    # `fit` says which of the project's defaults in pyproject.toml apply. Those for --sync and --log-dir do not: a
    # command that only looks at the hosts should neither change their code nor add to the training job's logs.
    choices = MergedOptions(*line.options, fit=EXEC_OPTIONS.keys() - {"sync", "sync_force", "log_dir"})
    job = choices.build(program, args, no_python=True, nproc_per_node=1, no_watch=True)
    job = dataclasses.replace(job, each_host=True)
    if job.dry_run:
        return dry_run(job).exit_code
    session = open_session(job)
    result = run_in_the_foreground(session)
    # List the statuses, unless a verdict already says what went wrong, or all went well under --quiet.
    if session.controller and not (result.verdict or (job.quiet and result.exit_code == 0)):
        sys.stderr.write(_statuses(session.controller.machine.roster.active, result.ranks))
    return result.exit_code


def _statuses(nodes: list[Node], ends: list[RankResult]) -> str:
    """Format how the command ended on each host. Hosts with the same status share a row.

    `ends` has one result for each of `nodes`, in the same order.
    """
    groups: dict[str, list[str]] = {}
    for node, end in zip(nodes, ends, strict=True):
        if end.returncode is None:
            status = f"{node.problem.cause}. {node.problem.fix}" if node.problem else "unknown"
        elif end.returncode < 0:
            status = f"killed by {signal_name(-end.returncode)}"
        else:
            status = f"exit status {end.returncode}" if end.returncode else "ok"
        groups.setdefault(printable(status), []).append(node.label)
    return table([(f"launch: {fold(names)}:", status) for status, names in groups.items()])
