"""A secret that the copies of launch in one job can know and other users cannot: a private file in the shared home."""

from __future__ import annotations

import contextlib
import os

from ..errors import LaunchError
from ..node.errands.run_files import state_dir


def of_the_user() -> str:
    """Return the user's secret, and make it first if need be. Several nodes may do that at the same moment."""
    path = os.path.join(state_dir(), "secret")
    try:
        if not os.path.exists(path):
            os.makedirs(state_dir(), 0o700, exist_ok=True)
            draft = f"{path}.{os.urandom(6).hex()}"
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT, 0o600), "w") as file:
                file.write(os.urandom(32).hex())
            with contextlib.suppress(FileExistsError):
                os.link(draft, path)  # only one node's draft wins
            os.unlink(draft)
        with open(path) as file:
            return file.read()
    except OSError as error:
        raise LaunchError(f"cannot use {path}: {error.strerror}. Give every node one random LAUNCH_TOKEN.") from None
