"""Dialling a controller's port. Each end proves that it knows the token, and neither sends it."""

from __future__ import annotations

import hmac
import json
import os
import socket

from .frames import VERSION, Decoder, Message, ProtocolError, decode, encode

LIMIT = 4096  # the largest frame that a stranger may send
FROM_CALLER = {"knock": {"version": int, "nonce": str}, "join": {"proof": str, "claim": str}}
_FROM_LISTENER = {"challenge": {"nonce": str}, "welcome": {"proof": str}, "refused": {"reason": str}}


class Refused(Exception):
    """The other end is a controller, but not this job's."""


def proof(token: str, *parts: str) -> str:
    return hmac.new(os.fsencode(token), json.dumps(parts).encode(), "sha256").hexdigest()


def proves(given: str, token: str, *parts: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), proof(token, *parts).encode())


def dial(host: str, port: int, token: str, claim: Message) -> socket.socket:
    """Return a connection on which the controller has accepted `claim`."""
    connection = socket.create_connection((host, port), timeout=5)
    try:
        if connection.getsockname() == connection.getpeername():
            raise ConnectionRefusedError("nothing listens there")  # TCP can connect a socket to itself
        connection.settimeout(20)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ours, text = os.urandom(16).hex(), json.dumps(claim)
        connection.sendall(encode({"type": "knock", "version": VERSION, "nonce": ours}))
        theirs = _receive(connection, "challenge")["nonce"]
        connection.sendall(encode({"type": "join", "claim": text, "proof": proof(token, "join", ours, theirs, text)}))
        if not proves(_receive(connection, "welcome")["proof"], token, "welcome", ours, theirs):
            raise Refused("it does not know this job's LAUNCH_TOKEN")
    except BaseException:
        connection.close()
        raise
    return connection


def _receive(connection: socket.socket, expected: str) -> Message:
    decoder = Decoder(LIMIT)
    while not (frame := decoder.next()):
        byte = connection.recv(1)  # no further: what follows belongs to the channel
        if not byte:
            raise ConnectionResetError("it closed the connection")
        decoder.feed(byte)
    message = decode(frame[2], _FROM_LISTENER)
    if message["type"] == "refused":
        raise Refused(message["reason"])
    if message["type"] != expected:
        raise ProtocolError(f"{message['type']!r} out of turn")
    return message
