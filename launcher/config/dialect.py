"""What another launcher's command line asks for beyond launch's own options."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..node.wire.spec import Setting


class Dialect(NamedTuple):
    spares: bool = True
    allocation: bool = True  # whether a scheduler supplies the hosts
    hostfile_in_allocation: bool = False  # the batch system reaches the hosts of a hostfile too
    frees_port: bool = False  # once the nodes have met, rank 0 may listen where they did
    port_may_move: bool = False  # if it is taken
    rdzv_id: str = ""
    role: str = "default"
    unnumbered: bool = False  # every node runs the command, and none is told its number
    is_host: bool | None = None
    local_addr: str | None = None
    last_call: float = 30.0
    limit_threads: bool = True
    pin_devices: bool = False
    cwd_on_path: bool = False
    fill_local_rank: bool = False
    virtual_local_rank: bool = False
    bind_cores: tuple[int, ...] = ()
    settings: tuple[Setting, ...] = ()
    by_pdsh: bool = False  # which fills in %h, %n and %u
    forwards_all: bool = False
    not_forwarded: tuple[str, ...] = ()
    rank_env: Mapping[str, str] = {}  # not for --prepare
    is_alone: bool = False  # its one process is told of no rank
    hidden: Mapping[int | None, int] = {}  # by local rank, else None: the streams that go to log files only
    show_local_ranks: frozenset[int] | None = None
    stop_signals: tuple[int, ...] = ()  # these stop the job, and reach the ranks as themselves
    ssh_port: int | None = None
    notes: tuple[str, ...] = ()
