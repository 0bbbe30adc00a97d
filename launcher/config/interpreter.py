"""Notices when the user's active Python environment is not the one that launch is installed in, as with pipx.

Ranks run on launch's own interpreter by default. A user who has activated another environment probably meant that one,
and gets advice to name it with --python.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping


def active_elsewhere(environ: Mapping[str, str]) -> str | None:
    """Return the interpreter of the active virtual or conda environment, or None if there is none but launch's own.

    conda's `base` environment is ignored: conda activates it by itself, so the user may not have meant it.
    """
    conda = environ.get("CONDA_PREFIX") if environ.get("CONDA_DEFAULT_ENV") != "base" else None
    prefixes = [os.path.realpath(each) for each in (environ.get("VIRTUAL_ENV"), conda) if each]
    if not prefixes or os.path.realpath(sys.prefix) == prefixes[0]:
        return None
    python = os.path.join(prefixes[0], "bin", "python")
    return python if os.path.exists(python) else None


def advice(ours: str, active: str) -> str:
    return f"the ranks run on launch's own {ours}, not on the active environment's. For that one, add --python {active}"
