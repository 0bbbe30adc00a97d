"""Frames and messages between a controller and an agent. No I/O, and no pickle.

A frame is a kind, a rank and a length, then that many bytes. A MESSAGE frame holds one JSON object.
"""

from __future__ import annotations

import json
import re
import struct
from typing import Any, Dict

Message = Dict[str, Any]

VERSION = 2
MARKER = b"\0launch-agent\0"  # whatever a login script prints comes before this
MAX_FRAME = 16 << 20
MESSAGE, STDOUT, STDERR, VALUE, STDIN, PAYLOAD = range(1, 7)
PREPARE, PRELOAD, SETUP = -1, -2, -3  # stand where a rank would, for a node's other processes
ORPHAN_GRACE = 2.0  # from TERM to KILL, on an agent that has lost its controller

_HEADER = struct.Struct("!BiI")
_NUMBER = (int, float)

_TROUBLE = {"cause": str, "fix": str}
_FACTS = {
    "hostname": str, "machine": str, "ranks": int, "gpus": int, "busy_gpus": [str], "script": str, "command": str,
    "versions": {"python": str, "torch": str, "deepspeed": str},
    "shm": ({"size": int, "free": int, "writable": bool}, None), "disk": ({"path": str, "free": int}, None),
    "open_files": int, "locked_memory": (int, None), "infiniband": bool,
}  # fmt: skip
_EVIDENCE = {
    "exception": str, "exit_traceback": str, "crash": str, "record": str, "stderr": str, "stdout": str,
    "lines_after": int, "shimmed": bool, "torch": str, "shm": ({"size": int, "free": int, "when": str}, None),
    "files": [{"path": str, "state": str, "mapped": int, "size": int}],
    "oom": ({"counter": str, "limit": int}, None), "peak": int,
}  # fmt: skip

# After its spec, an agent takes nothing but these: layout, addresses and signals, none of which can carry code.
TO_AGENT: dict[str, Any] = {
    "beat": {"until": _NUMBER}, "pause": {}, "bye": {}, "dump": {"number": int, "ending": bool},
    "credit": {"bytes": int}, "signal": {"number": int},
    "listen": {"port": int, "avoid": [int]},
    "probe": {"addresses": [str], "port": int, "nonce": str},
    "mark": {"nonce": str, "index": int}, "look": {"nonce": str},
    "prepare": {"run_id": str, "accept": [str]}, "verify": {"token": str},
    "start": {"run_id": str, "attempt": int, "max_restarts": int, "first_rank": int, "world": int, "node_rank": int,
              "nodes": int, "master_addr": str, "master_port": int, "own_addr": str},
    "stop": {"grace": _NUMBER, "signal": int, "term_if_handled": bool},
}  # fmt: skip
FROM_AGENT: dict[str, Any] = {
    "beat": {"clock": _NUMBER, "paused": bool, "quiet": _NUMBER},
    "pause": {}, "fed": {}, "marked": {}, "looked": {"first": int},
    "hello": {"agent_id": str}, "unable": _TROUBLE, "fault": {"traceback": str},
    "ready": {"facts": (_FACTS, None), "trouble": [_TROUBLE]},
    "listening": {"port": int, "addresses": [str], "nonce": str, "error": str},
    "probed": {"reached": [{"address": str, "own": str, "remote": str}], "error": str},
    "note": {"text": str, "warning": bool},
    "prepared": {"token": str, "skipped": bool, "trouble": (_TROUBLE, None)},
    "raised": {"rank": int, "evidence": _EVIDENCE},
    "exited": {"rank": int, "returncode": int, "stopped": bool, "cut_short": bool, "evidence": (_EVIDENCE, None)},
    "stacks": {"number": int, "ranks": [{"rank": int, "state": str, "text": str, "note": str}]},
    "idle": {"survivors": [int]}, "signalled": {"number": int}, "leaving": {"reason": str},
}  # fmt: skip


class ProtocolError(Exception):
    """The other end sent something that is not this protocol."""


def is_word(text: str) -> bool:
    """Tell whether an id or an address is safe in a path and in a variable."""
    return bool(re.fullmatch(r"([\w:][\w.:%-]{0,254})?", text))


def header(kind: int, rank: int, length: int) -> bytes:
    return _HEADER.pack(kind, rank, length)


def encode(message: Message) -> bytes:
    body = json.dumps(message, separators=(",", ":")).encode()
    return header(MESSAGE, 0, len(body)) + body


def decode(body: bytes, schemas: dict[str, Any]) -> Message:
    """Parse a MESSAGE frame, and insist on one of the given shapes."""
    try:
        message: Message = json.loads(body)
        schema = schemas[message["type"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ProtocolError(f"an unknown message: {body[:40]!r}") from None
    if not _fits(message, schema):
        raise ProtocolError(f"a malformed {message['type']!r} message")
    return message


def _fits(value: object, schema: Any) -> bool:
    if isinstance(schema, dict):
        return isinstance(value, dict) and all(key in value and _fits(value[key], schema[key]) for key in schema)
    if isinstance(schema, list):
        return isinstance(value, list) and all(_fits(item, schema[0]) for item in value)
    if isinstance(schema, tuple):
        return any(_fits(value, choice) for choice in schema)
    return value is None if schema is None else isinstance(value, schema)


class Decoder:
    """Turns bytes, split anywhere, into frames."""

    def __init__(self, limit: int = MAX_FRAME) -> None:
        self.limit = limit
        self._buffer = bytearray()

    def feed(self, data: bytes) -> None:
        self._buffer += data

    def next(self) -> tuple[int, int, bytes] | None:
        """Return the next (kind, rank, body), or None until it is complete."""
        if len(self._buffer) < _HEADER.size:
            return None
        kind, rank, length = _HEADER.unpack_from(self._buffer)
        if not MESSAGE <= kind <= PAYLOAD:
            raise ProtocolError(f"a malformed frame: {bytes(self._buffer[:40])!r}")
        if length > self.limit:
            raise ProtocolError(f"an oversized frame: {length} bytes, and the limit is {self.limit}")
        end = _HEADER.size + length
        if len(self._buffer) < end:
            return None
        with memoryview(self._buffer) as view:
            body = bytes(view[_HEADER.size : end])
        del self._buffer[:end]
        return kind, rank, body
