"""Judging a watched command's connections: to itself, for a download, or to a daemon that may read files for it.

What a command downloads counts as fixed by the command. What a daemon does for it, as Docker, Ray, a database or sshd
would, cannot be seen. A connection is a download if it goes to a web port or a proxy, or opens as HTTP or TLS do.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
import struct

from ..system.procs import read_text
from . import system_calls
from .tracee import Tracee
from .uses import Uses

_WEB_PORTS = {80, 443}
_LOOKUP_PORTS = {0, 53, 88, 389}  # none, DNS, Kerberos and LDAP
_OPENS_A_DOWNLOAD = (b"GET ", b"HEAD ", b"CONNECT ", b"\x16\x03")  # the last is the header of a TLS handshake
# The sockets of services that look up names, keep logs or keys, or manage GPUs. They hand over no data.
_SYSTEM_SERVICES = re.compile(
    r"/dev/log|.*(nscd|/sss/|winbind|nslcd|systemd|dbus|avahi|munge|nvidia|cuda|X11-unix|ssh-|keyring|kcm).*"
)
_MOST_STEPS = 2_000  # for how many stops a thread is followed, to see what it sends first


class Connections:
    """Tells a `Uses` when the command has talked to a daemon."""

    def __init__(self, uses: Uses, env: dict[str, str]) -> None:
        self._uses = uses
        proxies = " ".join(value for name, value in env.items() if name.lower().endswith("_proxy"))
        self._harmless_ports = _WEB_PORTS | _LOOKUP_PORTS | set(map(int, re.findall(r":(\d+)(?=[/ ]|$)", proxies)))
        self._listening: set[str] = set()  # the inodes of the command's own listening sockets
        self._opening: dict[int, dict[int, str]] = {}  # by thread and descriptor: the peers that were sent nothing yet
        self._steps: dict[int, int] = {}

    def follows(self, tid: int) -> bool:
        """Tell whether a thread has to stop at every call for now."""
        return tid in self._opening

    def forget(self, tid: int) -> None:
        """Stop following a thread. A connection of which nothing is known by then may be to a daemon."""
        for peer in self._opening.pop(tid, {}).values():
            self._uses.cannot_see(f"it talks to {peer}")

    def on_call(self, thread: Tracee, name: str, arguments: list[int]) -> None:
        if name == "listen":
            self._listening.add(thread.opened_as(arguments[0])[len("socket:[") : -1])
            return
        address = thread.read(arguments[1], min(arguments[2] & 0xFFFF, 128)).ljust(24, b"\0")
        family, port = struct.unpack_from("H", address)[0], struct.unpack_from("!H", address, 2)[0]
        if family == socket.AF_UNIX:
            self._on_local_socket(thread, address[2:].rstrip(b"\0"), arguments[1] + 2)
        elif family in (socket.AF_INET, socket.AF_INET6) and port not in self._harmless_ports:
            # A listening socket has the state 0A. The columns are described in the kernel's proc_net_tcp.rst.
            tables = read_text(f"/proc/{thread.tid}/net/tcp") + read_text(f"/proc/{thread.tid}/net/tcp6")
            listeners = re.findall(rf"(?m)^ *\d+: \w+:{port:04X} \S+ 0A(?: +\S+){{5}} +(\d+)", tables)
            if self._listening.isdisjoint(listeners):
                host = socket.inet_ntop(family, address[4:8] if family == socket.AF_INET else address[8:24])
                self._opening.setdefault(thread.tid, {})[arguments[0] & 0xFFFFFFFF] = f"{host}, port {port}"
                self._steps[thread.tid] = 0

    def _on_local_socket(self, thread: Tracee, name: bytes, name_at: int) -> None:
        is_abstract = name.startswith(b"\0")
        shown = os.fsdecode(name.replace(b"\0", b"@") if is_abstract else name.partition(b"\0")[0])
        if _SYSTEM_SERVICES.fullmatch(shown) or not (is_abstract or os.path.exists(thread.path(name_at)[0])):
            return
        # The last two columns are a socket's inode and its name, as it was bound.
        bound = re.findall(r"(?m)^(?:\S+ +){6}(\d+) (.+)$", read_text(f"/proc/{thread.tid}/net/unix"))
        inodes = [inode for inode, path in bound if os.path.basename(path) == os.path.basename(shown)]
        if self._listening.isdisjoint(inodes) and (inodes or not is_abstract):
            self._uses.cannot_see(f"it talks to the daemon at {shown}")

    def on_step(self, thread: Tracee) -> None:
        """Take in any call of a thread that is followed."""
        number, (fd, data_at, *_) = thread.call()
        name, opening = system_calls.NAMES.get(number), self._opening[thread.tid]
        if name in ("close", "write", "writev", "sendto", "sendmsg") and (peer := opening.pop(fd & 0xFFFFFFFF, "")):
            with contextlib.suppress(struct.error):
                if name == "sendmsg":  # the third field of struct msghdr points to the vector
                    data_at = struct.unpack("Q", thread.read(data_at + 16, 8))[0]
                if name in ("sendmsg", "writev"):
                    data_at = struct.unpack("Q", thread.read(data_at, 8))[0]
            if name != "close" and not thread.read(data_at, 8).startswith(_OPENS_A_DOWNLOAD):
                self._uses.cannot_see(f"it talks to {peer}")
        self._steps[thread.tid] += 1
        if not opening or self._steps[thread.tid] > _MOST_STEPS:
            self.forget(thread.tid)
