"""The launcher's side of `--sync`: sending a snapshot of the project's code to each host, over its agent's link.

Each agent gets the manifest, which lists all files, and answers with those that it wants. Their bytes follow in
compressed pieces, a few at a time, and the agent ends with a summary. `node/sync/receiver.py` is the other side.
"""

from __future__ import annotations

import functools
import os
import zlib
from collections.abc import Iterable

from ..events import Notice
from ..node.prepare import nonces
from ..node.system.wording import first_few
from ..node.wire import from_agent, manifest, messages
from ..node.wire.channel import Channel
from ..node.wire.frames import SYNC
from ..node.wire.loop import Loop
from ..text.ranges import fold
from ..text.words import plural, show_size
from .keeper import CodeKeeper
from .snapshot import Snapshot

_PIECE_SIZE = 256 << 10
_MOST_IN_FLIGHT = 16  # pieces. This bounds an agent's memory, and how long a Ctrl-C waits behind them
_NONCE_REMOVAL_TIMEOUT = 2.0


class _Parcel:
    """Some files' bytes end to end, in pieces. Hosts that want the same files share one."""

    def __init__(self, contents: Iterable[bytes]) -> None:
        self.pieces: list[list[memoryview]] = []
        self.size = 0
        for content in contents:
            rest = memoryview(content)
            while rest:
                if not self.size % _PIECE_SIZE:
                    self.pieces.append([])
                room = _PIECE_SIZE - self.size % _PIECE_SIZE
                part, rest = rest[:room], rest[room:]
                self.pieces[-1].append(part)
                self.size += len(part)

    def compressed(self, number: int) -> bytes:
        return zlib.compress(b"".join(self.pieces[number]), 1)


class _Transfer:
    """How far the sending to one host has got."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.parcel = _Parcel(())
        self.sent = self.received = 0  # pieces


class Upload(CodeKeeper):
    """Sends one snapshot to every host that the controller reaches, and tells the user what changed there."""

    def __init__(self, snapshot: Snapshot, loop: Loop, hosts: Iterable[str]) -> None:
        """`hosts` are those that start together. They are reported together, once all are done."""
        super().__init__()
        self._awaited = set(hosts)  # the hosts that the report still waits for
        self._snapshot, self._loop = snapshot, loop
        self._transfers: dict[str, _Transfer] = {}
        self._parcels: dict[tuple[int, ...], _Parcel] = {}  # by the files' indexes in the manifest
        self._compressed = functools.lru_cache(256)(_Parcel.compressed)
        self._nonce_files: dict[str, str] = {}  # by host
        self._disk_calls = 0  # threads that are making or removing a nonce file
        self._done: dict[str, list[str]] = {}  # the finished hosts, by the text of their summary

    def briefed(self, host: str, channel: Channel) -> None:
        """Leave a nonce file in the project's folder, and then send the host the manifest, with that file's name.

        A host that sees the file shares the folder, and is left alone. Each host gets a file of its own, since NFS
        remembers that a name was missing.
        """
        self._transfers[host] = _Transfer(channel)

        def offer(nonce_file: str) -> None:
            self._disk_calls -= 1
            self._nonce_files[host] = nonce_file
            channel.send_frame(SYNC, 0, manifest.pack(nonce_file, self._snapshot.packed_project))
            if host not in self._transfers:  # the host was forgotten while the file was being made
                self._remove_nonce_file(host)

        self._disk_calls += 1
        self._loop.background(lambda: nonces.leave_file(self._snapshot.root, os.urandom(8).hex()), offer)

    def hear(self, host: str, message: from_agent.AboutCode) -> None:
        """Take an agent's answer, and send it as many further pieces as may be in flight."""
        if not (transfer := self._transfers.get(host)):
            return
        self._remove_nonce_file(host)
        match message:
            case from_agent.Wanted(files=files):
                if not all(0 <= number < len(self._snapshot.contents) for number in files):
                    raise messages.out_of_turn(message)
                if (key := tuple(files)) not in self._parcels:
                    self._parcels[key] = _Parcel(self._snapshot.contents[number] for number in files)
                transfer.parcel = self._parcels[key]
            case from_agent.Received():
                transfer.received += 1
            case from_agent.Synced():
                self._note(host, message)
                self.forget(host)
        while transfer.sent < min(len(transfer.parcel.pieces), transfer.received + _MOST_IN_FLIGHT):
            transfer.channel.send_frame(SYNC, 0, self._compressed(transfer.parcel, transfer.sent))
            transfer.sent += 1

    def checked(self, host: str, channel: Channel, healthy: bool) -> None:
        self.forget(host)

    def forget(self, host: str) -> None:
        self._remove_nonce_file(host)
        self._transfers.pop(host, None)
        self._awaited.discard(host)
        if not (self._transfers or self._awaited):
            self._report()

    @property
    def busy(self) -> bool:
        return bool(self._transfers)

    def progress(self) -> str:
        transfers = self._transfers.values()
        total = sum(each.parcel.size for each in transfers)
        delivered = sum(min(each.received * _PIECE_SIZE, each.parcel.size) for each in transfers)
        return f"syncing {fold(self._transfers)}" + (f": {show_size(delivered)} of {show_size(total)}" if total else "")

    def finish(self) -> None:
        for host in [*self._transfers, *self._awaited]:
            self.forget(host)
        self._loop.run_until(lambda: not self._disk_calls, _NONCE_REMOVAL_TIMEOUT)

    def _remove_nonce_file(self, host: str) -> None:
        def removed(_: None) -> None:
            self._disk_calls -= 1

        if name := self._nonce_files.pop(host, ""):
            self._disk_calls += 1
            self._loop.background(lambda: nonces.remove_file(self._snapshot.root, name), removed)

    def _note(self, host: str, synced: from_agent.Synced) -> None:
        """Keep a host's summary for the report, and warn at once of the files that it has set aside."""
        sent = [f"{plural(synced.files, 'file')} sent ({show_size(synced.size)})"] if synced.files else []
        removed = [f"{plural(synced.removed, 'file')} removed to {manifest.STATE}/replaced-*"] if synced.removed else []
        what = "this same folder, so left alone" if synced.shared else ", ".join(sent + removed) or "up to date"
        self._done.setdefault(what, []).append(host)
        if synced.set_aside_count:
            names = first_few(synced.set_aside, 3, total=synced.set_aside_count)
            self.say(Notice(f"{host}: --sync replaced {names}. What was there is in {synced.set_aside_in}", True))

    def _report(self) -> None:
        for what, hosts in self._done.items():
            self.say(Notice(f"synced {fold(sorted(hosts, key=lambda host: (len(host), host)))}: {what}"))
        self._done.clear()
        self._parcels.clear()
        self._compressed.cache_clear()
