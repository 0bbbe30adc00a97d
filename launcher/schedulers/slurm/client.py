"""Asking Slurm's controller what its variables do not say."""

from __future__ import annotations

import functools
import os
import re
import subprocess

from ...node.wire.records import Record
from ...text import ranges


class Grant(Record):
    """A job's GPUs, by node. Where they were asked for `by_task` or for the whole job, a step shares them out too."""

    gpus: dict[str, int]
    by_task: bool


def scontrol(*words: str, timeout: float = 3) -> tuple[bool, str]:
    """Return whether it succeeded, and what it printed, with dates as seconds since 1970."""
    for _ in range(3):  # the signal that ends a job reaches every process in it, this one included
        try:
            done = subprocess.run(
                ["scontrol", *words], stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace",
                timeout=timeout, start_new_session=True, env={**os.environ, "SLURM_TIME_FORMAT": "%s"},
            )  # fmt: skip
        except (OSError, subprocess.TimeoutExpired) as error:
            return False, str(error)
        if done.returncode >= 0:
            break
    return done.returncode == 0, done.stdout + done.stderr


@functools.cache
def _configuration() -> str:
    return scontrol("show", "config", timeout=20)[1]


def kill_wait() -> int | None:
    """Return the seconds from Slurm's SIGTERM to its SIGKILL."""
    found = re.search(r"^KillWait\s*= (\d+)", _configuration(), re.M)
    return int(found[1]) if found else None


def srun_ports() -> range:
    """Return the ports that a site with a firewall has opened for srun."""
    found = re.search(r"^SrunPortRange\s*= ([1-9]\d*)-(\d+)", _configuration(), re.M)
    return range(int(found[1]), int(found[2]) + 1) if found else range(0)


def release() -> tuple[int, ...]:
    """Return the controller's, as in (24, 11); () if it does not answer."""
    found = re.search(r"^SLURM_VERSION\s*= (\d+)\.(\d+)", _configuration(), re.M)
    return tuple(map(int, found.groups())) if found else ()


def pre_empts_by_requeueing(partition: str, qos: str) -> bool:
    """A job's PreemptMode is its partition's or its QOS's, as the site chose. A QOS's OFF stands for the site's."""
    if re.search(r"^PreemptType\s*= preempt/qos", _configuration(), re.M):
        shown = scontrol("show", "assoc_mgr", "flags=qos", f"qos={qos}")[1]
        if "PreemptMode=OFF" in shown:
            shown = _configuration()
    else:
        shown = scontrol("--all", "show", "partition", partition)[1]
    return bool(re.search(r"\bPreemptMode\s*= ?\S*REQUEUE", shown))


def times(job_id: str) -> tuple[int, int] | None:
    """Return the seconds that a job has run, and its limit, if it has one."""
    shown = scontrol("show", "job", job_id, timeout=30)[1]
    found = re.search(r"^ +RunTime=([\d:-]+) TimeLimit=([\d:-]+) ", shown, re.M)
    return (seconds_in(found[1]), seconds_in(found[2])) if found else None


def seconds_in(time: str) -> int:
    """Read a time as Slurm does; 0 for none."""
    days, dash, rest = time.rpartition("-")
    parts = [int(part) for part in rest.split(":") if part.isdigit()]
    units = (3600, 60, 1) if dash or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def grant(job_id: str) -> Grant | None:
    """Return None if Slurm does not answer."""
    answered, shown = scontrol("--details", "show", "job", job_id, timeout=30)
    return read_grant(shown) if answered else None


def read_grant(shown: str) -> Grant:
    gpus: dict[str, int] = {}
    for listed, resources in re.findall(r"^ +Nodes=(\S+) .* GRES=(.*)", shown, re.M):
        count = sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:(,]+)?:(\d+)(?:\(|,|$)", resources)))
        gpus.update(dict.fromkeys(ranges.expand(listed), count))
    return Grant(gpus, bool(re.search(r"^ +TresPer(Task|Job)=.*gpu", shown, re.M)))
