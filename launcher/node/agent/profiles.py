"""The agent's part in `launch profile`: it asks its ranks for a trace, and sends the files in pieces.

A rank writes its trace into the agent's scratch folder (rank/probes/profiling.py). The file is removed once it has been
read to its end, or at the next request.
"""

from __future__ import annotations

import base64
import contextlib
import os
import shutil
import zlib

from ..processes.child import Child
from ..processes.supervisor import Supervisor
from ..rank import no_profile
from ..wire.from_agent import ProfilePiece, ProfilePieces
from ..wire.to_agent import ReadProfile, StartProfile

_PIECE = 2 << 20  # bytes, before they are compressed to a tenth or so
_HAS_ENDED = "it has ended"


class Profiles:
    def __init__(self, supervisor: Supervisor, scratch: str) -> None:
        self._supervisor, self._loop, self._send = supervisor, supervisor.outbox.loop, supervisor.outbox.send
        self._folder = os.path.join(scratch, "profiles")
        self._name = ""  # of the latest request
        self._asked: dict[int, Child] = {}  # by rank

    def start(self, order: StartProfile) -> None:
        """Answer with an empty piece for each wanted rank that runs here."""

        def make_room() -> None:
            shutil.rmtree(self._folder, ignore_errors=True)
            with contextlib.suppress(OSError):
                os.mkdir(self._folder)

        def ask(_: None) -> None:
            running = (child for child in self._supervisor.running() if child.rank >= 0)
            self._asked = {child.rank: child for child in running if not order.ranks or child.rank in order.ranks}
            pieces = []
            for rank, child in self._asked.items():
                is_heard = child.responder.ask_for_a_profile(order.steps, self._path(rank))
                pieces.append(ProfilePiece(rank, error="" if is_heard else "it is not watched"))
            self._send(ProfilePieces(order.number, pieces))

        self._name = order.name
        self._loop.background(make_room, ask)

    def read(self, query: ReadProfile) -> None:
        def answer(piece: ProfilePiece) -> None:
            self._send(ProfilePieces(query.number, [piece]))

        if query.name != self._name or not (child := self._asked.get(query.rank)):
            answer(ProfilePiece(query.rank, error="a later launch profile has taken its place"))
        else:
            has_ended = child.returncode is not None
            self._loop.background(lambda: _piece(self._path(query.rank), query, has_ended), answer)

    def _path(self, rank: int) -> str:
        return os.path.join(self._folder, f"{self._name}-{rank}.json")


def _piece(path: str, query: ReadProfile, has_ended: bool) -> ProfilePiece:
    with contextlib.suppress(OSError), open(path, "rb", 0) as file:
        size, data = os.fstat(file.fileno()).st_size, os.pread(file.fileno(), _PIECE, query.offset)
        if query.offset + len(data) >= size:
            os.unlink(path)
        return ProfilePiece(query.rank, size, base64.b64encode(zlib.compress(data, 1)).decode())
    with contextlib.suppress(OSError), open(path + no_profile.ENDING, errors="replace") as text:
        return ProfilePiece(query.rank, error=text.read())
    return ProfilePiece(query.rank, error=_HAS_ENDED if has_ended else "")
