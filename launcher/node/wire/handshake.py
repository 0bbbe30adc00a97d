"""How a node joins a job by dialling the controller's TCP port, where no SSH login links the two.

Each end proves that it knows the job's secret token, and neither sends it. The node sends `Knock`, gets a `Challenge`,
answers with `Join`, and gets a `Welcome`. All later frames are sealed with keys made from the token and both nonces.
This is the dialling side, and `links/listener.py` is the controller's.
"""

import hmac
import json
import os
import socket
from typing import TYPE_CHECKING, Dict, List, NamedTuple, Optional, Tuple, Type, TypeVar, Union

from .channel import Channel
from .frames import VERSION, Decoder
from .loop import Loop
from .messages import decode, encode, out_of_turn
from .records import Record, Word, dumps
from .seal import Seal

if TYPE_CHECKING:  # only a detached job needs the ssl module, which a node's Python may have been built without
    from .tunnel import Tunnel

LIMIT = 32 << 10  # the largest frame that a stranger may send


class Address(Record):
    """Where an agent that srun has started finds its controller."""

    host: str
    port: int
    token: str


class Identity(Record):
    """What a node that started itself says of its job. links/identity.py compares two."""

    options: Dict[str, str]  # those that must be the same on all nodes
    rdzv_id: str
    name: str
    words: List[str]  # the script's name, and its arguments
    settings: Dict[str, str]  # a digest of each settings file that those name
    # The node's own numbers and names. The arguments of two nodes may differ where each has one of its own.
    own_numbers: List[int]
    own_names: List[str]


class Introduction(Record):
    """Who is dialling. A node that started itself adds its place in the job, and what it takes the job to be."""

    name: Word
    node_rank: Optional[int] = None
    job: Optional[Identity] = None


# Knock and Refused stay as they are, so that any two releases can tell each other that they differ.
class Knock(Record):
    version: int
    nonce: str


class Refused(Record):
    reason: str


class Occupied(Record):
    """The node's place is taken by a job that is on its way out, so it should try again."""

    reason: str


class Challenge(Record):
    nonce: str


class Join(Record):
    introduction: str  # as JSON, since the proof covers its exact text
    proof: str


class Welcome(Record):
    proof: str


Reply = TypeVar("Reply", Challenge, Welcome)


class WrongJob(Exception):
    """The other end is a controller, but not this job's."""


class PlaceOccupied(WrongJob):
    """The controller has answered `Occupied`, so dialling again later may work."""


class Connection(NamedTuple):
    """A connection on which the controller has accepted this node, with the seals for its frames."""

    socket: socket.socket
    to_controller: Seal
    from_controller: Seal
    tunnel: Optional["Tunnel"] = None

    def channel(self, loop: Loop) -> Channel:
        channel = Channel(loop, self.socket.detach())
        channel.seal(self.to_controller, self.from_controller)
        channel.tunnel = self.tunnel
        return channel


def proof(token: str, *parts: str) -> str:
    """Return a value that only a holder of the token can compute for these parts."""
    return hmac.new(os.fsencode(token), json.dumps(parts).encode(), "sha256").hexdigest()


def proves(given: str, token: str, *parts: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), proof(token, *parts).encode())


def seals(token: str, *nonces: str) -> Tuple[Seal, Seal]:
    """Return the seals for the frames to the controller and from it. No other connection has their keys."""
    return Seal(proof(token, "up", *nonces).encode()), Seal(proof(token, "down", *nonces).encode())


def dial(host: str, port: int, token: str, introduction: Introduction) -> Connection:
    """Connect to a controller and go through the handshake.

    It blocks, and raises OSError, ProtocolError or WrongJob.
    """
    connection = socket.create_connection((host, port), timeout=5)
    try:
        if connection.getsockname() == connection.getpeername():
            raise ConnectionRefusedError("nothing listens there")  # TCP can connect a socket to itself
        connection.settimeout(20)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        ours, text = os.urandom(16).hex(), dumps(introduction)
        connection.sendall(encode(Knock(VERSION, ours)))
        theirs = _receive(connection, Challenge).nonce
        connection.sendall(encode(Join(text, proof(token, "join", ours, theirs, text))))
        if not proves(_receive(connection, Welcome).proof, token, "welcome", ours, theirs):
            raise WrongJob("it does not know this job's secret")
    except BaseException:
        connection.close()
        raise
    return Connection(connection, *seals(token, ours, theirs))


def _receive(connection: socket.socket, expected: Type[Reply]) -> Reply:
    decoder = Decoder(LIMIT)
    while not (frame := decoder.next()):
        byte = connection.recv(1)  # byte by byte, since what follows this frame belongs to the channel
        if not byte:
            raise ConnectionResetError("it closed the connection")
        decoder.feed(byte)
    message = decode(frame[2], Union[Challenge, Welcome, Refused, Occupied])
    if isinstance(message, Occupied):
        raise PlaceOccupied(message.reason)
    if isinstance(message, Refused):
        raise WrongJob(message.reason)
    if not isinstance(message, expected):
        raise out_of_turn(message)
    return message
