"""What a node's code and settings were when the command was typed, and how they differ from that by now.

The launcher's listing says what they were on its machine. A host without a shared folder may have had other files all
along, and those are its own: only a change since the command was typed is held back. Every method here may block.
"""

from __future__ import annotations

import contextlib
import functools
import os
import time
from typing import Collection, Iterator, NamedTuple

from ..rank.journal import CODE_ENDING, SETTINGS_ENDINGS, stamp_of
from ..system import mounts
from ..system.paths import folders_above
from ..system.private_dir import anonymous_file
from ..wire.frozen import CODE, MAYBE_OUTPUT, SETTINGS, FrozenFile, Listing
from ..wire.spec import Spec
from . import naming, selection


class Change(NamedTuple):
    """A file that is not as it was. `was` has no stamp if the file is new, and `stamp` is "" if it is gone."""

    path: str
    was: FrozenFile
    stamp: str
    earliest: float  # the change was made between these two times
    latest: float


class Baseline:
    """The files of a `listing`, at their paths on this node, where its folder is the current one.

    `typed_at` is when the command was typed. With `is_binding`, the listing is of an earlier command, and any file that
    differs from it has changed. Of the job's `spec`, --sync and --detach matter.
    """

    def __init__(self, listing: Listing, typed_at: float, is_binding: bool, spec: Spec) -> None:
        self._folder, self._here = listing.folder + "/", os.getcwd() + "/"
        self._typed_at, self._shared_devices = typed_at, mounts.network_devices()
        self._is_on_a_server = os.stat(".").st_dev in self._shared_devices
        self._store: int | None = None  # a file without a name, which a cleaning of /tmp cannot take away
        self._places: dict[str, tuple[int, int]] = {}  # by digest: the offset and size of a content in the store
        lacking = tuple(root + "/" for root in listing.roots if not os.path.isdir(self._local(root)))
        self._files = {self._local(path): file for path, file in listing.files.items() if not path.startswith(lacking)}
        self._others = {self._local(folder): set(names) for folder, names in listing.others.items()}
        if not is_binding:
            self._adopt_own_files(were_alike=spec.sync or os.stat(".").st_ino == listing.inode)
        if spec.detach:  # the launcher will not be there to send contents later
            for path, file in self._files.items():
                content = selection.read(path)[1] if file.doubt < MAYBE_OUTPUT else None
                if content is not None and selection.digest_of(content) == file.digest:
                    self.keep(file.digest, content)

    def _local(self, path: str) -> str:
        is_inside = (path + "/").startswith(self._folder) and self._folder != "/"
        return (self._here + path[len(self._folder) :]).rstrip("/") if is_inside else path

    def _adopt_own_files(self, were_alike: bool) -> None:
        """Take this host's version of each file that differs, unless the folders `were_alike` and it changed since."""
        for change in self.changes():
            path, was = change.path, change.was
            if not was.stamp or (were_alike and change.latest > self._typed_at and was.digest):
                continue
            stamp, content = selection.read(path) if was.digest else (change.stamp, None)
            digest = "" if content is None else selection.digest_of(content)
            if content is not None:
                self.keep(digest, content)
            if stamp and (digest or not was.digest):
                self._files[path] = was._replace(digest=digest, stamp=stamp)
            else:
                del self._files[path]
                self._others.get(os.path.dirname(path), set()).add(os.path.basename(path))

    def keep(self, digest: str, content: bytes) -> None:
        if digest not in self._places:
            self._store = anonymous_file() if self._store is None else self._store
            with open(self._store, "ab", closefd=False) as file:
                place = file.tell(), len(content)
                file.write(content)
            self._places[digest] = place

    def has(self, digest: str) -> bool:
        return digest in self._places

    def content(self, digest: str) -> bytes:
        assert self._store is not None
        offset, size = self._places[digest]
        return os.pread(self._store, size, offset)

    def paths(self, up_to: int) -> dict[str, str]:
        """Return the path here of each file with at most that doubt, by its `canonical` one."""
        real = functools.lru_cache(None)(os.path.realpath)
        paths = (path for path, file in self._files.items() if file.doubt <= up_to)
        return {os.path.join(real(os.path.dirname(path)), os.path.basename(path)): path for path in paths}

    def stamp(self, path: str) -> str:
        """Return the stamp that a file has while it is unchanged."""
        return self._files[path].stamp

    def changes(self, only: Collection[str] | None = None) -> list[Change]:
        """List the files that have been edited, removed or added, or those that have changed of `only`."""
        found = []
        for path in self._files if only is None else only:
            was = self._files[path]
            stamp = stamp_of(path, afresh=self._is_on_a_server)  # NFS may show old times for a minute
            if stamp == was.stamp and not self._may_hide_a_change(was):
                continue
            stamp, content = selection.read(path) if was.digest else (stamp, None)
            if content is not None and selection.digest_of(content) == was.digest:
                self._files[path] = was._replace(stamp=stamp)
            elif was.digest or stamp.rpartition(":")[0] != was.stamp.rpartition(":")[0]:
                found.append(Change(path, was, stamp, *self._times_of(path)))
        for path, doubt in self._new_files() if only is None else ():
            earliest, latest = self._times_of(path)
            if latest > self._typed_at:
                found.append(Change(path, FrozenFile("", "", doubt), stamp_of(path), earliest, latest))
        return found

    def _may_hide_a_change(self, file: FrozenFile) -> bool:
        """Tell whether a file was read so soon after a change that a second one may have left the same stamp."""
        return bool(file.digest) and abs(int(file.stamp.rpartition(":")[2]) / 1e9 - self._typed_at) < 1

    def _times_of(self, path: str) -> tuple[float, float]:
        """Return between which times a file last changed. For one that is gone, that is when its folder did."""
        for each in (path, *folders_above(path)):
            with contextlib.suppress(OSError, ValueError):
                found = os.stat(each)
                moment = max(found.st_ctime, os.lstat(each).st_ctime)
                margin = mounts.SKEW if found.st_dev in self._shared_devices else 0
                return moment - margin, moment + margin + mounts.TICK
        return 0, time.time()

    def _new_files(self) -> Iterator[tuple[str, int]]:
        """Yield what could take the place of an import, or add a choice to a folder of settings, with its doubt."""
        for folder, others in self._others.items():
            names: list[str] = []
            with contextlib.suppress(OSError, ValueError):
                names = os.listdir(folder)
            for name in names:
                path = os.path.join(folder, name)
                if name in others or path in self._files or naming.is_never_entered(name):
                    continue
                if name.endswith(CODE_ENDING):
                    yield path, CODE
                elif name.endswith(SETTINGS_ENDINGS) and "." in others:
                    yield path, SETTINGS
                elif "." not in name and os.path.isfile(package := os.path.join(path, "__init__.py")):
                    yield package, CODE
