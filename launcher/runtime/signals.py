"""Running a job with this process's signals as its controls."""

from __future__ import annotations

import signal

from ..results import Result
from .session import Session

_USUAL = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP


def attend(session: Session) -> Result:
    from ..control.exchange import StopRequest  # by now the local agent is on its way

    job, frontend, loop = session.job, session.frontend, session.loop
    interrupts = 0

    def handle(number: int) -> None:
        nonlocal interrupts
        if number == signal.SIGINT and frontend.interrupt_the_debugger():
            return
        interrupts += number == signal.SIGINT
        if job.is_warned_by(number):
            session.stop(StopRequest(number, warning=True))
        elif number in (signal.SIGUSR1, signal.SIGUSR2) and number not in job.dialect.stop_signals:
            frontend.pass_on_own_signal(number)
        elif number == signal.SIGTSTP:
            frontend.suspend()
        elif interrupts > 1:
            session.kill()
        else:
            session.stop(StopRequest(number))

    for number in {*_USUAL, *job.dialect.stop_signals}:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # under nohup it stays ignored
            loop.on_signal(number, handle)
    return session.run()
