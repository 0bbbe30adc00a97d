"""The list of the files that `--prepare` has left in its folder, by which a later job sees that some have vanished.

That happens when a scratch disk is purged, or the user deletes the data. The work is then done again.
"""

from __future__ import annotations

import contextlib
import os
from typing import Iterator

from ..system import nfs
from . import markers
from .claims import server_time
from .markers import Outputs

_MOST_ENTRIES = 50_000  # if the output has more, only those nearest the top are listed


class OutputList:
    """The file `outputs.json` in the folder `state`, which lists what the work has written to `output`."""

    def __init__(self, output: str, state: str) -> None:
        self._output, self._state = output, state
        self._path = os.path.join(state, "outputs.json")
        self._before = Outputs({})

    def begin(self) -> None:
        """Note when the work begins.

        What an earlier run or a failed try has written stays on the list, since the command may keep it.
        """
        self._before = markers.read(Outputs, self._path) or Outputs({})
        self._before.since = self._before.since or server_time(self._state)
        markers.write(self._path, self._before)

    def finish(self) -> None:
        """Write the list.

        It has only the files that the work has made, since others, such as checkpoints, may come and go. If the work
        seems to have made none, all files are listed.
        """
        known = {folder: set(names) for folder, names in self._before.names.items()}
        everything: dict[str, list[str]] = {}
        made: dict[str, list[str]] = {}
        for folder, entry in self._entries():
            everything.setdefault(folder, []).append(entry.name)
            with contextlib.suppress(OSError):
                is_new = entry.stat(follow_symlinks=False).st_ctime >= (self._before.since or 0)
                if is_new or entry.name in known.get(folder, ()):
                    made.setdefault(folder, []).append(entry.name)
        markers.write(self._path, Outputs(made or everything))

    def vanished(self, finished: float) -> list[str]:
        """Return the listed paths that are gone.

        Work with the oldest form of marker has no list. Then the only loss that can be seen is that the whole folder
        was emptied after `finished`, the time of the marker.
        """
        if not (listed := markers.read(Outputs, self._path)):
            is_emptied = os.stat(self._output).st_mtime > finished and not _listing(self._output)
            return [self._output + "/*"] if is_emptied else []
        gone = []
        for folder, names in listed.names.items():
            path = os.path.join(self._output, folder)
            present = {entry.name for entry in _listing(path)}
            gone += [os.path.join(path, name) for name in names if name not in present]
        return gone

    def _entries(self) -> Iterator[tuple[str, os.DirEntry[str]]]:
        folders, count = [""], 0
        for folder in folders:
            for entry in _listing(os.path.join(self._output, folder)):
                if (count := count + 1) > _MOST_ENTRIES:
                    return
                if entry.is_dir(follow_symlinks=False):
                    folders.append(os.path.join(folder, entry.name))
                yield folder, entry


def _listing(folder: str) -> list[os.DirEntry[str]]:
    """List a folder as the file server has it, without the entries that are no result of the work.

    Locks and byte code come and go, and a link that leads nowhere is as good as gone.
    """
    nfs.revalidate(folder)
    try:
        with os.scandir(folder) as entries:
            return [
                entry
                for entry in entries
                if not entry.name.startswith((".launch", ".nfs", "__pycache__"))
                and not entry.name.endswith(".lock")
                and (not entry.is_symlink() or os.path.exists(entry))
            ]
    except OSError:
        return []
