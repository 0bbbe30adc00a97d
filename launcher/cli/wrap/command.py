"""The command line of `launch wrap [OPTIONS] -- COMMAND...`."""

from __future__ import annotations

import os
import re
import shutil
import sys
import tempfile

from ...config import hidden_words, spellings
from ...config.job import OPTIONS, FlagValues, as_list, build, flag
from ...config.wrap_line import REFUSED_BY_WRAP
from ...errors import LaunchError
from ...node.system.private_dir import NodeError, node_dir
from ...text import secrets
from .. import flags
from ..script_word import keep_out_of_ps
from . import environment, keeper

WRAP_OPTIONS = {name: option for name, option in OPTIONS.items() if name not in REFUSED_BY_WRAP}
# These name files as the user sees them when typing, and COMMAND may change folder before it starts a launcher.
_PATHS = ("hosts", "env_file", "python", "cwd", "log_dir", "report")


def run(words: list[str]) -> int:
    line = flags.read(words, OPTIONS)
    if not line.script:
        raise LaunchError("there is no command to run. Usage: launch wrap [OPTIONS] -- COMMAND [ARGS...]")
    return run_wrapped(line.options[0], [line.script, *line.args])


def run_wrapped(options: FlagValues, command: list[str]) -> int:
    """Run a command, with launch and these options in the place of each launcher. Return the command's status."""
    if "detach" in options:
        raise LaunchError(
            "--detach would let the command go on before its job has ended. Drop it, and use nohup or tmux."
        )
    if refused := [flag(name) for name in options if name not in WRAP_OPTIONS]:
        raise LaunchError(f"{refused[0]} says how to start a rank, and under wrap the command decides that. Drop it.")
    # Check the options now, and not after hours of the command's own work. It may yet set the variables of --env.
    assigned = [each for each in as_list(options.get("env", [])) if "=" in each]
    checked = build(command[0], command[1:], {**options, "env": assigned, "env_file": None})
    keep_out_of_ps(checked)
    hidden_words.blank_out((), set(secrets.in_text(" ".join(command))))
    command = _runnable(command)
    if checked.dry_run:
        print("launch: the command itself runs for real. --dry-run applies to the jobs that it starts", file=sys.stderr)
    try:
        folder = tempfile.mkdtemp(prefix="", dir=node_dir("wrap"))
    except NodeError as error:
        raise LaunchError(str(error)) from None
    try:
        env = environment.for_the_command(folder, _as_words(options, folder))
        return keeper.run(command, env, folder, checked)
    finally:
        environment.remove(folder)


def _runnable(command: list[str]) -> list[str]:
    """Return the command as it is to be executed, or say why it cannot be. One word of shell code goes to bash."""
    program = command[0]
    if shutil.which(program):
        return command
    if not command[1:] and re.search(r"[\s;|&<>]", program) and not os.path.exists(program):
        return ["bash", "-c", program]
    if re.match(r"[A-Za-z_]\w*=", program):
        return ["env", *command]
    if os.path.isfile(program) and os.access(program, os.X_OK):
        return [os.path.join(".", program), *command[1:]]
    if os.path.isfile(program):
        interpreter = spellings.shell_of(program) or ("python" if program.endswith(".py") else None)
        fix = f"Put {interpreter} in front of it" if interpreter else "Make it executable with chmod +x"
        raise LaunchError(f"{program} cannot be run as a program. {fix}.")
    raise LaunchError(f"there is no program {program}. Check its name, and that its environment is active.")


def _as_words(options: FlagValues, folder: str) -> list[str]:
    """Write the options as a command line that means the same in any folder, and can be used more than once."""
    words = []
    for name, value in options.items():
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
            continue
        for each in as_list(value):
            words.append(f"{flag(name)}={_lasting_path(name, each, folder) if name in _PATHS else each}")
    return words


def _lasting_path(name: str, value: str, folder: str) -> str:
    if (name == "hosts" and not os.path.exists(value)) or (name == "python" and "/" not in value):
        return value
    if name in ("hosts", "env_file") and os.path.exists(value) and not (os.path.isfile(value) or os.path.isdir(value)):
        # A pipe, as from <(...), can be read only once.
        with open(value, "rb") as pipe, tempfile.NamedTemporaryFile(prefix="copy-", dir=folder, delete=False) as copy:
            shutil.copyfileobj(pipe, copy)
        return copy.name
    return os.path.abspath(value)
