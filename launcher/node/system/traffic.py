"""How many bytes each TCP connection has carried, as `ss --info` shows it.

During a stop, the agent tells by these counts whether a process is uploading a checkpoint. They come from the kernel
over netlink, by the protocol in sock_diag(7).
"""

from __future__ import annotations

import contextlib
import socket
import struct
from typing import Iterator, NamedTuple

_NETLINK_SOCK_DIAG, _SOCK_DIAG_BY_FAMILY, _REQUEST_A_DUMP, _INET_DIAG_INFO = 4, 20, 0x301, 2
_ESTABLISHED = 1 << 1  # a mask of TCP states, with only TCP_ESTABLISHED in it
_HEADER = struct.Struct("IHHII")  # nlmsghdr
_REQUEST = struct.Struct("BBBxI48x")  # inet_diag_req_v2
_INODE = struct.Struct("68xI")  # inet_diag_msg, of which only the last field is read. The attributes follow it
_ATTRIBUTE = struct.Struct("HH")  # rtattr
_COUNTS = struct.Struct("120xQQ")  # tcpi_bytes_acked and tcpi_bytes_received of tcp_info, since Linux 4.1


class Traffic(NamedTuple):
    sent: int
    received: int


def by_socket() -> dict[str, Traffic]:
    """Return each connection's counts, by the name that /proc/PID/fd has for it. A kernel may refuse to tell."""
    found = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError, struct.error):
            for answer in _answers(family):
                if info := _attribute(answer[_INODE.size :], _INET_DIAG_INFO):
                    found[f"socket:[{_INODE.unpack_from(answer)[0]}]"] = Traffic(*_COUNTS.unpack_from(info))
    return found


def _answers(family: int) -> Iterator[bytes]:
    """Yield the kernel's message about each established connection of an address family."""
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(0.5)
        request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), _ESTABLISHED)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _REQUEST_A_DUMP, 0, 0) + request)
        while data := kernel.recv(1 << 16):
            while data:
                length, kind, *_ = _HEADER.unpack_from(data)
                if kind != _SOCK_DIAG_BY_FAMILY:  # the end, or an error
                    return
                yield data[_HEADER.size : length]
                data = data[_aligned(length) :]


def _attribute(data: bytes, wanted: int) -> bytes:
    while data:
        length, kind = _ATTRIBUTE.unpack_from(data)
        if kind == wanted:
            return data[_ATTRIBUTE.size : length]
        data = data[_aligned(max(length, _ATTRIBUTE.size)) :]
    return b""


def _aligned(length: int) -> int:
    return (length + 3) & ~3
