"""Carrying the variables of a queued job's --env-file to its start, so that a later edit of the file changes nothing.

They may be secret, so they travel in the batch job's environment, as the values of --env do. LAUNCH_VALUE_0 names the
files, and LAUNCH_VALUE_1 and so on have NAME=VALUE. No variable of the user's has a number for its name.
"""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Sequence

from ..node.wire.spec import Setting
from . import variables
from .variables import VALUE_PREFIX


def carrying(paths: Sequence[str], settings: Sequence[Setting]) -> dict[str, str]:
    """Return the variables that carry what these files set."""
    texts = json.dumps(list(paths)), *(f"{each.name}={each.value}" for each in settings)
    return {f"{VALUE_PREFIX}{number}": text for number, text in enumerate(texts)}


def from_files(paths: Sequence[str]) -> list[Setting]:
    """Return what these files set. In a job that was submitted with them, that is what they set then."""
    if os.environ.get(f"{VALUE_PREFIX}0") != json.dumps(list(paths)):
        return [setting for path in paths for setting in variables.from_file(path)]
    texts = (os.environ.get(f"{VALUE_PREFIX}{number}", "") for number in itertools.count(1))
    return [Setting(*text.partition("=")[::2]) for text in itertools.takewhile(bool, texts)]
