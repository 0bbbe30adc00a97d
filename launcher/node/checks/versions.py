"""Finding out which versions of Python, torch and deepspeed the ranks will use on this node.

The agent starts the ranks' interpreter once, in the job's environment, and the controller warns if hosts
differ. A package's version is read from the name of its `.dist-info` folder, since importing torch takes seconds.
"""

from __future__ import annotations

import re

from ..system import programs
from ..wire.facts import Versions

# It prints lines of the form `version NAME NUMBER`. The folder that comes first on sys.path is listed last, and wins.
_PRINT_VERSIONS = """
import os, sys
print("version python", *sys.version.split()[:1])
for folder in filter(os.path.isdir, reversed(sys.path)):
    for name in os.listdir(folder) if os.access(folder, os.R_OK) else ():
        if name.endswith(".dist-info") and name.startswith(("torch-", "deepspeed-")):
            print("version", *name[:-10].split("-", 1))
"""


def read_versions(python: str, env: dict[str, str]) -> tuple[Versions, str | None]:
    """Return the versions that an interpreter reports, and its defect, which is None for a working Python 3.8+."""
    status, text = programs.capture([python, "-c", _PRINT_VERSIONS], env, timeout=60)
    lines = text.strip().splitlines()
    reported = {row[1]: row[2] for row in map(str.split, lines) if len(row) == 3 and row[0] == "version"}
    versions = Versions(reported.get("python", ""), reported.get("torch", ""), reported.get("deepspeed", ""))
    number = re.match(r"(\d+)\.(\d+)", versions.python)
    if status or not number:
        return versions, lines[-1][:160] if lines else ""
    is_too_old = (int(number[1]), int(number[2])) < (3, 8)
    return versions, f"it is {versions.python}" if is_too_old else None
