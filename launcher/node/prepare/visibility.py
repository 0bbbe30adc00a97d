"""Making finished preprocessing show on every NFS client, even on one that looked for its files a moment before.

A client remembers missing names and old sizes for a while: see "Attribute caching" and "Directory entry caching" in
nfs(5). So the host that did the work flushes it before it writes the marker, the file that says that the work is
finished. Every other host then refreshes its caches, or waits until they expire. Other file systems need nothing.
"""

from __future__ import annotations

import contextlib
import os
import time
from typing import Callable

from ..system import nfs
from ..system.digests import digest
from ..system.private_dir import NodeError, node_dir, write_whole
from ..system.procs import boot_id, read_text
from .claims import server_time

# Each entry costs the server a request from each host. With more, it is gentler to wait for the caches to expire.
MOST_ENTRIES = 20_000
_MOST_CLOCK_SKEW = 3600.0


def publish(output: str) -> None:
    """Send the output to the file server. Call it on the host that did the work, before the marker is written."""
    if nfs.mount_of(output):
        nfs.write_back(output)


def catch_up(output: str, marker: str, token: str, say: Callable[[str], object]) -> None:
    """Return once this host's caches cannot hide any of the output. Call it after the marker has shown here."""
    mount = nfs.mount_of(output)
    if not mount:
        return
    finished = os.stat(marker).st_mtime
    # There is nothing to do if the work is older than any cache, or if this machine has caught up with it before.
    if time.time() - finished > mount.caches_for + _MOST_CLOCK_SKEW or read_text(_note_for(marker)) == token:
        return
    caches_expire_at = time.monotonic() + min(finished - server_time(os.path.dirname(marker)), 0) + mount.caches_for
    if time.monotonic() < caches_expire_at and not _revalidate_all(os.path.realpath(output)):
        left = max(caches_expire_at - time.monotonic(), 0) + 1
        say(f"waiting up to {mount.caches_for + 1:.0f} s for NFS's caches to expire: {output} is too large to check")
        time.sleep(left)
    note_as_seen(marker, token)


def note_as_seen(marker: str, token: str) -> None:
    """Record that this machine has caught up with a marker, so that its other processes need not do so."""
    with contextlib.suppress(OSError, NodeError):
        if nfs.mount_of(marker):
            write_whole(_note_for(marker), token.encode())


def _note_for(marker: str) -> str:
    return os.path.join(node_dir("seen"), digest(marker, boot_id(), os.stat(marker).st_dev))


def _revalidate_all(top: str) -> bool:
    """Refresh the cached state of all below a folder, or return False if that cannot be done.

    Folders go first, since listing them tells cheaply whether there is too much.
    """
    if not nfs.CAN_REVALIDATE:
        return False
    folders = [top]
    files: list[str] = []
    for folder in folders:
        nfs.revalidate(folder)
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.name != ".launch":
                    (folders if entry.is_dir(follow_symlinks=False) else files).append(entry.path)
                if len(folders) + len(files) > MOST_ENTRIES:
                    return False
    for path in files:
        nfs.revalidate(path)
    return True
