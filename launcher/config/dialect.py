"""`Dialect`: the behaviour that another launcher's command line asks for, and that no option of launch expresses.

The translators in cli/dialects/ fill one in for torchrun, deepspeed or accelerate, and the `Job` carries it.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from ..node.wire.spec import Setting


class Dialect(NamedTuple):
    """The ways in which a job imitates another launcher. The defaults are launch's own behaviour.

    The rendezvous is where the launchers of a job without SSH meet, when the same command runs on every node.
    """

    spares: bool = True  # hosts beyond --nnodes wait to replace one that fails
    allocation: bool = True  # whether a scheduler supplies the hosts
    hostfile_in_allocation: bool = False  # the batch system reaches the hosts of a hostfile too
    frees_port: bool = False  # once the nodes have met, rank 0 may listen where they did
    port_may_move: bool = False  # if the given port is taken, the ranks meet on a free one
    rdzv_id: str = ""  # torchrun's --rdzv-id: it tells jobs apart at a rendezvous, and is TORCHELASTIC_RUN_ID
    role: str = "default"  # the ranks' ROLE_NAME
    unnumbered: bool = False  # every node runs the command, and none is told its number
    is_host: bool | None = None  # whether this node listens at the rendezvous. None: its address decides
    local_addr: str | None = None  # torchrun's --local-addr: with a rendezvous, the address at which the ranks meet
    last_call: float = 30.0  # the seconds to wait for more nodes, once the minimum has come to the rendezvous
    limit_threads: bool = True  # OMP_NUM_THREADS defaults to 1 on a node with several ranks
    pin_devices: bool = False  # the ranks see only the GPUs of their host's slots, even if none were picked
    cwd_on_path: bool = False  # the working folder comes first in PYTHONPATH
    fill_local_rank: bool = False  # ${local_rank} in the script's arguments becomes the rank's number on its node
    virtual_local_rank: bool = False  # each rank sees only its own GPU, and has LOCAL_RANK=0
    bind_cores: tuple[int, ...] = ()  # the cores that are shared out among the ranks. Empty: all
    settings: tuple[Setting, ...] = ()  # environment variables, over which --env and --env-file win
    by_pdsh: bool = False  # %h, %n and %u in the values of variables are filled in for each host, as pdsh does
    forwards_secrets: bool = False  # other hosts get all secrets, and not only those of the usual families
    not_forwarded: tuple[str, ...] = ()  # the variables that are not forwarded to other hosts in any case
    rank_env: Mapping[str, str] = {}  # variables for the ranks alone, which --prepare does not get
    is_alone: bool = False  # the job is one plain process, which gets no RANK, WORLD_SIZE and the like
    # The streams that go to log files only: 1 is stdout, 2 stderr and 3 both. By local rank, with None for the rest.
    hidden: Mapping[int | None, int] = {}
    show_local_ranks: frozenset[int] | None = None  # only these local ranks' output is shown. None: that of all
    stop_signals: tuple[int, ...] = ()  # these stop the job, and reach the ranks as themselves
    ssh_port: int | None = None  # for hosts that have no port of their own
    notes: tuple[str, ...] = ()  # messages for the user, such as that a flag has no effect
