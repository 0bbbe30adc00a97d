"""The one interface behind which every scheduler stands.

A scheduler is whatever has given this process its nodes: a batch system such as Slurm or PBS, a platform such as
Kubeflow or SageMaker, or `mpirun`. launch asks it four things:

1. What is my allocation? Either launch runs once and has to reach the nodes (`hosts`), or the scheduler has started
   a copy of launch on every node, and those have to find each other (`copies`).
2. How are its hosts reached? By default, over SSH.
3. How does the job end? By default a signal simply stops it.
4. From another terminal: where does a job stand in the queue, and how is it cancelled?

Every method has a default, so a scheduler implements only what it has. To add one, write a subclass and name it in
`schedulers/__init__.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, ClassVar, Literal, NamedTuple

from ..archive.record import BatchJob
from ..config.hosts.hostfile import Host
from ..config.job import Job
from ..config.plan import Plan
from ..errors import LaunchError
from ..links.connector import Connector
from ..links.direct import RemoteShell
from ..node.wire.loop import Loop
from ..results import Result

if TYPE_CHECKING:
    from ..control.exchange import StopRequest
    from ..control.machine import Machine


class Copies(NamedTuple):
    """Where this copy of launch stands among those that a scheduler has started, one on each node."""

    nnodes: tuple[int, int]  # the least and the most
    node_rank: int | None  # None if the nodes have no numbers
    address: str | None  # the first node's address, at which the copies meet
    port: int | None = None
    hosts: list[Host] | None = None  # by node rank, if their names are known
    token: str = ""  # a secret that all copies have. LAUNCH_TOKEN outranks it
    share_output: bool = False  # what all of them print ends up in one place


class SurplusCopy(LaunchError):
    """This copy of launch has nothing to do, since the copy with process id `pid` starts all ranks of this node."""

    def __init__(self, pid: int) -> None:
        super().__init__("several tasks on this node have called launch. Start one task on each node.")
        self.pid = pid


class QueuedJob(NamedTuple):
    """What a scheduler's queue says of a job, or of one task of an array."""

    job_id: str
    state: Literal["waiting", "running", "ending", "over"]
    is_a_task: bool = False
    status: int | None = None  # once it is over, the exit status that stands for its end, if that is known
    ended: float = 0.0  # in seconds since 1970


class EndingHandler:
    """Stands between the requests to stop a job and its state machine. This one passes them on as they are.

    A scheduler whose signals can mean several things has a subclass that finds out which. All methods run on the
    controller's loop, and none may block it.
    """

    def __init__(self, machine: Machine) -> None:
        self._machine = machine

    def request_stop(self, request: StopRequest) -> None:
        self._machine.request_stop(request)

    def call_off_requeueing(self) -> None:
        """See to it that the job does not run again. `launch stop` asks for this."""

    def conclude(self, result: Result) -> Result:
        """Once the ranks are gone, return the job's result with what the scheduler knows about its end."""
        return result

    @property
    def runs_again(self) -> bool:
        """Whether the job is going back into the queue. It is known after `conclude`."""
        return False

    def finish(self) -> None:
        """Do what must come after the report is written, since it may get this process killed."""


class Scheduler:
    """A scheduler, as a process with these environment variables sees it. Creating one does nothing."""

    name: ClassVar[str] = ""  # for messages, and as stored in a run's record
    daemons: ClassVar[tuple[str, ...]] = ()  # the programs that start its jobs' processes on a node
    # When it ends a job, it signals all its processes, not only the first.
    signals_every_process: ClassVar[bool] = False
    can_requeue: ClassVar[bool] = False

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.environ = environ

    def is_around(self) -> bool:
        """Tell whether this process runs under it."""
        return False

    # What is my allocation?

    def batch_job(self) -> BatchJob | None:
        """Name the job that this process is part of. Only a batch system has one, and only then is `hosts` asked."""
        return None

    def hosts(self) -> list[Host] | None:
        """List the nodes that this one launcher is to use, or return None if it is to stay on this machine."""
        return None

    def copies(self, job: Job) -> Copies | None:
        """Describe the copies of launch that it has started, or return None if it has started only this one."""
        return None

    def count_copies(self) -> int:
        """Return how many times it has started this command, without contacting anybody."""
        return 1

    def own_slots(self) -> int | None:
        """Return the number of ranks that it asks for on this node, if it names one."""
        return None

    def own_numbers(self) -> list[int]:
        """List the numbers that it has given this copy. A script's arguments may differ by them between nodes."""
        return []

    def default_options(self) -> dict[str, object]:
        """Return the options that it sets, by their names in `Job`. Those that the user gives outrank them."""
        return {}

    def complete_plan(self, job: Job, plan: Plan) -> Plan:
        """Add what it knows to a plan that was made from its `hosts` or its `copies`."""
        return plan

    def warnings(self, job: Job, plan: Plan) -> Iterable[str]:
        """Say where the job may not do what its user meant."""
        return ()

    # How are its hosts reached?

    def remote_shell(self, job: Job) -> RemoteShell | None:
        """Return its own way to run a command on one of the job's hosts, in place of ssh."""
        return None

    def connector(self, job: Job, plan: Plan, loop: Loop) -> Connector | None:
        """Return its own way to reach all of the job's hosts at once."""
        return None

    # How does the job end?

    def ending_handler(
        self, job: Job, machine: Machine, connector: Connector, loop: Loop, warn: Callable[[str], object]
    ) -> EndingHandler:
        return EndingHandler(machine)

    # From another terminal

    def find(self, job_id: str) -> list[QueuedJob] | None:
        """List a job, or the tasks of an array. Return [] if the scheduler has forgotten them, None if it is silent."""
        return None

    def cancel(self, job_id: str, only_if_waiting: bool = False) -> None:
        raise LaunchError(f"launch cannot cancel a job of {self.name}. Cancel {job_id} with its own command.")

    def shell_into(self, job_id: str) -> RemoteShell | None:
        """Return its own way to run a command inside a running job, in place of ssh."""
        return None
