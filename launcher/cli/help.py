"""What --help prints for launch and for each command that starts a job.

The pages are built from the tables of options that the parser reads. The other commands get their help from typer
(app.py).
"""

from __future__ import annotations

import shutil
import textwrap
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..config.job import OPTIONS, Option, flag
from ..schedulers.slurm.request import BATCH_OPTIONS
from .commands import CHECK_OPTIONS
from .dialects import accelerate, deepspeed, torchrun
from .each_host import EXEC_OPTIONS
from .project import CONFIG_OPTIONS
from .wrap.command import WRAP_OPTIONS

Table = Mapping[str, Option]
_HELP_COLUMN, _MAX_PAGE_WIDTH = 24, 100  # the column at which an option's help starts, and the greatest width of a page

_FIRST_PAGE = """\
Usage: launch [OPTIONS] SCRIPT [ARGS...]
       launch COMMAND ...

Run distributed training on one machine or many. When it fails, get one
verdict and nothing left running.

Examples:
  launch --nproc-per-node 8 train.py --lr 3e-4
  launch --hosts hostfile --max-restarts 3 train.py
  launch sbatch --nnodes 4 --gpus-per-node 8 --time 2h train.py
"""
_COMMON = (
    "hosts", "nproc_per_node", "nnodes", "env", "python", "sync", "detach", "prepare", "prepare_dir", "max_restarts",
    "hang_timeout", "log_dir", "dry_run",
)  # fmt: skip
_COMMANDS = {
    "check, exec": "Check the hosts; run a command once on each.",
    "sbatch": "Submit the job to Slurm.",
    "torchrun, deepspeed, accelerate": "Run their command lines, unchanged.",
    "wrap": "Run a script or tool that starts one of those.",
    "explain": "Give the verdict for a run, or for any launcher's log.",
    "ps, logs, attach": "List jobs; show their output; follow one to its end.",
    "rerun, diff": "Run a job again as it was; show how two runs differ.",
    "top, stacks": "Show each rank's step, rate and time; where it is.",
    "report, profile": "Say where a run's time went; trace a few steps.",
    "stop, signal, fetch": "Stop a job; signal its ranks; copy its files here.",
}
_FOOTER = """\
All options: launch run --help. A command's own: launch COMMAND --help.
Also: launch --version, launch --install-completion.
"""


class Command(NamedTuple):
    """The help page of one command. `own` has the tables of options that the page lists in full."""

    usage: str
    about: str
    own: tuple[Table, ...]
    also: tuple[Table, ...] = ()  # launch's options, which its help only points to


JOB_COMMANDS = {
    "run": Command(
        "[OPTIONS] SCRIPT [ARGS...]", "Run a script on every rank. The default command.", (OPTIONS, CONFIG_OPTIONS)
    ),
    "check": Command(
        "[OPTIONS]", "Connect to every host and check it. Start no job.", (CHECK_OPTIONS,), (OPTIONS, CONFIG_OPTIONS)
    ),
    "sbatch": Command(
        "[OPTIONS] SCRIPT [ARGS...]", "Submit the job to Slurm.", (BATCH_OPTIONS,), (OPTIONS, CONFIG_OPTIONS)
    ),
    "rerun": Command(
        "RUN [OPTIONS] [-- ARGS...]",
        "Run a job again, with its code, options and arguments. Options override, and ARGS are added.",
        (),
        (OPTIONS, BATCH_OPTIONS),
    ),
    "exec": Command("[OPTIONS] -- COMMAND...", "Run a command once on each host.", (EXEC_OPTIONS, CONFIG_OPTIONS)),
    "wrap": Command(
        "[OPTIONS] -- COMMAND...",
        "Run a command once. Wherever it starts torchrun, deepspeed or accelerate,\nlaunch takes that one's place.",
        (),
        (WRAP_OPTIONS,),
    ),
    **{
        name: Command("[OPTIONS] SCRIPT [ARGS...]", f"Run {whose} command line, unchanged.", tables, (OPTIONS,))
        for name, whose, tables in (
            ("torchrun", "a torchrun", (torchrun.FLAGS, torchrun.OLD_FLAGS)),
            ("deepspeed", "a deepspeed", (deepspeed.FLAGS,)),
            ("accelerate", "an accelerate launch", (accelerate.FLAGS,)),
        )
    },
}


def first_page() -> str:
    """Return the text of `launch --help`: examples, the common options and the commands."""
    common = {f"{flag(name)} {OPTIONS[name].metavar}": OPTIONS[name].help for name in _COMMON}
    return "\n".join([_FIRST_PAGE, _section("Common options", common), _section("Commands", _COMMANDS), _FOOTER])


def page(name: str) -> str:
    """Return the text of `launch NAME --help`."""
    command = JOB_COMMANDS[name]
    parts = [f"Usage: launch {name} {command.usage}\n\n{command.about}\n"]
    parts += (_section(group, rows) for group, rows in grouped(command.own).items())
    if command.also:
        parts.append("It takes launch's options too, such as --hosts: see launch run --help.\n")
    return "\n".join(parts)


def grouped(tables: Iterable[Table]) -> dict[str, dict[str, str]]:
    """Return each option's help, by its group and by its spellings."""
    groups: dict[str, dict[str, str]] = {}
    for name, option in (entry for table in tables for entry in table.items()):
        spellings = f"{', '.join([flag(name), *option.aliases])} {option.metavar}".strip()
        groups.setdefault(option.group, {})[spellings] = option.help
    return groups


def _section(title: str, rows: Mapping[str, str]) -> str:
    """Format names and their help in two columns. A name that is too long for its column gets a line of its own."""
    width, margin = min(max(shutil.get_terminal_size().columns, 2 * _HELP_COLUMN), _MAX_PAGE_WIDTH), " " * _HELP_COLUMN
    lines = [f"{title}:"]
    for name, text in rows.items():
        lead = f"  {name.strip()}  ".ljust(_HELP_COLUMN)
        if len(lead) > _HELP_COLUMN:
            lines += textwrap.wrap(name, width, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)
            lead = margin
        lines += textwrap.wrap(text, width, initial_indent=lead, subsequent_indent=margin, break_on_hyphens=False)
    return "\n".join(lines) + "\n"
