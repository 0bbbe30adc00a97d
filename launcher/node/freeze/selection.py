"""Picking and reading the files that are a project's code and settings, for its frozen copy.

The launcher does that, with the ignore rules of `--sync`. If only the hosts have the project, each agent does.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
import sys
from collections import deque
from itertools import islice
from typing import Collection, Protocol

from ..rank.journal import CODE_ENDING, SETTINGS_ENDINGS, canonical, stamp_in, stamp_of
from ..system.digests import sha256
from ..system.paths import is_below, is_home_or_root
from ..wire.frozen import ANY_JSON, CODE, MAYBE_OUTPUT, SCRIPT, SETTINGS, UNSERVED, FrozenFile, Listing
from . import naming
from .naming import ENDINGS, OF_DATA, OF_OUTPUTS, OF_SETTINGS, PLAIN, Named

MOST_FILES, MOST_BYTES = 20_000, 128 << 20  # below one root
_MOST_ENTRIES, _MOST_ENTRIES_PER_FOLDER = 200_000, 5000
_MOST_JSON_PER_FOLDER = 200  # more than that are data
_MOST_READ_AHEAD = 100
_LARGEST_CODE, _LARGEST_SETTINGS = 8 << 20, 256 << 10


class TooLarge(Exception):
    """A folder has too much in it to be copied. The text says what."""


class Rules(Protocol):
    """Says which files below a root are left out, and which git tracks. Paths count from that root."""

    def skips(self, path: str, holds: Collection[str] | None = None) -> bool: ...

    def is_tracked(self, path: str) -> bool: ...


class NoRules:
    def skips(self, path: str, holds: Collection[str] | None = None) -> bool:
        return False

    def is_tracked(self, path: str) -> bool:
        return False


def digest_of(content: bytes) -> str:
    # OpenSSL's is far faster, and lets other threads run. An agent hashes little, and saves the memory.
    return str(getattr(sys.modules.get("hashlib"), "sha256", sha256)(content).hexdigest()[:32])


def read(path: str, largest: int = _LARGEST_CODE) -> tuple[str, bytes | None]:
    """Return a file's stamp and its content, which is None for what is too large, unreadable or no plain file."""
    stamp = ""
    with contextlib.suppress(OSError, ValueError):
        stamp = stamp_in(found := os.stat(path))
        if stat.S_ISREG(found.st_mode) and found.st_size <= largest:
            with open(path, "rb", 0) as file:
                return stamp, file.readall()
    return stamp, None


class Selection:
    """Collects the files of a job that works in `folder`. `listing` describes them, and `contents` has them by digest.

    `named` are the paths on its command line. The files and folders in `left_out` are not taken.
    """

    def __init__(self, folder: str, named: Named, left_out: Collection[str] = ()) -> None:
        self.listing = Listing(folder, [], {}, {}, os.stat(folder).st_ino)
        self.contents: dict[str, bytes] = {}
        self._named, self._left_out = named, left_out
        self._read_ahead: dict[str, tuple[str, bytes | None]] = {}
        self._entered: set[str] = set()

    def add_script(self, script: str) -> None:
        for path in (canonical(script), os.path.realpath(script)):
            if os.path.isfile(path):
                self._add(path, SCRIPT, is_tracked=False)

    def read_ahead(self, folder: str) -> None:
        """Read the files at a folder's top before any walk, since those are the likeliest to be edited meanwhile."""
        names = (name for name in _names_in(folder) if name.endswith((CODE_ENDING, *SETTINGS_ENDINGS)))
        paths = [os.path.join(folder, name) for name in islice(names, _MOST_READ_AHEAD)]
        self._read_ahead = {path: read(path, _LARGEST_SETTINGS) for path in paths}

    def add_named_files(self, anywhere: bool = True) -> None:
        """Take note of the files that the command line names. With `anywhere`, add those that no walk has found."""
        for path in (*self._named.settings, *self._named.others):
            is_settings = path in self._named.settings
            if not os.path.isfile(path) or (path in self.listing.files and not is_settings):
                continue
            kind = self._kind_of(os.path.dirname(path))
            doubt = naming.doubt_of(os.path.basename(path), kind, is_vouched_for=True)
            if is_settings and doubt == MAYBE_OUTPUT and kind != OF_OUTPUTS:
                doubt = SETTINGS
            known = self.listing.files.get(path)
            if known.doubt == MAYBE_OUTPUT and doubt == SETTINGS if known else anywhere:
                self._add(path, doubt, bool(known and known.is_tracked))

    def _kind_of(self, folder: str) -> int:
        """Return the kind of a folder that the walk may not have entered."""
        if any(is_below(folder, each) for each in self._outputs()):
            return OF_OUTPUTS
        kind, path = PLAIN, os.path.commonpath([folder, self.listing.folder or folder])
        for name in filter(None, folder[len(path) :].split("/")):
            path = os.path.join(path, name)
            kind = naming.kind_of_folder(name, kind, _names_in(path))
        return kind

    def _outputs(self) -> list[str]:
        """List the outputs that the command line names, but for folders that hold the whole project."""
        return [each for each in self._named.outputs if not is_below(self.listing.folder, each)]

    def add_root(self, root: str, rules: Rules) -> None:
        """Add all below a folder, or raise TooLarge and add nothing."""
        if root in self._entered:
            return
        if is_home_or_root(root):
            raise TooLarge("it is the home folder" if root != "/" else "it is the whole machine")
        files, others = self._walk(root, rules)
        size = 0
        for path, (doubt, _) in files.items():
            with contextlib.suppress(OSError):
                size += min(os.stat(path).st_size, _LARGEST_CODE) if doubt < ANY_JSON else 0
        if size > MOST_BYTES:
            raise TooLarge(f"it has over {MOST_BYTES >> 20} MiB of code and settings")
        self.listing.roots.append(root)
        self._entered.update(others)
        self.listing.others.update({folder: names for folder, names in others.items() if names is not None})
        for path, (doubt, is_tracked) in files.items():
            if path not in self.listing.files:
                self._add(path, doubt, is_tracked)

    def _walk(self, root: str, rules: Rules) -> tuple[dict[str, tuple[int, bool]], dict[str, list[str] | None]]:
        """Return each file's doubt and whether it is tracked, and each folder's other names where new files count."""
        files: dict[str, tuple[int, bool]] = {}
        others: dict[str, list[str] | None] = {}
        outputs, vouched_for = set(self._outputs()), {*self._named.settings, *self._named.others}
        waiting, budget = deque([(root, "", PLAIN)]), _MOST_ENTRIES
        while waiting:
            folder, relative, kind = waiting.popleft()
            if folder in self._entered or folder in others or folder in self._left_out:
                continue
            entries = _entries_in(folder)
            budget -= len(entries) + 10  # opening a folder counts as ten entries
            if budget < 0:
                raise TooLarge("it has too many files and folders to look through")
            if folder in self._named.settings:
                kind = OF_SETTINGS
            elif relative:
                kind = naming.kind_of_folder(os.path.basename(relative), kind, entries)
                kind = OF_OUTPUTS if folder in outputs and kind != OF_SETTINGS else kind
            if relative and not _is_worth_entering(relative, kind, entries, rules):
                continue
            has_data = kind != OF_SETTINGS and sum(name.endswith(".json") for name in entries) > _MOST_JSON_PER_FOLDER
            left = []
            for name, entry in entries.items():
                below = os.path.join(relative, name)
                if _is_a_folder(entry):
                    left.append(name)
                    if not naming.is_never_entered(name) and not rules.skips(below, ()):
                        waiting.append((os.path.realpath(entry) if entry.is_symlink() else entry.path, below, kind))
                elif not name.endswith(ENDINGS) or name.startswith(".") or (has_data and name.endswith(".json")):
                    continue
                elif rules.skips(below):
                    left.append(name)
                else:
                    is_tracked = rules.is_tracked(below)
                    doubt = naming.doubt_of(name, kind, is_tracked or entry.path in vouched_for)
                    files[entry.path] = MAYBE_OUTPUT if entry.path in outputs else doubt, is_tracked
            if len(files) > MOST_FILES:
                raise TooLarge(f"it has over {MOST_FILES:,} files of code and settings")
            is_complete = len(entries) < _MOST_ENTRIES_PER_FOLDER
            counts = is_complete and (kind == OF_SETTINGS or not relative or _has_code(entries))
            # A dot marks a folder of settings, where a new file of settings counts too. No file has that name.
            others[folder] = sorted(left) + ["."] * (kind == OF_SETTINGS) if counts else None
        return files, others

    def _add(self, path: str, doubt: int, is_tracked: bool) -> None:
        if path in self._left_out:
            return
        stamp, content = self._read_ahead.get(path, ("", None))
        if doubt == MAYBE_OUTPUT or path.endswith(".so"):
            stamp, content = stamp_of(path), None
        elif content is None:
            stamp, content = read(path, _LARGEST_CODE if doubt < SETTINGS else _LARGEST_SETTINGS)
        # JSON that is a list, or an object on each line, is data.
        if content and path.endswith(".json") and re.match(rb"\s*\[|\{.*\}\r?\n\{", content):
            content = None
        if content and doubt > CODE and b"PRIVATE KEY-----" in content:
            content = None
        digest = "" if content is None else digest_of(content)
        if content is not None:
            self.contents[digest] = content
        if stamp:
            doubt = doubt if digest or doubt == UNSERVED else MAYBE_OUTPUT
            self.listing.files[path] = FrozenFile(digest, stamp, doubt, is_tracked)


def _is_worth_entering(folder: str, kind: int, entries: Collection[str], rules: Rules) -> bool:
    """Tell whether a folder may hold code or settings. One of outputs or of data may be a package all the same."""
    if "pyvenv.cfg" in entries or "conda-meta" in entries or rules.skips(folder, entries):
        return False
    if kind == OF_OUTPUTS:
        code = [os.path.join(folder, name) for name in entries if name.endswith(CODE_ENDING)]
        return bool(code) and (
            naming.may_hold_code(os.path.basename(folder), entries) or any(map(rules.is_tracked, code))
        )
    return _has_code(entries) or not (kind == OF_DATA or len(entries) >= _MOST_ENTRIES_PER_FOLDER)


def _has_code(names: Collection[str]) -> bool:
    return any(name.endswith(CODE_ENDING) for name in names)


def _is_a_folder(entry: os.DirEntry[str]) -> bool:
    """Tell whether an entry is a folder. A link counts only if it leads to code or settings, and not to a data disk."""
    try:
        if not entry.is_symlink():
            return entry.is_dir()
        if (kind := naming.kind_of_folder(entry.name, PLAIN)) in (OF_DATA, OF_OUTPUTS) or not entry.is_dir():
            return False
        return kind == OF_SETTINGS or _has_code(_names_in(entry.path))
    except OSError:
        return False


def _entries_in(folder: str) -> dict[str, os.DirEntry[str]]:
    with contextlib.suppress(OSError), os.scandir(folder) as found:
        return {entry.name: entry for entry in islice(found, _MOST_ENTRIES_PER_FOLDER)}
    return {}


def _names_in(folder: str) -> list[str]:
    return list(_entries_in(folder))
