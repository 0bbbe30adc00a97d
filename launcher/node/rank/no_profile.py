"""The file by which a rank says why it cannot give `launch profile` a trace. The agent looks for it beside that."""

from __future__ import annotations

import os

ENDING = ".failed"


def write(path_of_the_trace: str, reason: str) -> None:
    """Write it in the place of any draft of the trace."""
    try:
        with open(draft := path_of_the_trace + ".draft", "w", errors="backslashreplace") as file:
            file.write(reason[:500])
        os.rename(draft, path_of_the_trace + ENDING)
    except OSError:
        pass  # a later request has removed the folder, or the disk is full
