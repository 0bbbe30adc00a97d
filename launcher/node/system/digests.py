"""Short SHA-256 digests of values and files, for telling whether code or data has changed.

The markers that record finished preprocessing store them on disk, so the way they are computed must never change.
"""

from __future__ import annotations

import sys

# hashlib would load OpenSSL, which is a fifth of the agent's memory.
try:
    sha256 = __import__("_sha2" if sys.version_info >= (3, 12) else "_sha256").sha256
except ImportError:
    from hashlib import sha256


def digest(*parts: object) -> str:
    return str(sha256(ascii(parts).encode()).hexdigest()[:24])


def file_digest(path: str) -> str:
    hasher = sha256()
    with open(path, "rb") as file:
        while block := file.read(1 << 20):
            hasher.update(block)
    return str(hasher.hexdigest()[:24])
