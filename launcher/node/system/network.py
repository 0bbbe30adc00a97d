"""Finding a master address and port, at which all ranks can reach rank 0, by trying them.

The first host's agent lists its addresses (`candidates`) and listens on a port (`MasterPort`). The other agents `probe`
each address, and must get back that listener's *nonce*, a random word. The launcher uses the same helpers for its own
listeners.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import queue
import socket
import struct
import threading
import time
from typing import Collection

from ..wire.from_agent import Probed, ProbedAll, ProbedRoute
from ..wire.loop import Loop
from ..wire.to_agent import Probe
from .procs import libc
from .threads import map_side_by_side

PROBE_TIMEOUT = 5.0
_BRIDGES = ("docker", "br-", "virbr", "veth", "cni", "flannel", "podman")  # of containers and virtual machines


class _Interface(ctypes.Structure):
    """The start of `struct ifaddrs`. See getifaddrs(3)."""

    _fields_ = (
        ("next", ctypes.c_void_p), ("name", ctypes.c_char_p), ("flags", ctypes.c_uint), ("address", ctypes.c_void_p),
    )  # fmt: skip


def interfaces() -> dict[str, str]:
    """Map each address that another machine might reach to its interface's name."""
    first = ctypes.c_void_p()
    if libc.getifaddrs(ctypes.byref(first)):
        return {}
    found = {}
    pointer = first.value
    while pointer:
        entry = _Interface.from_address(pointer)
        pointer = entry.next
        family = ctypes.c_ushort.from_address(entry.address).value if entry.address else 0
        if entry.flags & 1 and family in (socket.AF_INET, socket.AF_INET6):  # IFF_UP
            # Where the address lies in a sockaddr_in or a sockaddr_in6.
            offset, size = (4, 4) if family == socket.AF_INET else (8, 16)
            address = socket.inet_ntop(family, ctypes.string_at(entry.address + offset, size))
            if not is_loopback(address) and not address.startswith("fe80:"):
                found[address] = os.fsdecode(entry.name).partition(":")[0]
    libc.freeifaddrs(first)
    return found


def is_loopback(address: str) -> bool:
    return address.startswith("127.") or address == "::1"


def resolve(name: str) -> list[str]:
    try:
        return [str(info[4][0]) for info in socket.getaddrinfo(name, None, type=socket.SOCK_STREAM)]
    except (OSError, UnicodeError):
        return []


def candidates(named: list[str]) -> list[str]:
    """List at most 16 of this node's addresses, best first.

    Those that its name resolves to (`named`) come first, and then the one by which ssh came in. Otherwise IPv4 comes
    before IPv6, and the addresses of bridges come last of all.
    """
    own = interfaces()
    preferred = named + os.environ.get("SSH_CONNECTION", "").split()[2:3]
    order = sorted(own, key=lambda a: (own[a].startswith(_BRIDGES), a not in named, a not in preferred, ":" in a))
    return order[:16]


def gloo_interface(own_addr: str, named: list[str]) -> str:
    """Return the interface that gloo has to be told to use, or "" if it will find the right one.

    By itself gloo advertises the first address of the host's name (`named`), or else loopback.
    """
    return interfaces().get(own_addr, "") if own_addr and all(map(is_loopback, named[:1])) else ""


def bind(port: int) -> socket.socket:
    """Listen on every address."""
    if socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=4096)
    return socket.create_server(("", port), backlog=4096)


class MasterPort:
    """Holds the master port until the ranks start, and answers probes with a nonce."""

    def __init__(self, loop: Loop, port: int, avoid: Collection[int]) -> None:
        self._loop = loop
        self.nonce = os.urandom(8).hex()
        self._server = bind(port) if port else self._bind_free(avoid)
        self._server.setblocking(False)
        self.port: int = self._server.getsockname()[1]
        self._callers: dict[socket.socket, None] = {}  # an ordered set, the oldest first
        loop.watch(self._server.fileno(), self._accept)

    @staticmethod
    def _bind_free(avoid: Collection[int]) -> socket.socket:
        # Pick a port below the kernel's ephemeral range, so that no outgoing connection takes it before rank 0 does.
        for _ in range(100):
            port = 15000 + int.from_bytes(os.urandom(4), "big") % 14000
            if port not in avoid:
                with contextlib.suppress(OSError):
                    return bind(port)
        return bind(0)

    def _accept(self) -> None:
        with contextlib.suppress(OSError):
            caller = self._server.accept()[0]
            # Close with a reset, which leaves no TIME_WAIT that could keep rank 0 from binding the port.
            caller.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self._callers[caller] = None
            self._loop.watch(caller.fileno(), lambda: self._hang_up(caller))
            caller.send(self.nonce.encode())
        # Drop the oldest caller before descriptors run out. If it is a real probe, it has long had its answer.
        if len(self._callers) > os.sysconf("SC_OPEN_MAX") // 4:
            self._hang_up(next(iter(self._callers)))

    def _hang_up(self, caller: socket.socket) -> None:
        self._callers.pop(caller, None)
        self._loop.discard(caller.detach())

    def close(self) -> None:
        for each in (self._server, *self._callers):
            self._hang_up(each)


def probe(addresses: list[str], port: int, nonce: str) -> Probed:
    """Try all addresses at once. One that leads to another machine, as docker0's does, gives no or a wrong nonce."""
    results: queue.SimpleQueue[ProbedRoute | str] = queue.SimpleQueue()

    def attempt(address: str) -> None:
        try:
            with socket.create_connection((address, port), PROBE_TIMEOUT) as connection:
                route = ProbedRoute(address, own=connection.getsockname()[0], remote=connection.getpeername()[0])
                right = connection.recv(64) == nonce.encode()
            results.put(route if right else "another program answered")
        except (OSError, UnicodeError, OverflowError) as error:
            results.put((getattr(error, "strerror", None) or str(error)).lower())

    for address in addresses:
        threading.Thread(target=attempt, args=(address,), daemon=True).start()
    reached, errors = [], set()
    deadline = time.monotonic() + PROBE_TIMEOUT + 1
    for _ in addresses:
        try:
            result = results.get(timeout=max(deadline - time.monotonic(), 0))
        except queue.Empty:
            errors.add("timed out")
            break
        if isinstance(result, str):
            errors.add(result)
        else:
            reached.append(result)
            deadline = min(deadline, time.monotonic() + 0.5)  # one works, so give the others only a moment
    return Probed(reached, ", ".join(sorted(errors)))


def probe_all(hosts: list[Probe]) -> ProbedAll:
    """Probe many hosts at once, and return an error for each, which is "" if it was reached."""

    def error_of(host: Probe) -> str:
        for addresses in (host.addresses[:1], host.addresses[:17]):  # the first nearly always answers
            if (found := probe(addresses, host.port, host.nonce)).reached:
                return ""
        return found.error

    return ProbedAll(map_side_by_side(error_of, hosts))
