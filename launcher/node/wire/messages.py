"""Turning a record into a message frame and back, for the controller, the agents and short logins alike.

A message is a JSON object whose `type` is the name of the record's class in lower case, so renaming such a class
changes the protocol. It is never a pickle, which would let the sender run code.
"""

from __future__ import annotations

import functools
import json
from typing import Any, get_args

from .frames import MESSAGE, ProtocolError, header
from .records import Record, dumps, load


def name_of(kind: type[Record]) -> str:
    return kind.__name__.lower()


def text_of(message: Record) -> str:
    return dumps({"type": name_of(type(message)), **vars(message)})


def encode(message: Record) -> bytes:
    """Return a message's whole frame, with its header."""
    body = text_of(message).encode()
    return header(MESSAGE, 0, len(body)) + body


def decode(body: bytes, expected: object) -> Any:
    """Parse a MESSAGE frame's body as the given class, or as one of the given union."""
    try:
        parsed = json.loads(body)
        kind = _by_name(expected)[parsed["type"]]
    except (ValueError, KeyError, TypeError, RecursionError):
        raise ProtocolError(f"an unknown message: {body[:40]!r}") from None
    try:
        return load(kind, parsed)
    except TypeError:
        raise ProtocolError(f"a malformed {name_of(kind)!r} message") from None


def out_of_turn(message: Record) -> ProtocolError:
    """Return the error for a message that is well formed, but not expected at this point."""
    return ProtocolError(f"{name_of(type(message))!r} out of turn")


@functools.lru_cache(maxsize=None)
def _by_name(expected: Any) -> dict[str, type[Record]]:
    return {name_of(kind): kind for kind in get_args(expected) or [expected]}
