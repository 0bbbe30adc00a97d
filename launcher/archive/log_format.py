"""Encodes and decodes a run's stored log, in format 2. The launcher writes it, and `launch logs` reads it.

A gzip file may be a series of members that are each compressed by themselves. Here each member holds whole lines, and
its header holds their times, so `zcat` shows the plain text. The header's extra field (RFC 1952, 2.3.1.1) has one
subfield, "L\\x02". That holds the member's size, whether it is a notice, the time of its first line, and then pairs of
an offset in its text and the milliseconds since that time. All numbers are little-endian.

A log is `output.log.gz`, and past half of its size limit also `output.2.log.gz` and so on. When the oldest of those are
removed, `output.1.log.gz` holds each rank's first and last lines from them.
"""

from __future__ import annotations

import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..node.errands.run_files import LOG

EXCERPTS = 1  # the number of the file that stands in for the removed ones
MOST_TIMES = 4000  # the times that one member may have, since gzip's extra field holds at most 64 KiB
SIGNATURE = b"\x1f\x8b\x08\x04\0\0\0\0\0\xff"  # gzip, with an extra field and nothing else
_SUBFIELD = b"L\x02"
# The signature, the extra field's length, the subfield's id and length, the member's size, is_notice, the first time.
_HEADER = struct.Struct("<10sH2sHI?d")
_FIXED_FIELDS_SIZE = 13  # the bytes of the header's last three fields, which count towards the subfield
_TIME, _TRAILER = struct.Struct("<Ii"), struct.Struct("<II")


class Block(NamedTuple):
    """The content of one gzip member: whole lines, and the times at which they came."""

    text: bytes
    times: Sequence[tuple[int, float]]  # the lines from each offset on came at that time
    is_notice: bool = False  # the text says that output is missing, so it is shown whichever rank is asked for

    def pieces(self) -> Iterator[tuple[float, bytes]]:
        """Yield each time with the lines that came then."""
        ends = [*(offset for offset, _ in self.times[1:]), len(self.text)]
        return ((moment, self.text[offset:end]) for (offset, moment), end in zip(self.times, ends, strict=True))


class Damaged(Exception):
    """The bytes at that place are not a valid member."""


def file_name(number: int) -> str:
    return f"output.{number}.log.gz" if number else LOG


def number_of(name: str) -> int:
    return 0 if name == LOG else int(name.split(".")[1])


def notice(text: str, moment: float) -> Block:
    """Make a block with one line of launch's own, which says that output is missing."""
    return Block(f"launch: {text}\n".encode(), [(0, moment)], is_notice=True)


def encode(block: Block, level: int = 1) -> bytes:
    began = block.times[0][1]
    times = b"".join(_TIME.pack(offset, round(1000 * (moment - began))) for offset, moment in block.times)
    packer = zlib.compressobj(level, wbits=-15)  # raw deflate, since the header and trailer are written here
    body = packer.compress(block.text) + packer.flush()
    size, length = _HEADER.size + len(times) + len(body) + _TRAILER.size, _FIXED_FIELDS_SIZE + len(times)
    # The extra field is 4 bytes longer than its subfield's content: the subfield's id and length.
    header = _HEADER.pack(SIGNATURE, length + 4, _SUBFIELD, length, size, block.is_notice, began)
    return b"".join((header, times, body, _TRAILER.pack(zlib.crc32(block.text), len(block.text))))


def decode(data: bytes | bytearray, start: int) -> tuple[Block, int] | None:
    """Return the block that begins at `start` and the offset of its end, or None if `data` ends before it does."""
    if len(data) < start + _HEADER.size:
        return None
    signature, _, subfield, length, size, is_notice, began = _HEADER.unpack_from(data, start)
    if (signature, subfield) != (SIGNATURE, _SUBFIELD):
        raise Damaged
    if len(data) < start + size:
        return None
    try:
        times = _TIME.iter_unpack(data[start + _HEADER.size : start + _HEADER.size + length - _FIXED_FIELDS_SIZE])
        text = zlib.decompress(data[start : start + size], wbits=31)  # a whole gzip member
    except (zlib.error, struct.error):
        raise Damaged from None
    return Block(text, [(offset, began + later / 1000) for offset, later in times], is_notice), start + size
