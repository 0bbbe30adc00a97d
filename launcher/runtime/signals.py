"""Making this process's signals the controls of a job: Ctrl-C stops it, Ctrl-Z suspends it, and USR1 is passed on.

The command line and the lead of a detached job do this. The library leaves its caller's signals alone.
"""

from __future__ import annotations

import signal
from typing import TYPE_CHECKING

from ..results import Result

if TYPE_CHECKING:
    from .session import Session

_USUAL = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP


def run_in_the_foreground(session: Session) -> Result:
    with session:
        obey_signals(session)
        return session.run()


def obey_signals(session: Session) -> None:
    job, frontend, loop = session.job, session.frontend, session.loop
    interrupts = 0

    def handle(number: int) -> None:
        nonlocal interrupts
        if number == signal.SIGINT and frontend.interrupt_the_debugger():
            return
        interrupts += number == signal.SIGINT
        if job.is_warned_by(number):
            session.stop(number, is_a_warning=True)
        elif number in (signal.SIGUSR1, signal.SIGUSR2) and number not in job.dialect.stop_signals:
            frontend.pass_on_own_signal(number)
        elif number == signal.SIGTSTP:
            frontend.suspend()
        elif interrupts > 1:
            session.kill()
        else:
            session.stop(number)

    for number in {*_USUAL, *job.dialect.stop_signals}:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # under nohup it stays ignored
            loop.on_signal(number, handle)
