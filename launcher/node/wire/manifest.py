"""What `--sync` sends in SYNC frames, each compressed: a manifest, then the bytes of the files that were asked for."""

import hashlib
import json
import zlib
from typing import List, Literal, NamedTuple

Kind = Literal["file", "link", "folder"]
STATE = ".launch/sync"  # below the working folder


class Item(NamedTuple):
    path: str  # relative, and each folder comes before what it holds
    kind: Kind
    digest: str  # a link's target
    mode: int
    size: int
    modified: int  # in nanoseconds

    @property
    def version(self) -> str:
        return f"{self.kind}:{self.digest}"


class Project(NamedTuple):
    folder: str  # where it lies on the launching machine
    items: List[Item]
    left_out: List[str]  # files and folders that it has, and does not send


class Manifest(NamedTuple):
    nonce: str  # a file that lies in the source for the moment: a host that sees it shares that folder
    project: Project


def digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:32]


def pack_project(project: Project) -> bytes:
    return zlib.compress(json.dumps(project, separators=(",", ":")).encode(), 1)


def pack(nonce: str, packed_project: bytes) -> bytes:
    return nonce.encode() + b"\n" + packed_project


def unpack(body: bytes) -> Manifest:
    nonce, _, packed = body.partition(b"\n")
    folder, rows, left_out = json.loads(zlib.decompress(packed))
    return Manifest(nonce.decode(), Project(folder, [Item(*row) for row in rows], left_out))
