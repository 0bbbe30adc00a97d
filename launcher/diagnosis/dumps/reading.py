"""Recognising and loading the flight recorder's dumps, which are pickles or JSON from someone else's job.

A pickle can run code, so only plain data is let in. Even that can be made to take all memory or to crash the
interpreter, so the files are loaded in a few processes of their own, under limits.
"""

from __future__ import annotations

import gzip
import io
import json
import multiprocessing
import os
import pickle
import re
import resource
import signal
import zlib
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import NoReturn

from ...errors import LaunchError
from .dump import Dump, summed_up

_MOST_BYTES, _MOST_MEMORY, _MOST_SECONDS, _MOST_PROCESSES = 256 << 20, 4 << 30, 60, 8
_KEYS = re.compile(rb"pg_config|pg_status|collective_seq_id|record_id")


def is_a_dump(path: str) -> bool:
    """Tell whether a file begins as a dump does. A pickle's first byte is 0x80, and JSON's is a brace."""
    try:
        if not os.path.isfile(path):
            return False
        start = _read(path, 1024)
    except (OSError, EOFError, zlib.error):
        return False
    return bool(re.match(rb'\x80[\x02-\x05]|\s*\{\s*"', start) and _KEYS.search(start))


def _read(path: str, most: int) -> bytes:
    with open(path, "rb") as file:
        return (gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file).read(most)


def load_all(paths: Sequence[str]) -> tuple[list[Dump], list[str]]:
    """Return the dumps in these files, and a line for each file that could not be used."""
    processes = min(len(paths), len(os.sched_getaffinity(0)), _MOST_PROCESSES)
    with ProcessPoolExecutor(processes, multiprocessing.get_context("fork"), _limit_this_process) as pool:
        try:
            results = list(pool.map(_load, paths))
        except BrokenProcessPool:
            raise LaunchError(
                f"a file beside {paths[0]} is made like no dump of torch's, and could not be loaded. Take it out."
            ) from None
    return [each for each in results if isinstance(each, Dump)], [each for each in results if isinstance(each, str)]


def _limit_this_process() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_MEMORY if hard < 0 else min(_MOST_MEMORY, hard), hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


class _NotPlainError(Exception):
    pass


class _PlainUnpickler(pickle.Unpickler):
    """Loads dicts, lists, tuples, texts and numbers. Any class or function has to be looked up here first."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise _NotPlainError


def _load(path: str) -> Dump | str:
    signal.alarm(_MOST_SECONDS)
    try:
        if len(raw := _read(path, _MOST_BYTES + 1)) > _MOST_BYTES:
            return f"{path} was left out, since it has over {_MOST_BYTES >> 20} MiB"
        data = _PlainUnpickler(io.BytesIO(raw)).load() if raw.startswith(b"\x80") else json.loads(raw)
        return summed_up(data, path, os.path.getmtime(path))
    except _NotPlainError:
        return f"{path} was left out, since it holds code or objects, which no dump of torch's does"
    except Exception:  # damaged data may raise anything
        return f"{path} was left out, since it is cut off or damaged"
    finally:
        signal.alarm(0)
