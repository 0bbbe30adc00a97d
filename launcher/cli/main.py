"""The entry point: picks the command, and turns a LaunchError into one line and exit status 2."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import sys

from ..errors import LaunchError
from ..links.spawning import an_agent_ahead
from .names import LATER_COMMANDS, VIEW_COMMANDS

_OTHER_NAMES = {"ds": "deepspeed", "accelerate-launch": "accelerate"}
_FOR_TYPER = (*VIEW_COMMANDS, "--install-completion", "--show-completion")


def main() -> None:
    sys.exit(_run())


def program() -> None:
    """The installed `launch`. All is written and closed by now, and taking the interpreter apart only takes time."""
    status = _run()
    with contextlib.suppress(OSError):
        sys.stdout.flush()  # what came before an error
    os._exit(status)


def _run() -> int:
    gc.set_threshold(100_000)  # importing makes many objects and no garbage, and every job waits for it
    _secure_streams()
    try:
        with an_agent_ahead() if _looks_local(sys.argv[1:]) else contextlib.nullcontext():
            status = _dispatch(sys.argv[1:])
        sys.stdout.flush()
    except LaunchError as error:
        _complain(f"launch: {error}\n")
        status = 2
    except KeyboardInterrupt:
        status = 130
    except BrokenPipeError:
        _silence(1)
        status = 141
    except OSError as error:
        what = f"use {error.filename}" if error.filename else "write its output"
        _complain(f"launch: cannot {what}: {error.strerror}.\n")
        _silence(1)
        status = 1
    _complain("")
    return status


def _secure_streams() -> None:
    """A closed descriptor would be taken by our first socket. What holds its place fails as a closed one does."""
    for fd, name in enumerate(("stdin", "stdout", "stderr")):
        try:
            os.fstat(fd)
        except OSError:
            os.open(os.devnull, os.O_RDONLY)
        if getattr(sys, name) is None:
            stream = open(fd, "w" if fd else "r", closefd=False)  # noqa: SIM115
            vars(sys).update({name: stream, f"__{name}__": stream})
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _silence(fd: int) -> None:
    """Or the interpreter would try to flush it again at its exit, and say so."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), fd)


def _complain(text: str) -> None:
    """Write to stderr and flush it, if that can be done."""
    try:
        print(text, end="", file=sys.stderr, flush=True)
    except OSError:
        _silence(2)


def _is_a_script(path: str) -> bool:
    return os.path.isfile(path) or os.path.isfile(os.path.join(path, "__main__.py"))


def _looks_local(words: list[str]) -> bool:
    """A guess, made before the options are read. A wrong one costs a little time."""
    elsewhere = ("--host", "-H", "--dry", "--help", "--detach", "sbatch")
    has_a_script = any(word.endswith(".py") for word in words)
    return has_a_script and "SLURM_JOB_ID" not in os.environ and not any(word.startswith(elsewhere) for word in words)


def _dispatch(words: list[str]) -> int:
    if words == ["--version"]:
        from .. import __version__

        print(f"launch {__version__}")
        return 0
    if words[:1] in ([], ["--help"], ["-h"]) and "_LAUNCH_COMPLETE" not in os.environ:
        from .help import first_page

        print(first_page(), end="")
        return 0 if words else 2
    is_script = words and words[0] in LATER_COMMANDS and _is_a_script(words[0])
    if words and (is_script or words[0] not in _FOR_TYPER):
        from .commands import JOB_COMMANDS
        from .flags import HelpWanted

        name, rest = (words[0], words[1:]) if words[0] in JOB_COMMANDS and not is_script else ("run", words)
        if name == "run" and words[0] in _OTHER_NAMES and not os.path.exists(words[0]):
            name, rest = _OTHER_NAMES[words[0]], words[1:]
        try:
            return JOB_COMMANDS[name](rest)
        except HelpWanted:
            from .help import first_page, page

            print(page(name) if rest is not words else first_page(), end="")
            return 0
    from .app import invoke

    return invoke(words)
