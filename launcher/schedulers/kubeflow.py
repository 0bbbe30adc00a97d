"""Kubeflow's PyTorchJob and TrainJob, which start a copy of launch in every pod.

They describe the job in the variables that torchrun reads: PET_ and the name of one of its flags. The first version
of the operator also sets RANK, WORLD_SIZE and MASTER_ADDR, which count nodes here.
"""

from __future__ import annotations

import os

from ..config import parsers
from ..config.job import Job
from ..config.variables import in_a_rank, in_kubernetes, parsed
from ..errors import LaunchError
from .base import Copies, Scheduler


def _endpoint(text: str) -> tuple[str, int]:
    host, port = parsers.endpoint(text)
    return parsers.address(host), parsers.integer(1, 65535)(port or parsers.C10D_PORT)


class Kubeflow(Scheduler):
    """A pod of a Kubeflow job, or any process that has been given torchrun's PET_ variables."""

    name = "Kubeflow"

    def is_around(self) -> bool:
        has_its_variables = self._has_plain_variables or any(name.startswith("PET_") for name in self.environ)
        return has_its_variables and not in_a_rank(self.environ)

    @property
    def _has_plain_variables(self) -> bool:
        """Whether RANK and MASTER_ADDR are set in a pod. Outside Kubernetes they may be left over in a shell."""
        return in_kubernetes(self.environ) and all(map(self.environ.get, ("RANK", "MASTER_ADDR")))

    def own_slots(self) -> int | None:
        """Read PET_NPROC_PER_NODE. Its value `auto`, which Kubeflow sets unasked, gives None: one rank for each GPU."""
        asked = parsed(self.environ, parsers.slots, "PET_NPROC_PER_NODE")
        return asked if isinstance(asked, int) else len(os.sched_getaffinity(0)) if asked == "cpu" else None

    def default_options(self) -> dict[str, object]:
        restarts = parsed(self.environ, parsers.integer(0), "PET_MAX_RESTARTS")
        return {} if restarts is None else {"max_restarts": restarts}

    def copies(self, job: Job) -> Copies | None:
        environ, plain = self.environ, self._has_plain_variables
        nnodes = parsed(environ, parsers.node_range, "PET_NNODES", *(["WORLD_SIZE"] if plain else []))
        if not nnodes:
            return None
        node_rank = parsed(environ, parsers.integer(0), "PET_NODE_RANK", *(["RANK"] if plain else []))
        address = parsed(environ, parsers.address, "PET_MASTER_ADDR", "MASTER_ADDR")
        port = parsed(environ, parsers.integer(1, 65535), "PET_MASTER_PORT", "MASTER_PORT")
        if nnodes[1] == 1 or (address and node_rank is not None):
            return Copies(nnodes, node_rank, address, port)
        if not (endpoint := parsed(environ, _endpoint, "PET_RDZV_ENDPOINT")):
            raise LaunchError(
                f"PET_NNODES asks for {environ['PET_NNODES']} nodes, and nothing says how they meet."
                " Pass --node-rank and --master-addr, or set PET_RDZV_ENDPOINT."
            )
        if (backend := environ.get("PET_RDZV_BACKEND") or "c10d") not in ("c10d", "static"):
            raise LaunchError(
                f"PET_RDZV_BACKEND is {backend}, which launch cannot use. Set the job's rdzvBackend to c10d."
            )
        return Copies(nnodes, node_rank if backend == "static" else None, *endpoint)
