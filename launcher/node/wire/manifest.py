"""The manifest of `--sync`: the list of a project's files, which the launcher sends to each agent.

It travels compressed, in the first SYNC frame. The agent answers with the files that it lacks, and further SYNC frames
bring their bytes, compressed too.
"""

import hashlib
import json
import zlib
from typing import List, Literal, NamedTuple

Kind = Literal["file", "link", "folder"]
STATE = ".launch/sync"  # where --sync keeps its own files, below the working folder


class Item(NamedTuple):
    """One file, link or folder of the project."""

    path: str  # relative, and each folder comes before what it holds
    kind: Kind
    digest: str  # of a file's content. For a link, its target
    mode: int
    size: int
    modified: int  # in nanoseconds

    @property
    def version(self) -> str:
        """Name the item's content. Hosts store this in their ledgers of synced files."""
        return f"{self.kind}:{self.digest}"


class Project(NamedTuple):
    """All that a host is told of the project's folder."""

    folder: str  # where it lies on the launching machine
    items: List[Item]
    left_out: List[str]  # files and folders that it has, and does not send


class Manifest(NamedTuple):
    nonce: str  # the name of a file that lies in the source for the moment: a host that sees it shares that folder
    project: Project


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def pack_project(project: Project) -> bytes:
    return zlib.compress(json.dumps(project, separators=(",", ":")).encode(), 1)


def pack(nonce: str, packed_project: bytes) -> bytes:
    """Return the body of the first SYNC frame. The project is packed apart, since all hosts get the same one."""
    return nonce.encode() + b"\n" + packed_project


def unpack(body: bytes) -> Manifest:
    nonce, _, packed = body.partition(b"\n")
    folder, rows, left_out = json.loads(zlib.decompress(packed))
    return Manifest(nonce.decode(), Project(folder, [Item(*row) for row in rows], left_out))
