"""Reads a run's stored log as whole lines: all of it, its end, or as it grows. `launch logs` and others use it.

The log is on this machine, or for a detached job on its lead, the host where its launcher runs. Its files are "packed":
each is a series of gzip members, as archive/log_format.py describes. Logs in format 1 are plain text.
"""

from __future__ import annotations

import contextlib
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterator

from ..archive import log_format, series, store
from ..archive.log_format import Block, Damaged
from ..links.visit import Unreachable
from ..node.errands.run_files import LOG, PIECE, run_path
from ..text.words import show_size
from .run import Run
from .run_state import MAY_GO_ON

_READ_PERIOD, _REFRESH_PERIOD, _LOGIN_RETRY_PERIOD = 0.1, 0.5, 2.0
# Format 1 is plain text without times, in two files. A file that is not the log's beginning starts with the heading.
_PLAIN_FILES = ("output.log.1", "output.log")
_PLAIN_HEADING = rb"launch: this log goes on from byte (\d+)\n"


class Log:
    """A reader of one run's log, which remembers how far it has got. With `rank`, it keeps only that rank's lines."""

    def __init__(self, run: Run, rank: int | None = None, with_times: bool = False) -> None:
        self._run, self._with_times = run, with_times
        self._of_the_rank = None if rank is None else re.compile(rb"^\[\S+:%d\] .*\n" % rank, re.M)
        self._file, self._offset = "", 0  # where reading goes on
        self.is_damaged = self.ends_torn = False  # torn: the last member is incomplete, or still being written

    def read(self) -> Iterator[bytes]:
        """Yield what has been written since the last call."""
        sizes = self._run.contact.list_log().sizes
        if self._file and self._file not in sizes and _is_packed(self._file):
            yield b"launch: some output is left out here: the log reached its bound while it was being read\n"
        for name in sorted(sizes, key=_file_order):
            if self._file and _file_order(name) < _file_order(self._file):
                continue
            is_the_first = not self._file
            if name != self._file:
                self._file, self._offset = name, 0
            if self._offset < sizes[name]:
                yield from map(self._show, self._read_packed() if _is_packed(name) else self._read_plain(is_the_first))

    def tail(self, count: int) -> list[bytes]:
        """Return the last `count` lines. Only as much is read as that takes, and `read` then goes on behind them."""
        sizes = self._run.contact.list_log().sizes
        if not has_times(sizes):
            return list(deque((line for lines in self.read() for line in _lines(lines)), maxlen=count))
        last: deque[bytes] = deque()
        for name in sorted(sizes, key=_file_order, reverse=True):
            for block, end in self._backwards(name, sizes[name]):
                if not self._file:
                    self._file, self._offset = name, end
                last.extendleft(reversed(_lines(self._show(block))))
                if len(last) >= count:
                    return list(last)[len(last) - count :]
        return list(last)

    def follow(self, say: Callable[[str], object]) -> Iterator[bytes]:
        """Yield lines until the run has ended. If its host drops out of reach, tell the user by `say`, and wait."""
        run, next_look, lost = self._run, 0.0, False
        while True:
            if time.monotonic() >= next_look:
                run.refresh()
                next_look = time.monotonic() + _REFRESH_PERIOD
            trouble = run.trouble if run.state == "unreachable" else ""
            try:
                if not trouble:
                    yield from self.read()
            except Unreachable as error:
                trouble = str(error)
            if run.state not in MAY_GO_ON:
                if trouble:
                    say(f"the rest of the log is out of reach: {trouble}")
                return
            if trouble and not lost:
                say(f"{trouble} Trying on; Ctrl-C gives up.")
            lost = bool(trouble)
            time.sleep(_LOGIN_RETRY_PERIOD if lost else _READ_PERIOD)

    def _show(self, block: Block) -> bytes:
        """Return a block's text, narrowed to the wanted rank and with times, if those were asked for."""

        def chosen(lines: bytes) -> bytes:
            return b"".join(self._of_the_rank.findall(lines)) if self._of_the_rank and not block.is_notice else lines

        if not (self._with_times and block.times):
            return chosen(block.text)
        return b"".join(_timed(moment, chosen(lines)) for moment, lines in block.pieces())

    def _read_packed(self) -> Iterator[Block]:
        """Yield the current file's new members. One that is not whole yet is read again next time."""
        data, has_reported_damage = bytearray(), False
        while piece := self._run.contact.read_log(self._file, self._offset + len(data)):
            data += piece
            while True:
                try:
                    if not (found := log_format.decode(data, 0)):
                        break
                    block, end = found
                    has_reported_damage = False
                # A crash of the machine can leave damage. Reading goes on at the next member's signature.
                except Damaged:
                    end = data.find(log_format.SIGNATURE, 1)
                    end = end if end > 0 else len(data) - len(log_format.SIGNATURE)
                    block = Block(
                        b"" if has_reported_damage else b"launch: the log is damaged here\n", [], is_notice=True
                    )
                    has_reported_damage = self.is_damaged = True
                del data[:end]
                self._offset += end
                yield block
        self.ends_torn = bool(data)

    def _backwards(self, name: str, size: int) -> Iterator[tuple[Block, int]]:
        """Yield a file's members, the last first, each with the offset of its end."""
        data, offset = b"", size
        while offset > 0:
            count, offset = min(PIECE // 4, offset), max(offset - PIECE // 4, 0)
            data = self._run.contact.read_log(name, offset)[:count] + data
            start = len(data)
            while (start := data.rfind(log_format.SIGNATURE, 0, start)) >= 0:
                with contextlib.suppress(Damaged):
                    if found := log_format.decode(data, start):
                        yield found[0], offset + found[1]
                        data = data[:start]

    def _read_plain(self, is_the_first: bool) -> Iterator[Block]:
        """Yield the new whole lines of the current file, which is in format 1."""
        data = b""
        while piece := self._run.contact.read_log(self._file, self._offset + len(data)):
            lines, newline, data = (data + piece).rpartition(b"\n")
            heading = re.match(_PLAIN_HEADING, lines + newline) if not self._offset else None
            self._offset += len(lines + newline)
            if heading and is_the_first:
                lost = f"launch: {show_size(int(heading[1]))} of output are no longer kept here\n"
                yield Block(lost.encode(), [], is_notice=True)
            yield Block((lines + newline)[heading.end() if heading else 0 :], [])


def has_times(sizes: dict[str, int]) -> bool:
    """Tell whether a log with these files has the time of each line, which format 1 has not."""
    return all(map(_is_packed, sizes))


def _is_packed(name: str) -> bool:
    return name not in _PLAIN_FILES


def _file_order(name: str) -> int:
    """Return the key by which a log's files sort from the oldest to the newest."""
    return log_format.number_of(name) if _is_packed(name) else _PLAIN_FILES.index(name) - len(_PLAIN_FILES)


def _lines(text: bytes) -> list[bytes]:
    return [line + b"\n" for line in text.split(b"\n")[:-1]]  # splitlines() would break at a carriage return


def _timed(moment: float, lines: bytes) -> bytes:
    stamp = b"%s.%03d " % (time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment)).encode(), moment % 1 * 1000)
    return (stamp + lines.replace(b"\n", b"\n" + stamp))[: -len(stamp)]


def keep_the_series(run: Run) -> bytes:
    """Return the file of a detached job's series from its lead, and keep it here if the job has ended."""
    content = b""
    while piece := run.contact.read_at_the_lead(series.FILE, len(content)):
        content += piece
    if content and run.state not in MAY_GO_ON:
        store.write_private(run.run_id, series.FILE, content)
    return content


def keep_a_copy(run: Run) -> None:
    """Copy the log and series of a detached job that has ended to here, since a rented host may be gone tomorrow."""
    if run.state in MAY_GO_ON or run.contact.has_the_log:
        return
    drafts: dict[str, str] = {}
    try:
        for name, size in run.contact.list_log().sizes.items():
            drafts[name] = os.path.join(store.make_folder(run.run_id), f"{os.urandom(6).hex()}.tmp")
            with open(os.open(drafts[name], os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                while file.tell() < size:
                    if not file.write(run.contact.read_log(name, file.tell())):
                        return  # the log has just been pruned on the lead
        keep_the_series(run)
        # `has_the_log` takes these two names for a whole copy, so they are put in place last.
        for name in sorted(drafts, key=lambda name: name in (LOG, _PLAIN_FILES[-1])):
            os.replace(drafts.pop(name), run_path(run.run_id, name))
    except (Unreachable, OSError):
        pass  # it can still be read where it is
    finally:
        for draft in drafts.values():
            with contextlib.suppress(OSError):
                os.unlink(draft)
