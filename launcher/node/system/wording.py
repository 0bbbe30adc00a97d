"""Phrases for messages to the user that both the nodes and the launcher need.

They lie here because code on a node can import only from `node/`.
"""

from __future__ import annotations

import os
from typing import Sequence


def first_few(names: Sequence[str], most: int, total: int | None = None) -> str:
    """List at most `most` names, as in "a, b and 3 more". Give the `total` if `names` has been cut short already."""
    shown = names[:most]
    left_out = (len(names) if total is None else total) - len(shown)
    return ", ".join(shown) + (f" and {left_out:,} more" if left_out else "")


def listed(names: Sequence[str]) -> str:
    """Join names as in "a, b and c", or as in "a, b, c and 7 more". A file's name need not be UTF-8."""
    names = [os.fsencode(name).decode(errors="backslashreplace") for name in names]
    if len(names) > 4:
        return first_few(names, 3)
    return " and ".join(filter(None, (", ".join(names[:-1]), names[-1])))
