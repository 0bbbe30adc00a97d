"""How an agent connects to its controller over TCP, where its stdin and stdout cannot be the link.

That is so under srun, and in a detached job, whose controller (the *lead*) runs on the first host after the user's
login has ended. The job's token proves to each side who the other is.
"""

from __future__ import annotations

import os
import sys

from ..wire.frames import ProtocolError
from ..wire.handshake import Address, Connection, Introduction, WrongJob, dial
from ..wire.records import Word, loads
from ..wire.to_agent import Rejoin


def dial_back() -> Connection:
    """Connect to the launcher that ran srun, or exit. Try srun's own address first, then the launcher's name."""
    address, problems = loads(Address, os.environ["LAUNCH_DIAL"]), []
    # `Word` marks a string as safe in a path or a variable.
    introduction = Introduction(Word(os.environ.get("SLURMD_NODENAME", "")))
    for host in filter(None, (os.environ.get("SLURM_LAUNCH_NODE_IPADDR"), address.host)):
        outcome = _dial(host, address.port, address.token, introduction)
        if isinstance(outcome, Connection):
            return outcome
        problems.append(f"{host}: {outcome}")
    print(f"launch-agent: cannot reach the launcher on port {address.port} ({'; '.join(problems)})", file=sys.stderr)
    os._exit(1)


def dial_the_lead(order: Rejoin) -> Connection | str:
    """Return an encrypted connection to the lead, or why there is none."""
    try:
        from ..wire.tunnel import Tunnel  # here, since a node's Python may lack ssl
    except ImportError:
        return "its Python has no ssl module, and the job's output is not sent in the clear"
    outcome = _dial(order.address, order.port, order.token, Introduction(Word(""), order.index))
    if isinstance(outcome, str):
        return outcome
    try:
        return outcome._replace(tunnel=Tunnel.to_the_holder_of(order.certificate, outcome.socket))
    except OSError as error:
        outcome.socket.close()
        return str(error)


def _dial(host: str, port: int, token: str, introduction: Introduction, tries: int = 10) -> Connection | str:
    """Return the connection, or why there is none.

    A listener that many agents call at once may reset some connections, so a reset is retried.
    """
    try:
        return dial(host, port, token, introduction)
    except (OSError, WrongJob, ProtocolError) as error:
        is_crowded = isinstance(error, (ConnectionResetError, BrokenPipeError))
        return _dial(host, port, token, introduction, tries - 1) if is_crowded and tries > 1 else str(error)
