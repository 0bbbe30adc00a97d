"""The frozen copy of a run's code on the disk: a folder `code` in the run's own, in format 1.

Contents lie compressed in *packs*, and a *list* says where each is. Neither ever changes. A new copy makes hard links
to the packs of the project's previous one, and writes only what those lack. So copies share their files, and removing
one cannot harm another. `index.json` names the list, and is written last.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import zlib
from collections.abc import Mapping

from ..errors import LaunchError
from ..node.errands.run_files import run_path, state_dir
from ..node.freeze.writes import KnownWrites
from ..node.system.digests import digest, sha256
from ..node.system.private_dir import write_whole
from ..node.wire import frozen as wire
from ..node.wire.frozen import Listing, Writes
from ..node.wire.records import Record, Word, dumps, load

VERSION = 1
FOLDER, _INDEX, _WRITES = "code", "index.json", "writes-"
_MOST_PACKS = 32  # a copy that would need more writes a single new one
_Places = dict[str, tuple[str, int, int]]  # by digest: a pack's name, and the content's offset and size in it


class Origin(Record):
    """The command for which a copy was taken."""

    taken: float
    script: str  # the job's title
    named: list[str]  # the paths of code and settings on its command line
    commit: str | None = None  # for a queued job. That of any other is in its record


class Index(Record):
    """What is known of a copy without reading its list."""

    version: int
    origin: Origin
    list_name: Word


class Unreadable(Exception):
    """A copy is missing or damaged."""


def folder_of(run_id: str) -> str:
    return run_path(run_id, FOLDER)


def exists(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, _INDEX))


class StoredCopy:
    """The copy in a folder. Opening one raises Unreadable, or LaunchError if a later release has written it."""

    def __init__(self, folder: str) -> None:
        self.folder = folder
        try:
            stored = json.loads(_read(folder, _INDEX))
            if stored["version"] > VERSION:
                raise LaunchError(f"{folder} has format {stored['version']}, newer than this launch. Upgrade it.")
            self.index = load(Index, stored)
            rows, places = json.loads(zlib.decompress(_read(folder, self.index.list_name)))
            self.listing = wire.listing_from(rows)
            self.places: _Places = {name: (os.path.basename(pack), *span) for name, (pack, *span) in places.items()}
            for pack in self._packs():
                os.stat(os.path.join(folder, pack))
        except OSError as error:
            raise Unreadable(f"{error.filename}: {error.strerror}") from None
        except (ValueError, TypeError, KeyError, AttributeError, zlib.error):
            raise Unreadable(f"{folder} is damaged") from None

    def _packs(self) -> set[str]:
        return {pack for pack, _, _ in self.places.values()}

    def content(self, name: str) -> bytes:
        """Return the content that has this digest."""
        try:
            pack, offset, size = self.places[name]
            with open(os.path.join(self.folder, pack), "rb", 0) as file:
                return zlib.decompress(os.pread(file.fileno(), size, offset))
        except (OSError, KeyError, zlib.error):
            raise Unreadable(f"{self.folder} is damaged") from None

    def share_with(self, folder: str) -> None:
        """Put the same copy in another folder, with what its runs have written."""
        if os.path.realpath(folder) != os.path.realpath(self.folder):
            os.makedirs(folder, 0o700, exist_ok=True)
            for name in (*self._packs(), self.index.list_name):
                if not _link(self.folder, folder, name):
                    write_whole(os.path.join(folder, name), _read(self.folder, name), 0o600)
            all_writes = KnownWrites()
            for writes in read_writes(self.folder).values():
                all_writes.add(writes)
            save_writes(folder, "earlier", all_writes.as_record())
            write_whole(os.path.join(folder, _INDEX), dumps(self.index).encode(), 0o600)


def save(folder: str, listing: Listing, contents: Mapping[str, bytes], origin: Origin) -> StoredCopy:
    """Write a copy. If that raises OSError, nothing of it is left, so that a full disk has its room back."""
    # This file names the project's latest copy. One that is kept outside the state folder does not depend on that.
    top = os.path.join(state_dir(), "projects") if folder.startswith(run_path("")) else os.path.dirname(folder)
    pointer = os.path.join(top, digest(listing.folder))
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        previous, places = _share_the_previous(pointer, folder, contents)
        pack, data = f"{os.urandom(8).hex()}.pack", bytearray()
        for name in contents.keys() - places.keys():
            packed = zlib.compress(contents[name], 1)
            places[name] = pack, len(data), len(packed)
            data += packed
        if data:
            write_whole(os.path.join(folder, pack), bytes(data), 0o600)
        rows = wire.pack([listing, dict(sorted(places.items()))])
        index = Index(VERSION, origin, Word(f"{sha256(rows).hexdigest()[:32]}.list"))
        if not (previous and _link(previous, folder, index.list_name)):
            write_whole(os.path.join(folder, index.list_name), rows, 0o600)
        write_whole(os.path.join(folder, _INDEX), dumps(index).encode(), 0o600)
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(pointer), 0o700, exist_ok=True)
        write_whole(pointer, os.fsencode(folder), 0o600)
    return StoredCopy(folder)


def _share_the_previous(pointer: str, folder: str, contents: Mapping[str, bytes]) -> tuple[str, _Places]:
    """Link to the previous copy's packs that are of use. Return its folder, and the places that the links give."""
    try:
        previous = StoredCopy(os.fsdecode(_read(*os.path.split(pointer))))
    except (OSError, ValueError, Unreadable, LaunchError):
        return "", {}
    useful = {name: place for name, place in previous.places.items() if name in contents}
    needed: dict[str, int] = {}  # by pack: how long it has to be, which a crash may have undone
    for pack, offset, size in useful.values():
        needed[pack] = max(needed.get(pack, 0), offset + size)
    linked = {
        pack
        for pack, size in (needed.items() if len(needed) < _MOST_PACKS else ())
        if _link(previous.folder, folder, pack) and os.path.getsize(os.path.join(folder, pack)) >= size
    }
    return previous.folder, {name: place for name, place in useful.items() if place[0] in linked}


def _read(folder: str, name: str) -> bytes:
    with open(os.path.join(folder, name), "rb", 0) as file:
        return file.readall()


def _link(source: str, target: str, name: str) -> bool:
    """Tell whether a file could be shared: it may just have been pruned, or the file system may have no hard links."""
    try:
        os.link(os.path.join(source, name), os.path.join(target, name))
    except OSError as error:
        return isinstance(error, FileExistsError)
    return True


def size_of(folder: str) -> int:
    """Return a copy's share of the room that its files take."""
    with contextlib.suppress(OSError), os.scandir(folder) as entries:
        return sum(entry.stat().st_size // entry.stat().st_nlink for entry in entries)
    return 0


def remove(folder: str) -> None:
    with contextlib.suppress(OSError):
        os.unlink(os.path.join(folder, _INDEX))
    shutil.rmtree(folder, ignore_errors=True)


def save_writes(folder: str, run_id: str, writes: Writes) -> None:
    """Keep beside a copy what a run of it has written, for later runs."""
    stored = dumps({"version": VERSION, **vars(writes)}).encode()
    write_whole(os.path.join(folder, f"{_WRITES}{run_id}.json"), stored, 0o600)


def read_writes(folder: str) -> dict[str, Writes]:
    """Return what the runs of a copy have written, by their ids."""
    found = {}
    with contextlib.suppress(OSError):
        for name in os.listdir(folder):
            with contextlib.suppress(OSError, ValueError, TypeError):
                if name.startswith(_WRITES) and name.endswith(".json"):
                    found[name[len(_WRITES) : -len(".json")]] = load(Writes, json.loads(_read(folder, name)))
    return found
