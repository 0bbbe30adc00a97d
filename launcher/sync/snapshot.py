"""Reading the project's code into the launcher's memory, for `--sync` to send.

It is read once, so every host gets the same code, even a spare that is needed days later. Ignored files and private
keys are left out, and a project that is too large is refused.
"""

from __future__ import annotations

import heapq
import os
import re
import stat
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice

from ..errors import LaunchError
from ..events import Notice
from ..node.system.paths import is_home_or_root
from ..node.system.wording import first_few
from ..node.wire import manifest
from ..node.wire.frames import MAX_FRAME
from ..node.wire.manifest import Item
from ..text.words import show_size
from .ignoring import LAUNCHIGNORE, IgnoreRules

MOST_BYTES, MOST_FILES = 512 << 20, 100_000
# The start of a file that is a private key, or that is the JSON of a cloud's service account, with a key in it.
_PRIVATE_KEY = re.compile(
    rb'\s*(\{[^{}]{0,999}"private_key": *")?(-----BEGIN [A-Z0-9 ]*PRIVATE KEY-----|PuTTY-User-Key-File-)'
)
_FIX = f"List data and outputs in {LAUNCHIGNORE} or .gitignore."


class Snapshot:
    """The files, links and folders below `root`: `items` describes each, and `contents` has its bytes.

    `target` is the working folder on the hosts. Building one raises LaunchError if the project cannot be sent.
    """

    def __init__(self, root: str, target: str, env_files: Iterable[str] = ()) -> None:
        self.root = root
        if is_home_or_root(root):
            raise LaunchError(f"--sync copies the current folder, and that is all of {root}. Go to the project's.")
        self.items: list[Item] = []
        self.contents: list[bytes] = []
        self._private_keys: list[str] = []
        self._left_out: list[str] = []
        self._links_out: list[str] = []  # relative links that point outside the project
        try:
            self._ignore_rules = IgnoreRules(root, env_files)
            found = dict(islice(self._walk(), MOST_FILES + 1))
            _check_size(found)
            _check_target(found, os.path.relpath(os.path.realpath(target), os.path.realpath(root)))
            for path, status in found.items():
                self._read(path, status)
        except OSError as error:
            fix = f"Make it readable, or list it in {LAUNCHIGNORE}."
            raise LaunchError(f"--sync cannot read {error.filename}: {error.strerror}. {fix}") from None
        self.project = manifest.Project(os.path.realpath(root), self.items, [*self._left_out, *self._private_keys])
        self.packed_project = manifest.pack_project(self.project)
        if len(self.packed_project) > MAX_FRAME - 100:  # the frame also holds a file name: see `manifest.pack`
            raise LaunchError(f"--sync: the names of {len(self.items):,} files are too much to send. {_FIX}")

    def warnings(self) -> Iterator[Notice]:
        """Yield a warning for each kind of thing that is left out although the user may expect it."""
        if keys := ", ".join(self._private_keys[:5]):
            yield Notice(f"--sync leaves out private keys: {keys}. To send one, put !NAME in {LAUNCHIGNORE}.", True)
        if names := first_few(list(self._ignore_rules.credentials), 5):
            fix = f"Pass variables with --env-file, or put !NAME in {LAUNCHIGNORE} to send one."
            yield Notice(f"--sync leaves out what usually holds secrets: {names}. {fix}", True)
        if links := ", ".join(self._links_out[:5]):
            yield Notice(f"--sync sends these links, but not what they point to outside this folder: {links}", True)

    def _walk(self) -> Iterator[tuple[str, os.stat_result]]:
        """Yield each path that is not ignored, with its status. A folder comes before what it holds."""
        waiting = [("", os.listdir(self.root))]
        while waiting:
            folder, names = waiting.pop()
            for path in (os.path.join(folder, name) for name in sorted(names)):
                try:
                    status = os.lstat(os.path.join(self.root, path))
                    is_a_folder = stat.S_ISDIR(status.st_mode)
                    skipped = self._ignore_rules.skips(path, () if is_a_folder else None)
                    if is_a_folder and not skipped:  # an ignored folder is not even listed
                        inside = os.listdir(os.path.join(self.root, path))
                        if not (skipped := self._ignore_rules.skips(path, inside)):
                            waiting.append((path, inside))
                    if skipped:
                        self._left_out += [path] if len(self._left_out) < MOST_FILES else []
                    else:
                        yield path, status
                except FileNotFoundError:  # it has just been removed, as an editor's swap file may be
                    continue

    def _read(self, path: str, status: os.stat_result) -> None:
        full, content, digest = os.path.join(self.root, path), b"", ""
        kind: manifest.Kind = "folder"
        try:
            if stat.S_ISLNK(status.st_mode):
                kind, digest = "link", os.readlink(full)
                if os.path.normpath(os.path.join(os.path.dirname(path), digest)).partition("/")[0] == "..":
                    self._links_out.append(path)
            elif stat.S_ISREG(status.st_mode):
                with open(full, "rb", 0) as file:
                    content = file.readall()
                kind, digest = "file", manifest.digest_of(content)
            elif not stat.S_ISDIR(status.st_mode):
                return
        except FileNotFoundError:
            return
        if _PRIVATE_KEY.match(content) and not self._ignore_rules.is_asked_for(path):
            self._private_keys.append(path)
            return
        self.items.append(Item(path, kind, digest, status.st_mode & 0o777, len(content), status.st_mtime_ns))
        self.contents.append(content)


def _check_size(found: dict[str, os.stat_result]) -> None:
    if len(found) > MOST_FILES:
        counts = Counter(path.partition("/")[0] for path in found)
        fullest = ", ".join(f"{name} ({count:,} or more)" for name, count in counts.most_common(3) if count > 1)
        where = fullest or "the top folder"
        raise LaunchError(f"--sync sends at most {MOST_FILES:,} files, and found more. Most are in {where}. {_FIX}")
    sizes = {path: status.st_size for path, status in found.items() if stat.S_ISREG(status.st_mode)}
    if (total := sum(sizes.values())) > MOST_BYTES:
        largest = ", ".join(
            f"{path} ({show_size(sizes[path])})" for path in heapq.nlargest(5, sizes, sizes.__getitem__)
        )
        limit = show_size(MOST_BYTES)
        raise LaunchError(f"--sync would send {show_size(total)}, and the limit is {limit}. Largest: {largest}. {_FIX}")


def _check_target(found: dict[str, os.stat_result], target: str) -> None:
    """Refuse a working folder that lies inside the project, where each sync would copy the one before."""
    if any(os.path.dirname(path) == target for path in found):
        raise LaunchError(
            f"--sync would copy this folder into its own {target}/, which --cwd names. "
            "Drop --cwd, or name a folder outside this one."
        )
