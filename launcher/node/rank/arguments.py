"""Keeping a script's secret arguments out of `ps`, by passing them to the rank in its environment.

Other users can read a process's command line, but not its environment.
"""

from __future__ import annotations

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Sequence

_PREFIX = "_LAUNCH_ARGUMENT_"  # and then its place, counted from the end


def hide(words: list[str], secret: Sequence[str], env: dict[str, str]) -> list[str]:
    """In the agent: move those words to `env`, and return the command line that is left."""
    env.update((f"{_PREFIX}{len(words) - place}", word) for place, word in enumerate(words) if word in secret)
    return ["..." if word in secret else word for word in words]


def restored(words: list[str]) -> list[str]:
    """In the rank: put the secret words back in their places, and remove them from the environment."""
    return [os.environ.pop(f"{_PREFIX}{len(words) - place}", word) for place, word in enumerate(words)]
