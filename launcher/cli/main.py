"""The `launch` program. It picks the command from the first word, and turns an error into one line and a status.

Each command's module is imported only when that command is run, so that starting a job does not load typer or rich.
"""

from __future__ import annotations

import contextlib
import gc
import io
import os
import sys

from .. import __version__
from ..errors import LaunchError
from .names import VIEW_COMMANDS

_FOR_TYPER = (*VIEW_COMMANDS, "--install-completion", "--show-completion")


def main() -> None:
    """Run the command and exit.

    Python's garbage collector and its own shutdown would add a quarter to the time of a short job. So the collector
    runs seldom, and the shutdown is skipped.
    """
    os._exit(run_and_flush())


def run_and_flush() -> int:
    """Run the command in `sys.argv`, and return its exit status once all of its output is written."""
    gc.set_threshold(100_000)  # importing makes many objects, and no garbage
    status = _run()
    with contextlib.suppress(OSError):
        sys.stdout.flush()  # output that was printed before an error is still in the buffer
    return status


def _run() -> int:
    """Run the command, and return its exit status. An error that is expected becomes a message and a status."""
    _fill_closed_streams()
    try:
        status = _dispatch(sys.argv[1:])
        sys.stdout.flush()
    except LaunchError as error:
        _complain(f"launch: {error}\n")
        status = 2
    except KeyboardInterrupt:
        status = 130  # 128 + SIGINT, as a shell reports it
    except BrokenPipeError:
        _silence(1)
        status = 141  # 128 + SIGPIPE
    except OSError as error:
        what = f"use {error.filename}" if error.filename else "write its output"
        _complain(f"launch: cannot {what}: {error.strerror}.\n")
        _silence(1)
        status = 1
    _complain("")  # flushes stderr
    return status


def _fill_closed_streams() -> None:
    """Fill any closed standard descriptor, which our first socket would otherwise take.

    It is filled with /dev/null, opened for reading, so that a write to it still fails as it would have.
    """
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
    """Point a broken stream at /dev/null. Otherwise Python would try to flush it again at its exit, and complain."""
    with contextlib.suppress(OSError):
        os.dup2(os.open(os.devnull, os.O_WRONLY), fd)


def _complain(text: str) -> None:
    """Write to stderr and flush it, if that can be done."""
    try:
        print(text, end="", file=sys.stderr, flush=True)
    except OSError:
        _silence(2)


def _dispatch(words: list[str]) -> int:
    """Run the command that the first word names. Any other first word begins the command line of `launch run`."""
    if words == ["--version"]:
        print(f"launch {__version__}")
        return 0
    if words[:1] in ([], ["--help"], ["-h"]) and "_LAUNCH_COMPLETE" not in os.environ:
        from .help import first_page

        print(first_page(), end="")
        return 0 if words else 2
    if words and words[0] not in _FOR_TYPER:
        from ..config.interpreter import restore_the_shells_path
        from .commands import JOB_COMMANDS
        from .flags import HelpWanted

        restore_the_shells_path(os.environ)
        name, rest = (words[0], words[1:]) if words[0] in JOB_COMMANDS else ("run", words)
        if "LAUNCH_WRAP" in os.environ:
            from .wrap import environment

            environment.leave()
        try:
            return JOB_COMMANDS[name](rest)
        except HelpWanted as wanted:
            from .help import first_page, page

            # `rest` is `words` itself if no command was named.
            print(page(wanted.command or name) if wanted.command or rest is not words else first_page(), end="")
            return 0
    from .app import invoke

    return invoke(words)
