"""Pointing faulthandler, inside a rank, at the agent's crash pipe.

If the rank crashes, writing the dump into that pipe blocks it until the agent has examined it: see
processes/crash_handshake.py. faulthandler has one destination, and keeps only its descriptor's number. The script may
close or reuse that number, so the destination has to be checked again whenever it does. If the script points
faulthandler at a file of its own, dumps go to that file instead.
"""

from __future__ import annotations

import faulthandler
import os
import sys

from . import descriptors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

LOADER_SIGNALS_MODULE = "torch.utils.data._utils.signal_handling"


class CrashReporter:
    """Keeps faulthandler writing to the right place, whatever the script does with it or with its descriptors."""

    def __init__(self) -> None:
        self._real_enable = faulthandler.enable
        self._stderr = descriptors.identity(2)
        self._asked_file: object = None  # the script's file, held to keep it open as faulthandler would
        self._asked_fd: int | None = None
        self._options: dict[str, Any] = {}

    def arm(self) -> None:
        """Turn faulthandler on, and patch `faulthandler.enable` so that we learn what the script asks for."""

        def enable(file: Any = None, all_threads: bool = True, **more: Any) -> None:
            self._real_enable(file, all_threads, **more)  # first, so that bad arguments raise as they normally do
            self._asked_file = file = sys.stderr if file is None else file
            self._asked_fd = file if isinstance(file, int) else file.fileno()
            self._options = {"all_threads": all_threads, **more}
            self._choose_destination()

        self._choose_destination()
        descriptors.replace(faulthandler, enable)
        os.register_at_fork(after_in_child=self.run_before_loader_handlers)

    def recheck(self) -> None:
        """Choose the destination again. Call this whenever a descriptor may have been closed or replaced."""
        if faulthandler.is_enabled():
            self._choose_destination()

    def _has_own_file(self) -> bool:
        # Stderr, which torch's @record asks for, does not count: the agent copies the dump there anyway.
        return self._asked_fd is not None and descriptors.identity(self._asked_fd) != self._stderr

    def _choose_destination(self) -> None:
        pipe = descriptors.find("crash")
        fd = self._asked_fd if pipe is None or self._has_own_file() else pipe
        if fd is None:
            faulthandler.disable()
        else:
            self._real_enable(fd, **self._options)

    def run_before_loader_handlers(self) -> None:
        """In a DataLoader worker, have faulthandler run before torch's handlers, which end the process at once.

        torch's handlers still run afterwards. torch/utils/data/_utils/worker.py installs them, by
        `_set_worker_signal_handlers`.
        """
        worker = sys.modules.get(LOADER_SIGNALS_MODULE)
        install = getattr(worker, "_set_worker_signal_handlers", None)
        if worker and install and not self._has_own_file():

            def install_then_arm() -> None:
                faulthandler.disable()
                install()
                self._choose_destination()

            worker.__dict__["_set_worker_signal_handlers"] = install_then_arm
