"""The entry point: picks the command, and turns a LaunchError into one line and exit status 2."""

from __future__ import annotations

import contextlib
import gc
import os
import sys

from ..errors import LaunchError

_FOR_TYPER = ("explain", "ps", "stacks", "stop", "--help", "-h", "--install-completion", "--show-completion")
JOB_COMMANDS = ("run", "check", "sbatch", "torchrun", "deepspeed")


def main() -> None:
    for fd in (0, 1, 2):  # a closed one would be taken by our first socket
        try:
            os.fstat(fd)
        except OSError:
            os.open(os.devnull, os.O_RDWR)
    try:
        status = _dispatch(sys.argv[1:])
        sys.stdout and sys.stdout.flush()
    except LaunchError as error:
        print(f"launch: {error}", file=sys.stderr)
        status = 2
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        with contextlib.suppress(OSError):
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        status = 141
    gc.freeze()  # the process is ending: collecting garbage would only take time
    sys.exit(status)


def _dispatch(words: list[str]) -> int:
    if words == ["--version"]:
        from .. import __version__

        print(f"launch {__version__}")
        return 0
    if words and words[0] not in _FOR_TYPER:
        from . import commands
        from .flags import HelpWanted

        name, rest = (words[0], words[1:]) if words[0] in JOB_COMMANDS else ("run", words)
        if name == "run" and words[0] == "ds" and not os.path.exists("ds"):
            name, rest = "deepspeed", words[1:]
        try:
            return int(getattr(commands, name)(rest))
        except HelpWanted:
            words = [name, "--help"]
    from .app import invoke

    return invoke(words)
