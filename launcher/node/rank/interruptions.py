"""Telling an error of our own hooks, which the script must never see, from one that a signal handler raised in them.

Python runs a handler wherever the main thread happens to be. A script that raises from one, as to save on SIGTERM or to
end a step on SIGALRM, has to get that exception even if the thread was in our code.
"""

from __future__ import annotations

from ..location import NODE_FOLDER

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType


def is_from_a_signal_handler(error: BaseException) -> bool:
    entry = error.__traceback__
    while entry and not _is_a_handler(entry.tb_frame):
        entry = entry.tb_next
    return entry is not None


def _is_a_handler(frame: FrameType) -> bool:
    """A handler is given the frame that it has interrupted, as an argument of its own or among its `*args`."""
    if frame.f_back is None or frame.f_code.co_filename.startswith(NODE_FOLDER):
        return False
    values = list(frame.f_locals.values())
    values += [item for each in values if type(each) is tuple for item in each]
    return any(each is frame.f_back for each in values)
