"""Where faulthandler writes in a rank: into the agent's pipe, which holds a crashing process while the agent measures.

faulthandler has one destination, and keeps only its number. A script that asks for a file of its own gets that file.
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
    def __init__(self) -> None:
        self._enable = faulthandler.enable
        self._stderr = descriptors.identity(2)
        self._asked_file: object = None  # faulthandler would keep it alive
        self._asked_fd: int | None = None
        self._options: dict[str, Any] = {}

    def arm(self) -> None:
        def enable(file: Any = None, all_threads: bool = True, **more: Any) -> None:
            self._enable(file, all_threads, **more)  # first, for its errors
            self._asked_file = file = sys.stderr if file is None else file
            self._asked_fd = file if isinstance(file, int) else file.fileno()
            self._options = {"all_threads": all_threads, **more}
            self._choose_destination()

        self._choose_destination()
        descriptors.replace(faulthandler, enable)
        os.register_at_fork(after_in_child=self.run_before_loader_handlers)

    def recheck(self) -> None:
        """Call this whenever a number may have changed hands."""
        if faulthandler.is_enabled():
            self._choose_destination()

    def _has_own_file(self) -> bool:
        # torch's @record asks for stderr, which is where the agent copies the dump anyway.
        return self._asked_fd is not None and descriptors.identity(self._asked_fd) != self._stderr

    def _choose_destination(self) -> None:
        pipe = descriptors.find("crash")
        fd = self._asked_fd if pipe is None or self._has_own_file() else pipe
        if fd is None:
            faulthandler.disable()
        else:
            self._enable(fd, **self._options)

    def run_before_loader_handlers(self) -> None:
        """A DataLoader worker installs handlers that die at once. Behind ours, they still run."""
        worker = sys.modules.get(LOADER_SIGNALS_MODULE)
        install = getattr(worker, "_set_worker_signal_handlers", None)
        if worker and install and not self._has_own_file():

            def install_then_arm() -> None:
                faulthandler.disable()
                install()
                self._choose_destination()

            worker.__dict__["_set_worker_signal_handlers"] = install_then_arm
