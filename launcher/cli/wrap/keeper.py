"""Runs the COMMAND of `launch wrap`, and sees to it that nothing of it is left, however wrap ends.

There are three processes of ours. The *front* is the one that the user started. It passes its signals to the *keeper*,
its child, which starts COMMAND and adopts all orphans. COMMAND runs in the front's process group, so that the terminal
works as ever, and the keeper in a group of its own, so that it outlives a SIGKILL of that group. The *witness* idles in
the front's group: a signal that it gets too has reached COMMAND already, and must not be sent a second time.
"""

from __future__ import annotations

import contextlib
import errno
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from ...config.job import Job
from ...node.system import procs
from . import environment
from .family import Family

_PASSED_ON = (*procs.STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2)
_LOOK_PERIOD = 0.25
_WITNESS_DELAY = 0.2  # how long after the front the witness may tell of the same signal


def run(command: list[str], env: dict[str, str], folder: str, job: Job) -> int:
    """In the front: run the command, and return its status once all is gone. `job` has the options of wrap."""
    sys.stdout.flush()
    sys.stderr.flush()
    # What the caller has set to be ignored, as nohup does, stays so for the command.
    heeded = {number for number in _PASSED_ON if signal.getsignal(number) != signal.SIG_IGN or number != signal.SIGHUP}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*heeded, signal.SIGCHLD})
    procs.adopt_orphans()
    earlier = set(procs.offspring())  # the children of a shell that has replaced itself with wrap
    from_the_front, to_the_keeper = os.pipe()

    def keep() -> int:
        os.close(to_the_keeper)
        return _keep(lambda: _execute(command, env, mask), from_the_front, heeded, folder, job)

    keeper = _fork(keep)
    os.close(from_the_front)
    while not (ended := os.waitpid(keeper, os.WNOHANG))[0]:
        if (number := signal.sigwait({*heeded, signal.SIGCHLD})) != signal.SIGCHLD:
            with contextlib.suppress(OSError):
                os.write(to_the_keeper, bytes([number]))
    # Something is left only if the keeper was killed. Each job's guardian then gives its ranks their grace.
    if [pid for pid in procs.reap_and_list() if pid not in earlier]:
        family = Family(0, folder, job, skip=earlier)
        family.stop(signal.SIGTERM)
        while not family.tend():
            time.sleep(_LOOK_PERIOD)
    returncode = procs.returncode(ended[1])
    return 128 - returncode if returncode < 0 else returncode


def _fork(work: Callable[[], int]) -> int:
    """Start a child that exits with the status that `work` returns, and return its pid."""
    if pid := os.fork():
        return pid
    status = 125
    try:
        status = work()
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(status)


def _execute(command: list[str], env: dict[str, str], mask: set[int | signal.Signals]) -> NoReturn:
    """In a new child, become the command, with signals as wrap itself was given them."""
    for number in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these
        signal.signal(number, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    try:
        try:
            os.execvpe(command[0], command, env)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            os.execvpe("bash", ["bash", *command], env)  # a script without a #! line, which a shell would run itself
    except OSError as error:
        os.write(2, os.fsencode(f"launch: cannot run {command[0]}: {error.strerror}.\n"))
        os._exit(126)


def _keep(execute: Callable[[], int], front: int, heeded: set[signal.Signals], folder: str, job: Job) -> int:
    """Be the keeper. `front` is a pipe with the front's signals, which closes if that is killed."""
    procs.adopt_orphans()
    keeper, (from_the_witness, to_the_keeper) = os.getpid(), os.pipe()

    def bear_witness() -> int:
        procs.die_with(keeper)
        while True:
            os.write(to_the_keeper, bytes([signal.sigwait(heeded)]))

    witness = _fork(bear_witness)
    family = Family(_fork(execute), folder, job, skip={witness})
    group = os.getpgrp()
    os.setpgid(0, 0)
    signal.signal(signal.SIGTTOU, signal.SIG_IGN)  # it writes to the terminal from outside the foreground group
    wake, woken = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    signal.set_wakeup_fd(woken, warn_on_full_buffer=False)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGCHLD})
    sources = [front, wake]
    while not family.tend():
        ready = select.select(sources, [], [], _LOOK_PERIOD)[0]
        if wake in ready:
            os.read(wake, 4096)
        if front not in ready:
            continue
        if not (numbers := os.read(front, 1)):
            sources.remove(front)
            family.stop(signal.SIGTERM)
            continue
        has_news = select.select([from_the_witness], [], [], _WITNESS_DELAY)[0]
        reached = group if has_news and os.read(from_the_witness, 1) == numbers else None
        if numbers[0] in procs.STOP_SIGNALS:
            family.stop(numbers[0], reached)
        else:
            family.pass_on(numbers[0], reached)
    procs.send([witness], signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):
        os.waitpid(witness, 0)
    family.say_what_was_missed()
    environment.remove(folder)  # the front may be gone
    return family.status
