"""The guardian: the first of our processes on a node. It forks the agent, and kills all that is left once that is gone.

The agent does the node's work. The guardian is there so that even a SIGKILL of the agent leaves no rank behind. If the
guardian is the one to be killed, the agent gets SIGHUP and cleans up instead.

An environment variable can give the process a short task in place of a job. One is to clear up after a lost agent. The
other is an *errand*: answering the requests of a command such as `launch logs`.
"""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
import threading

from ..system import procs, strays
from ..system.private_dir import NodeError, node_dir
from ..wire.frames import ERRAND, MARKER
from .link import SharedLink

_STUCK_AGENT_TIMEOUT = 4.0  # once its link has closed, an agent that is silent for this many seconds is killed


def main() -> None:
    if sys.version_info < (3, 8):  # noqa: UP036
        sys.exit("launch-agent: this Python is too old")
    if lost_agent := os.environ.get(strays.SWEEP):
        if strays.sweep_after(lost_agent):
            os.write(1, MARKER)
        return
    if os.environ.pop(ERRAND, ""):
        from ..errands import errand  # imported late, so that it takes no memory during a job

        errand.main()
        return
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # an inherited SIG_IGN would throw exit statuses away: wait(2)
    signal.pthread_sigmask(signal.SIG_SETMASK, {*procs.STOP_SIGNALS, signal.SIGUSR1, signal.SIGUSR2})
    try:
        node_dir()
    except NodeError as error:
        sys.exit(f"launch-agent: {error}")
    link = SharedLink()
    procs.adopt_orphans()
    guardian = os.getpid()
    procs.give_back_memory()
    agent = os.fork()
    agent_id = strays.agent_id(agent or os.getpid())
    try:
        if agent == 0:
            procs.die_with(guardian, signal.SIGHUP)
            gc.disable()  # importing makes many objects and no garbage, so collecting would waste time
            from .agent import serve  # after the fork, so that the guardian's memory holds none of the agent's code

            gc.enable()
            serve(link, agent_id)
        else:
            _watch(agent, link)
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        if agent or os.getppid() != guardian:  # the guardian cleans up, or the agent does if the guardian has died
            survivors = procs.kill_all(procs.reap_and_list)
            for pid in survivors:
                _complain(f"process {pid} cannot be killed")
            if not survivors:
                strays.forget(agent_id)
        os._exit(0)


def _watch(agent: int, link: SharedLink) -> None:
    """Wait for the agent to exit. Pass signals on to it, and kill it if it hangs after its link has closed."""

    def end_a_stuck_agent() -> None:
        link.wait_for_hang_up()
        link.wait_for_silence(_STUCK_AGENT_TIMEOUT)
        procs.send([agent], signal.SIGKILL)

    # Under srun the agent opens its own socket, which the guardian cannot watch. Slurm ends a stuck agent there.
    if "LAUNCH_DIAL" not in os.environ:
        threading.Thread(target=end_a_stuck_agent, daemon=True).start()
    for number in procs.STOP_SIGNALS:
        signal.signal(number, lambda received, _: procs.send([agent], received))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, procs.STOP_SIGNALS)
    pid, status = os.wait()
    while pid != agent:
        pid, status = os.wait()
    signal.pthread_sigmask(signal.SIG_BLOCK, procs.STOP_SIGNALS)
    if os.WIFSIGNALED(status):
        _complain(f"the agent was killed by {signal.Signals(os.WTERMSIG(status)).name}")


def _complain(text: str) -> None:
    with contextlib.suppress(OSError):
        os.write(2, f"launch-agent: {text}\n".encode())
