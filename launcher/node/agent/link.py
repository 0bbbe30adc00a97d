"""The connection to the controller, as the agent and its parent, the guardian, share it.

It begins as the process's stdin and stdout. In a detached job it is exchanged once, for a socket to the *lead*, the
controller that takes the job over. Over a private socket pair, the agent passes the new socket to the guardian, and
shows that it is still alive.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import struct

_FD = struct.Struct("i")  # a descriptor, as SCM_RIGHTS carries it


class SharedLink:
    """The link's descriptors, taken before the guardian forks the agent.

    The guardian keeps them open too, so the link closes only once both are gone. That tells the controller that the
    node is clean.
    """

    def __init__(self) -> None:
        self.fds = os.dup(0), os.dup(1)  # to read from, and to write to
        os.dup2(os.open(os.devnull, os.O_RDWR), 0)
        os.dup2(2, 1)  # a stray print must not reach the protocol
        self._agents_end, self._guardians_end = socket.socketpair()

    def replace(self, fd: int) -> None:
        """In the agent: hand the guardian a new link, and release the standard streams of the SSH login."""
        self._agents_end.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _FD.pack(fd))])
        leave_the_login()

    def show_life(self) -> None:
        """In an agent that is ending its ranks, which may take long: tell the guardian that it is not stuck."""
        with contextlib.suppress(OSError):
            self._agents_end.send(b"+", socket.MSG_DONTWAIT)

    def wait_for_silence(self, seconds: float) -> None:
        """In the guardian: return once the agent has shown no life for that long."""
        poll = select.poll()
        poll.register(self._guardians_end.fileno(), select.POLLIN)
        while poll.poll(1000 * seconds):
            self._guardians_end.recv(4096)

    def wait_for_hang_up(self) -> None:
        """In the guardian: return once the controller has hung up. Meanwhile, take over any new link."""
        while True:
            poll = select.poll()
            poll.register(self.fds[0], select.POLLRDHUP)
            poll.register(self._guardians_end.fileno(), select.POLLIN)
            if self._guardians_end.fileno() not in dict(poll.poll()):
                return
            for _, _, packed in self._guardians_end.recvmsg(1, socket.CMSG_SPACE(_FD.size))[1]:
                for fd in set(self.fds):
                    os.close(fd)
                self.fds = _FD.unpack(packed) * 2  # the one socket serves both directions
                leave_the_login()


def leave_the_login() -> None:
    """Point the standard streams at /dev/null: sshd keeps a session for as long as anything holds one of its pipes."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for fd in range(3):
        os.dup2(nowhere, fd)
    os.close(nowhere)
