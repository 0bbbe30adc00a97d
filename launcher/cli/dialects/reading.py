"""Makes the `Job` for another launcher's command line, by way of that launcher's dialect."""

from __future__ import annotations

import os
import shutil
import sys
from collections.abc import Sequence
from typing import NamedTuple

from ...config import spellings
from ...config.job import OPTIONS, FlagValues, Job, build, flag
from ...errors import LaunchError
from ...node.system import launchers
from ...node.system.launchers import Call
from .. import flags
from ..script_word import script_of

# By module, the command of launch's whose --help has that launcher's flags.
COMMANDS = {**launchers.NAMES, launchers.OLD_TORCHRUN: "torchrun"}
_ACCELERATES_OTHER_COMMANDS = ("config", "env", "test", "estimate-memory", "merge-weights", "tpu-config", "to-fsdp2")


class Reading(NamedTuple):
    job: Job
    saves_pid: bool  # deepspeed's --save_pid


def read(call: Call, in_front: FlagValues, python: str | None = None) -> Reading:
    """Read the words of a call. `in_front` has launch's own options that stood before the launcher's name.

    `python` is the interpreter that would have run the launcher, and so the ranks.
    """
    words = call.words
    if call.module == launchers.DEEPSPEED:
        from . import deepspeed

        line, translate = _split(call, words, deepspeed.FLAGS, OPTIONS), deepspeed.translate
    elif call.module in (launchers.TORCHRUN, launchers.OLD_TORCHRUN):
        from . import torchrun

        line, translate = _split(call, words, torchrun.FLAGS, OPTIONS, torchrun.OLD_FLAGS), torchrun.translate
    else:
        from . import accelerate

        if call.module == launchers.ACCELERATE:
            words = _after_accelerates_command(words)
        line, translate = _split(call, words, accelerate.FLAGS, OPTIONS), accelerate.translate
    theirs, own = line.options[0], _joined(in_front, line.options[1])
    script = script_of(line._replace(options=[theirs, own]))
    translated, dialect = translate(theirs, own, os.environ)
    options = dict(translated)
    if python and not options.get("python") and not options.get("no_python"):
        options["python"] = _on_the_nodes(python, own)
    args = line.args
    if call.module == launchers.OLD_TORCHRUN and not line.options[2].get("use_env"):
        args = [*_local_rank_argument(options), *args]
    return Reading(build(script, args, options, dialect), bool(theirs.get("save_pid")))


def _split(call: Call, words: Sequence[str], *tables: flags.Table) -> flags.ParsedCommandLine:
    """Split the words as that launcher's parser does. Only accelerate's takes no abbreviations."""
    try:
        return flags.read(words, *tables, abbreviate=call.name != "accelerate")
    except flags.HelpWanted:
        raise flags.HelpWanted(COMMANDS[call.module]) from None


def _after_accelerates_command(words: Sequence[str]) -> Sequence[str]:
    if words and words[0] in _ACCELERATES_OTHER_COMMANDS and not os.path.isfile(words[0]):
        raise LaunchError(f"launch takes only accelerate launch's command line. Run accelerate {words[0]} without it.")
    return words[1:] if words and words[0] == "launch" else words


def _joined(in_front: FlagValues, behind: FlagValues) -> FlagValues:
    """Join launch's options from both sides of the launcher's name, as if they had stood together."""
    own = {**in_front, **behind}
    for name in in_front.keys() & behind.keys():
        earlier, later = in_front[name], behind[name]
        if isinstance(earlier, list) and isinstance(later, list):
            own[name] = earlier + later
        elif OPTIONS[name].only_once:
            raise LaunchError(f"{flag(name)} is given twice, and the first would be lost. Drop one.")
    return own


def _on_the_nodes(python: str, own: FlagValues) -> str:
    """Turn a name such as python3 into the path that the shell would run, unless the nodes have to look it up."""
    if "/" in python or own.keys() & {"setup", "sync", "sync_force"}:
        return python
    if not (path := shutil.which(python)):
        raise LaunchError(f"there is no {python} on PATH. Activate the project's environment, or give its path.")
    return path


def _local_rank_argument(options: dict[str, object]) -> list[str]:
    """Return what torch.distributed.launch puts in front of the script's arguments, unless it has --use-env.

    Before torch 2.0 the flag had an underscore, as that of launch's own --local-rank-arg has.
    """
    if options.get("no_python"):
        raise LaunchError("torch.distributed.launch takes --no-python only with --use-env. Add that.")
    if options.get("local_rank_arg"):
        return []
    is_old = spellings.is_before_torch_2(str(options.get("python") or sys.executable))
    return [("--local_rank" if is_old else "--local-rank") + "=${local_rank}"]
