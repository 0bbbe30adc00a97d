"""The link that an agent and its guardian share. In a detached job it is exchanged once, for one to the lead."""

from __future__ import annotations

import contextlib
import os
import select
import socket
import struct

_FD = struct.Struct("i")


class SharedLink:
    """Made before the fork. The guardian keeps it open too, so that its end tells the controller that all is clean."""

    def __init__(self) -> None:
        self.fds = os.dup(0), os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDWR), 0)
        os.dup2(2, 1)  # a stray print must not reach the protocol
        self._agents_end, self._guardians_end = socket.socketpair()

    def replace(self, fd: int) -> None:
        """In the agent."""
        self._agents_end.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, _FD.pack(fd))])
        leave_the_login()

    def show_life(self) -> None:
        """In an agent that is ending its ranks, which may take long."""
        with contextlib.suppress(OSError):
            self._agents_end.send(b"+", socket.MSG_DONTWAIT)

    def wait_for_silence(self, seconds: float) -> None:
        """In the guardian: return once the agent has shown no life for that long."""
        poll = select.poll()
        poll.register(self._guardians_end.fileno(), select.POLLIN)
        while poll.poll(1000 * seconds):
            self._guardians_end.recv(4096)

    def wait_for_hang_up(self) -> None:
        """In the guardian."""
        while True:
            poll = select.poll()
            poll.register(self.fds[0], select.POLLRDHUP)
            poll.register(self._guardians_end.fileno(), select.POLLIN)
            if self._guardians_end.fileno() not in dict(poll.poll()):
                return
            for _, _, packed in self._guardians_end.recvmsg(1, socket.CMSG_SPACE(_FD.size))[1]:
                for fd in set(self.fds):
                    os.close(fd)
                self.fds = _FD.unpack(packed) * 2
                leave_the_login()


def leave_the_login() -> None:
    """sshd keeps a session for as long as anything holds one of its pipes."""
    nowhere = os.open(os.devnull, os.O_RDWR)
    for fd in range(3):
        os.dup2(nowhere, fd)
    os.close(nowhere)
