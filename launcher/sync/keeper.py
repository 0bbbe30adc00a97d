"""The interface through which the controller drives `--sync` (`upload.py`), or the comparison of code (`drift.py`)."""

from __future__ import annotations

from collections.abc import Callable

from ..events import Notice
from ..node.wire import from_agent
from ..node.wire.channel import Channel


class CodeKeeper:
    """Looks after the project's code on a job's hosts. The controller tells it what happens to each host, by its label.

    This base class does nothing, and serves a job whose hosts have nothing to compare. `say` shows the user a line.
    """

    def __init__(self) -> None:
        self.say: Callable[[Notice], object] = lambda _: None

    def briefed(self, host: str, channel: Channel) -> None:
        """Note that a host's agent has been told what the job is, and has not checked its node yet."""

    def checked(self, host: str, channel: Channel, healthy: bool) -> None:
        """Note that a host's agent has finished checking its node."""

    def hear(self, host: str, message: from_agent.AboutCode) -> None:
        """Take a message about code from a host's agent."""

    def forget(self, host: str) -> None:
        """Expect nothing more from a host."""

    @property
    def busy(self) -> bool:
        """Tell whether the job's start is waiting for this."""
        return False

    def progress(self) -> str:
        """Describe what is being waited for, for the user."""
        return ""

    def finish(self) -> None:
        """Say what is still unsaid, as the job ends. This may run the loop for a moment."""
