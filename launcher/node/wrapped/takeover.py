"""Starts launch in the place of a launcher that a program under `launch wrap` is about to run.

launch runs on its own Python, whichever this one is, and cli/wrap/stand_in.py takes over there. It gets the command
line `PYTHON -m MODULE WORDS...` in variables, where other users cannot read it.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import threading
from typing import Any, Callable, Iterator, NamedTuple

from ..system import launchers
from ..system.launchers import Call
from . import variables

# A change in one of these shows that a process is a rank, or a task of Open MPI, that was started below wrap.
MARKS = ("LAUNCH_AGENT_ID", "TORCHELASTIC_RUN_ID", "CROSS_RANK", "OMPI_COMM_WORLD_SIZE")
# Under -I, neither the project's PYTHONPATH nor its working folder can shadow launch's own modules.
_PROGRAM = (
    f"import json, os, sys; sys.path[:] = json.loads(os.environ['{variables.SETTINGS}'])['path']; "
    "from launcher.cli.wrap.stand_in import main; main()"
)
_SEVERAL_NODES = r"--(nnodes|num.machines)[= ](?!1(:1)?(\s|$))|--no.ssh(\s|$)"


class Settings(NamedTuple):
    """What `launch wrap` tells the programs below it."""

    python: str  # launch's own interpreter, with its sys.path
    path: list[str]
    options: list[str]  # launch's options, as words
    marks: dict[str, str | None]  # the values that wrap itself has for MARKS
    pid: int
    view: str  # its `view_of_the_files`


def replace_this_process(call: Call, settings: str) -> None:
    """Become launch, which keeps the process's id and so gets its signals. Return if the original has to run."""
    if command := _command_for(call, settings):
        os.execve(command[0], command, _environment_for(call, settings))


def run_in_place_of(call: Call, original: Callable[[], object], settings: str) -> object:
    """Run launch for a launcher that was called as a function, and return or raise as that function would."""
    if not (command := call.starts_a_job and _command_for(call, settings)):
        return original()
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    ours, theirs = os.pipe()
    env = {**_environment_for(call, settings), variables.CALLER: f"{os.getpid()} {theirs}"}
    with open(ours, "rb") as answer:
        try:
            process = subprocess.Popen(command, env=env, pass_fds=(theirs,))
        finally:
            os.close(theirs)
        with _stopping_on_a_signal(process):
            said = answer.read()
            returncode = process.wait()
    if returncode:
        raise _failure(call, 128 - returncode if returncode < 0 else returncode, json.loads(said or b"{}"))
    return None


def _command_for(call: Call, text: str) -> list[str] | None:
    """Return the command that starts launch, or None where it must not take this launcher's place."""
    settings = Settings(**json.loads(text))
    changed = {name for name in MARKS if os.environ.get(name) not in (None, settings.marks[name])}
    if changed - {"OMPI_COMM_WORLD_SIZE"} or not _can_run_here(settings):
        return None
    # launch and the original cannot be nodes of one job. Neither ssh nor Open MPI passes wrap's variables on.
    is_spread_by_mpi = changed and os.environ["OMPI_COMM_WORLD_SIZE"] != os.environ.get("OMPI_COMM_WORLD_LOCAL_SIZE")
    if re.search(_SEVERAL_NODES, " ".join(call.words)) and (is_spread_by_mpi or _is_logged_in_elsewhere(settings.pid)):
        print(
            f"launch: warning: {call.name} runs as it is, since the job's other nodes are started out of wrap's reach."
            " Give launch wrap --hosts and start only this one, or put launch wrap on each node.",
            file=sys.stderr,
        )
        with contextlib.suppress(OSError):  # wrap then treats it as it would a launch, and does not warn again
            open(os.path.join(os.environ.get(variables.FOLDER, os.devnull), str(os.getpid())), "w").close()
        return None
    return [settings.python, "-I", "-c", _PROGRAM, call.name]  # the name is for ps and pgrep


def _can_run_here(settings: Settings) -> bool:
    """Tell whether launch's Python starts. In a container, or on another machine, it may lack its files."""
    if view_of_the_files() == settings.view:
        return True
    try:
        return not subprocess.call(
            [settings.python, "-I", "-c", ""], stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
    except OSError:
        return False


def view_of_the_files() -> str:
    """Return a name that differs between machines, and between a machine and its containers."""
    return f"{os.uname().nodename} {os.path.realpath('/proc/self/ns/mnt').rpartition('/')[2]}"


def _is_logged_in_elsewhere(wrap: int) -> bool:
    """Tell whether COMMAND has a command running by ssh or pdsh. The logins of launch itself do not count."""
    from ..system import procs

    if not os.path.isdir(folder := os.environ.get(variables.FOLDER, "")):
        return False
    launches = [int(name) for name in os.listdir(folder) if name.isdigit()]
    for pid in procs.descendants(wrap, skip=launches):
        is_a_login = procs.read_text(f"/proc/{pid}/comm") in ("ssh\n", "pdsh\n")
        if is_a_login and "\0-N" not in procs.read_text(f"/proc/{pid}/cmdline"):  # with -N it is only a tunnel
            return True
    return False


def _environment_for(call: Call, settings: str) -> dict[str, str]:
    words = [sys.executable, "-m", call.module, *call.words]
    numbered = {f"{variables.WORD}{number}": word for number, word in enumerate(words)}
    return {**os.environ, **numbered, variables.SETTINGS: settings}


@contextlib.contextmanager
def _stopping_on_a_signal(process: subprocess.Popen[bytes]) -> Iterator[None]:
    """Stop launch if this process is asked to stop, as torchrun stops its ranks. The signal takes effect afterwards.

    launch gets SIGTERM whatever came. It may have had a Ctrl-C itself, and a second would leave no time to save.
    """
    received: list[int] = []
    handlers: dict[int, Any] = {}

    def handle(number: int, _: object) -> None:
        received.append(number)
        process.terminate()

    if threading.current_thread() is threading.main_thread():
        for each in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
            if signal.getsignal(each) not in (signal.SIG_IGN, None):
                handlers[each] = signal.signal(each, handle)
    try:
        yield
    except BaseException:  # from another handler of the program's, as for an alarm
        process.terminate()
        process.wait()
        raise
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if received and handlers[received[0]] is signal.default_int_handler:
        # It is a SystemExit too, so that no traceback follows the verdict.
        raise type("KeyboardInterrupt", (SystemExit, KeyboardInterrupt), {})(128 + signal.SIGINT)
    if received:
        signal.raise_signal(received[0])


def _failure(call: Call, status: int, verdict: dict[str, Any]) -> BaseException:
    """Return an exception that the caller catches as it would the original's.

    It is a SystemExit too. If nothing catches it, the program ends with the job's status, and no traceback pushes the
    verdict off the screen. deepspeed raises nothing else.
    """
    if call.module == launchers.DEEPSPEED:
        return SystemExit(status)
    errors = __import__("torch.distributed.elastic.multiprocessing.errors", fromlist=["ChildFailedError"])
    # accelerate raises torchrun's exception for several processes, and that of subprocess for one.
    theirs = [errors.ChildFailedError, *[subprocess.CalledProcessError] * (call.name == "accelerate")]
    summary = verdict.get("summary") or f"launch ended with status {status}"
    methods = {"__init__": SystemExit.__init__, "__str__": lambda _: summary}
    error: Any = type("ChildFailedError", (*theirs, SystemExit), methods)(status)
    rank = verdict.get("rank")
    failure = errors.ProcessFailure(local_rank=-1, pid=-1, exitcode=verdict.get("returncode") or status, error_file="")
    failure.message = summary
    error.name, error.failures = call.name, {-1 if rank is None else rank: failure}
    error.returncode, error.cmd, error.output, error.stderr = status, [call.name], None, summary
    raised: BaseException = error
    return raised
