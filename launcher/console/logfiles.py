"""Writing the files of `--log-dir`: DIR/RUN/attempt-N/rank-R.log holds all that one rank printed in one attempt.

The launcher writes them, on a thread. A file that cannot be written gives one warning, and the job goes on.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable

from .sink import Worker


class LogFiles:
    def __init__(self, folder: str, worker: Worker, warn: Callable[[str], object]) -> None:
        self._folder, self.worker, self._warn = os.path.abspath(folder), worker, warn
        self._has_warned = False

    def write(self, name: str, data: bytes) -> None:
        self.worker.put(functools.partial(self._append, os.path.join(self._folder, name), data), len(data))

    def _append(self, path: str, data: bytes) -> None:
        try:
            if not os.path.exists(path):
                os.makedirs(os.path.dirname(path), exist_ok=True)
            with open(path, "ab") as file:  # not kept open: a job may have more ranks than we may have files
                file.write(data)
        except OSError as error:
            if not self._has_warned:
                self._has_warned = True
                self._warn(f"cannot write {path}: {error.strerror}. The job goes on, and its logs will have gaps.")
