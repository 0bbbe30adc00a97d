"""What an agent is told once, at its start: all that it may ever run."""

from __future__ import annotations

import os
import sys

from ..config import variables
from ..config.hosts.hostfile import Host
from ..config.job import Job
from ..config.plan import Plan
from ..node.wire.channel import Channel
from ..node.wire.frames import PAYLOAD, PREPARE, Message

_PIECE = 1 << 20


def beat_period(job: Job) -> float:
    return max(min(1.0, job.node_timeout / 10, (job.hang_timeout or 60) / 8), 0.02)


def window(plan: Plan) -> int:
    """Return how much output a node may have in flight. The sum bounds the controller's memory."""
    return max(min((64 << 20) // plan.size, 2 << 20), 32 << 10)


class Briefing:
    def __init__(self, job: Job, plan: Plan) -> None:
        self._job = job
        self._payloads: dict[int, bytes] = {}
        words = job.prepare
        if callable(job.target) or callable(words):
            from . import functions

            if callable(job.target):
                self._payloads[0] = functions.pack(job.target, job.args)
            if callable(words):
                self._payloads[PREPARE] = functions.pack(words, ())
                words = ("function", functions.identity(words))
        dialect = job.dialect
        self._forwarded = variables.forwarded(os.environ)
        self._common: Message = {
            "type": "spec", "cwd": job.cwd, "mode": job.mode, "setup": job.setup,
            "python": job.interpreter, "python_given": bool(job.python),
            "target": job.target if isinstance(job.target, str) else "",
            "args": [] if callable(job.target) else job.args,
            "env": job.settings, "preload": job.preload if job.target is not None else (),
            "prepare": (words or job.prepare_dir) and {
                "words": words or (), "dir": job.prepare_dir, "inputs": job.prepare_input, "force": job.prepare_force,
            },
            "pickled_by": "{}.{}".format(*sys.version_info) if self._payloads else "",
            "read_versions": len(plan.hosts) > 1 or bool(self._payloads) or job.target is None,
            "payload_bytes": sum(map(len, self._payloads.values())),
            "distributed": len(plan.hosts) > 1, "scheduled": plan.scheduled, "debug_rank": job.debug_rank,
            "grace": job.grace, "node_timeout": job.node_timeout, "beat": beat_period(job), "window": window(plan),
            "local_rank_arg": job.local_rank_arg, "bind": job.bind, "bind_cores": dialect.bind_cores,
            "rdzv_id": dialect.rdzv_id, "role": dialect.role, "limit_threads": dialect.limit_threads,
            "pin_devices": dialect.pin_devices, "cwd_on_path": dialect.cwd_on_path,
            "fill_local_rank": dialect.fill_local_rank, "virtual_local_rank": dialect.virtual_local_rank,
        }  # fmt: skip

    def send(self, channel: Channel, host: Host, missing: dict[str, str] | None) -> None:
        """`missing` is what an agent that inherits our environment lacks of it, and None for one that does not."""
        own = {"slots": self._job.nproc_per_node or host.slots, "devices": host.devices, "without": host.without}
        forward = self._forwarded if missing is None else missing
        channel.send({**self._common, **own, "forward": forward, "inherits": missing is not None})
        for rank, payload in self._payloads.items():
            for start in range(0, len(payload), _PIECE):
                channel.send_frame(PAYLOAD, rank, memoryview(payload)[start : start + _PIECE])
