"""The message by which the agent asks for one rank under `--preload`.

It goes to the *zygote* (zygote.py), the process that has imported the modules, and forks each rank from itself.
"""

from typing import Dict, List

from ..wire.records import Record


class ForkRequest(Record):
    """What is particular to one rank: its script's arguments, its variables and its CPUs."""

    args: List[str]
    env: Dict[str, str]
    cpus: List[int]
    fds: List[str]  # the names of the descriptors that come with it
