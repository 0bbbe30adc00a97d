"""Copies a file or a folder from one host of a run to this machine, for `launch fetch`.

Nothing that a host sends leads outside the target folder, and nothing that has no other copy is replaced. What is in
the way is renamed, unless it is a file that an earlier fetch of this run brought, and that is still as it came.
"""

from __future__ import annotations

import contextlib
import filecmp
import os
import stat
import time
from collections.abc import Iterator
from typing import BinaryIO

from ..archive.record import Login, RunRecord
from ..errors import LaunchError
from ..links.visit import Visit
from ..node.errands.packing import stamp_of
from ..node.system.paths import stays_inside
from ..node.wire.errands import Entry, FindWriters, Pack, Packed, Writers
from ..node.wire.frames import PAYLOAD

Stamps = dict[str, list[int]]  # the size and modification time of files, by path
_FETCHED_LINK_MTIME = 0  # the time that marks a symbolic link as made by a fetch. Such a link is never followed


class Fetch:
    """The copying of one path from one host into `target`/HOST/, over one login.

    `brought` lists what fetches of this run have written, by full path, and gains what this one does. Each file is
    received under a temporary name, as a draft, and takes its place once it is whole.
    """

    def __init__(self, record: RunRecord, host: Login, path: str, target: str, brought: Stamps) -> None:
        self.host = host
        self.files = self.bytes = 0
        self.set_aside: list[str] = []  # the new names of what was in the way
        self.cancelled = False
        self._target, self._brought = os.path.realpath(target), brought
        self._visit = Visit(host, record.route)
        self._source = os.path.normpath(os.path.join(record.cwd, path))
        inside = os.path.commonpath([self._source, record.cwd]) == record.cwd
        below = os.path.relpath(self._source, record.cwd if inside else "/")
        folder = host.label.replace("/", "_").lstrip(".")
        self._top = os.path.normpath(os.path.join(self._target, folder, below))  # where the copy goes
        # The open draft, its final path, and the host's entry for it.
        self._draft: tuple[BinaryIO, str, Entry] | None = None

    def find_writers(self) -> Stamps:
        """List the files that this host is writing. Another host that shares its disk cannot see that."""
        writers: Writers = self._visit.ask(FindWriters(self._source), Writers)
        return writers.files

    def run(self, written_elsewhere: Stamps) -> Packed:
        """Copy the files, and return the host's summary. `written_elsewhere` has what `find_writers` found."""
        visit = self._visit
        try:
            visit.send(Pack(self._source, dict(self._already_here()), written_elsewhere))
            for kind, body in visit.frames():
                if self.cancelled:
                    break
                if kind == PAYLOAD:
                    self._write(body)
                elif isinstance(message := visit.decode(body, Entry | Packed), Packed):
                    return message
                else:
                    self._begin(message)
        except (OSError, ValueError) as error:
            raise LaunchError(f"cannot store {self.host.label}'s files in {self._top}: {error}") from None
        finally:
            self._discard()
        raise LaunchError("it was interrupted")

    def close(self) -> None:
        self._visit.close()

    def _already_here(self) -> Iterator[tuple[str, list[int]]]:
        """Yield the size and time of each file that is here already, so that the host need not send it again."""
        below = (os.path.join(folder, name) for folder, _, names in os.walk(self._top) for name in names)
        for count, path in enumerate(below if os.path.isdir(self._top) else filter(os.path.isfile, [self._top])):
            if count < 50_000:  # the list has to fit in one message
                yield path[len(self._top) + 1 :], stamp_of(os.lstat(path))

    def _place_for(self, entry: Entry) -> str:
        """Return an entry's path on this machine, and make the folders above it."""
        if entry.path and not stays_inside(entry.path):
            raise ValueError(f"it sent the path {entry.path!r}")
        names = entry.path.split("/") if entry.path else []
        path = self._target
        *folders, last = *os.path.relpath(self._top, self._target).split("/"), *names
        os.makedirs(path, exist_ok=True)
        for name in [*folders, last] if entry.kind == "folder" else folders:
            path = os.path.join(path, name)
            if _is_a_fetched_link(path):
                os.unlink(path)
            elif os.path.isfile(path):
                self._make_way(path)
            os.makedirs(path, exist_ok=True)
        return path if entry.kind == "folder" else os.path.join(path, last)

    def _begin(self, entry: Entry) -> None:
        """Make the folder or the link that the host has announced, or open a draft for the file."""
        self._discard()
        path = self._place_for(entry)
        draft = os.path.join(os.path.dirname(path), f".launch-{os.urandom(6).hex()}")
        if entry.kind == "link" and not (os.path.islink(path) and os.readlink(path) == entry.target):
            os.symlink(entry.target, draft)
            os.utime(draft, (_FETCHED_LINK_MTIME, _FETCHED_LINK_MTIME), follow_symlinks=False)
            self._make_way(path)
            os.replace(draft, path)
        elif entry.kind == "file":
            self._draft = open(draft, "xb"), path, entry  # noqa: SIM115
            os.chmod(draft, entry.mode & 0o777)

    def _write(self, piece: bytes) -> None:
        """Add a piece to the file that is being received. An empty piece ends the file, and puts it in its place."""
        if not self._draft:
            raise ValueError("it sent bytes that belong to no file")
        file, path, entry = self._draft
        file.write(piece)
        self.bytes += len(piece)
        if not piece:
            file.close()
            os.utime(file.name, ns=(entry.modified, entry.modified))
            self._make_way(path, for_the_file=file.name)
            os.replace(file.name, path)
            self._brought[path], self._draft = stamp_of(os.lstat(path)), None
            self.files += 1

    def _make_way(self, path: str, for_the_file: str = "") -> None:
        """Rename what lies at `path`, unless replacing it loses nothing. `for_the_file` is the draft to replace it."""
        if not os.path.lexists(path) or _is_a_fetched_link(path):
            return
        found = os.lstat(path)
        if stat.S_ISREG(found.st_mode) and for_the_file:
            is_as_it_came = self._brought.get(path) == stamp_of(found)
            if is_as_it_came or filecmp.cmp(path, for_the_file, shallow=False):
                return
        kept = f"{path}.kept-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
        os.rename(path, kept)
        self.set_aside.append(kept)

    def _discard(self) -> None:
        """Remove the draft of a file that has not arrived whole."""
        if self._draft:
            file, self._draft = self._draft[0], None
            with contextlib.suppress(OSError):
                self.bytes -= file.tell() if not file.closed else 0
                os.unlink(file.name)
                file.close()


def _is_a_fetched_link(path: str) -> bool:
    return os.path.islink(path) and os.lstat(path).st_mtime == _FETCHED_LINK_MTIME
