"""What Kubeflow tells each pod of a job, under the names that torchrun reads."""

from __future__ import annotations

import os
from collections.abc import Mapping

from ..config import parsers
from ..config.variables import in_a_rank, in_kubernetes, parsed
from ..errors import LaunchError
from ..node.wire.records import Record


class Pod(Record):
    nnodes: tuple[int, int]
    node_rank: int | None  # an elastic job's pods have no numbers
    address: str | None
    port: int | None


def _endpoint(text: str) -> tuple[str, int]:
    host, port = parsers.endpoint(text)
    return parsers.address(host), parsers.integer(1, 65535)(port or parsers.C10D_PORT)


def slots(environ: Mapping[str, str]) -> int | None:
    """Return the pod's number of ranks. `auto`, which Kubeflow sets unasked, leaves that to the GPUs."""
    asked = None if in_a_rank(environ) else parsed(environ, parsers.slots, "PET_NPROC_PER_NODE")
    return asked if isinstance(asked, int) else len(os.sched_getaffinity(0)) if asked == "cpu" else None


def find(environ: Mapping[str, str]) -> Pod | None:
    if in_a_rank(environ):
        return None
    # Elsewhere, these two are as likely to be left over in a shell.
    plain = in_kubernetes(environ) and all(map(environ.get, ("RANK", "MASTER_ADDR")))
    nnodes = parsed(environ, parsers.node_range, "PET_NNODES", *(["WORLD_SIZE"] if plain else []))
    if not nnodes:
        return None
    node_rank = parsed(environ, parsers.integer(0), "PET_NODE_RANK", *(["RANK"] if plain else []))
    address = parsed(environ, parsers.address, "PET_MASTER_ADDR", "MASTER_ADDR")
    port = parsed(environ, parsers.integer(1, 65535), "PET_MASTER_PORT", "MASTER_PORT")
    if nnodes[1] == 1 or (address and node_rank is not None):
        return Pod(nnodes, node_rank, address, port)
    if not (endpoint := parsed(environ, _endpoint, "PET_RDZV_ENDPOINT")):
        raise LaunchError(
            f"PET_NNODES asks for {environ['PET_NNODES']} nodes, and nothing says how they meet."
            " Pass --node-rank and --master-addr, or set PET_RDZV_ENDPOINT."
        )
    if (backend := environ.get("PET_RDZV_BACKEND") or "c10d") not in ("c10d", "static"):
        raise LaunchError(f"PET_RDZV_BACKEND is {backend}, which launch cannot use. Set the job's rdzvBackend to c10d.")
    return Pod(nnodes, node_rank if backend == "static" else None, *endpoint)
