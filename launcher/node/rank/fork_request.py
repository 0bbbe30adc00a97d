"""What the agent asks `--preload`'s zygote for."""

from typing import Dict, List

from ..wire.records import Record


class ForkRequest(Record):
    args: List[str]
    env: Dict[str, str]
    cpus: List[int]
    fds: List[str]  # the names of the descriptors that come with it
