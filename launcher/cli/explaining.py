"""`launch explain`: reading reports and logs of any size."""

from __future__ import annotations

import codecs
import contextlib
import dataclasses
import gzip
import itertools
import json
import os
import re
import sys
import zlib
from collections.abc import Iterator
from typing import IO

from ..console.layout import verdict_text
from ..diagnosis.logs import judge
from ..errors import LaunchError
from ..results import Verdict, from_report
from ..runs import store

_BLOCK = 1 << 20
_LARGEST_REPORT = 64 << 20


def explain(paths: list[str], as_json: bool) -> None:
    paths = paths or store.reports()[-1:]
    if not paths:
        raise LaunchError("there is no earlier run to explain. Name a log or a report, or - for stdin.")
    verdict, report = _judge([file for path in paths for file in _files(path)])
    if as_json:
        print(json.dumps(verdict and dataclasses.asdict(verdict), indent=1))
    elif verdict:
        coloured = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
        print(verdict_text(verdict, report, coloured).encode(errors="backslashreplace").decode(), end="")
    else:
        print(f"launch: no failure found in {'that report' if report else 'that log'}")


def _files(path: str) -> list[str]:
    """A folder stands for its logs; of --log-dir's attempts, the last."""
    if not os.path.isdir(path):
        return [path]
    names = sorted(os.listdir(path), key=lambda name: (len(name), name))
    earlier = [name for name in names if name.startswith("attempt")][:-1]
    paths = (os.path.join(path, name) for name in names if name not in earlier)
    return [file for each in paths if not os.path.islink(each) for file in _files(each)]


def _judge(paths: list[str]) -> tuple[Verdict | None, str | None]:
    blocks = (block for path in paths for block in _blocks(path))
    held = list(itertools.islice(blocks, 1))
    if len(paths) == 1 and re.match(r'\s*\{\s*"', "".join(held)) and '"run_id"' in held[0] and '"attempts"' in held[0]:
        held += itertools.islice(blocks, _LARGEST_REPORT // _BLOCK)
        try:
            return from_report(json.loads("".join(held))).verdict, paths[0]
        except (ValueError, RecursionError) as error:
            if "Extra data" not in str(error):  # that would be a log of JSON lines
                raise LaunchError(f"the report {paths[0]} is damaged ({error}). Use the job's log.") from None
    return judge.explain(itertools.chain(held, blocks)), None


def _blocks(path: str) -> Iterator[str]:
    rank = re.search(r"rank-?(\d{1,7})\.log$", path)
    try:
        with contextlib.nullcontext(sys.stdin.buffer) if path == "-" else open(path, "rb") as file:
            packed = file.peek(2)[:2] == b"\x1f\x8b"  # type: ignore[union-attr]
            for block in _decoded(gzip.GzipFile(fileobj=file) if packed else file):  # type: ignore[arg-type]
                yield re.sub(r"(?m)^(?!\[rank)(?=.)", f"[rank{rank[1]}]: ", block) if rank else block
    except (OSError, EOFError, zlib.error) as error:
        raise LaunchError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}. Check the path.") from None


def _decoded(file: IO[bytes]) -> Iterator[str]:
    data = file.read(_BLOCK)
    # UTF-8, 16 or 32, even where bytes are torn. A log that was truncated while it was open starts with a hole.
    encoding = json.detect_encoding(data) if any(data[:4]) else "utf-8"
    decoder = codecs.getincrementaldecoder(encoding)(errors="replace")
    carried = ""
    while data:
        text = carried + decoder.decode(data)
        data = file.read(_BLOCK)
        cut = len(text) if not data else text.rfind("\n", -_BLOCK // 8) + 1 or text.rfind(" ", -1000) + 1 or len(text)
        carried = text[cut:]
        yield text[:cut]
