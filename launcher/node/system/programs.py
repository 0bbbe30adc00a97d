"""Finding and running helper programs, such as nvidia-smi or py-spy, in a given environment and with a time-out."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import threading
from typing import Iterator

from .private_dir import anonymous_file

_running: set[int] = set()  # the pids of the helpers that `capture` has started
_starting = threading.Lock()


@contextlib.contextmanager
def helpers() -> Iterator[set[int]]:
    """Give the pids of the running helpers, which are no part of the job. No other helper starts meanwhile."""
    is_held = _starting.acquire(timeout=0.5)  # a start may hang on its file system, and must not hold up all else
    try:
        yield set(_running)
    finally:
        if is_held:
            _starting.release()


def which(program: str, env: dict[str, str]) -> str:
    """Return the full path of a program by the PATH of `env`, or "" if there is none."""
    folders = [""] if "/" in program else env.get("PATH", os.defpath).split(":")
    paths = (os.path.join(os.getcwd(), folder, program) for folder in folders)
    return next((path for path in paths if os.path.isfile(path) and os.access(path, os.X_OK)), "")


def capture(argv: list[str], env: dict[str, str], timeout: float) -> tuple[int, str]:
    """Run a helper, and return its status and the end of its output: 127 if it cannot start, 124 if it times out.

    The output goes to a file. A pipe could be held open by a daemon that the helper starts.
    """
    with open(anonymous_file(), "rb") as output:
        try:
            with helpers():
                process = subprocess.Popen(
                    argv, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
                )
                _running.add(process.pid)
        except OSError as error:
            return 127, str(error.strerror)
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            threading.Thread(target=_forget, args=(process,), daemon=True).start()  # one that hangs may not die soon
            return 124, ""
        _forget(process)
        output.seek(max(output.seek(0, os.SEEK_END) - (256 << 10), 0))
        return process.returncode, os.fsdecode(output.read())


def _forget(process: subprocess.Popen[bytes]) -> None:
    process.wait()
    _running.discard(process.pid)
