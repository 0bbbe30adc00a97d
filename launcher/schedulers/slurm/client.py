"""Asking Slurm's controller about jobs and settings, and telling it to requeue or cancel one.

Every function here runs scontrol or scancel and blocks until that answers, so none may be called on a running job's
loop. The whole site shares the controller, so the settings are asked for only once.
"""

from __future__ import annotations

import os
import re
import subprocess

from ...errors import LaunchError
from . import job_state
from .job_state import JobState

_settings: dict[str, str] = {}


def _scontrol(*words: str, timeout: float) -> tuple[bool, str]:
    """Run scontrol. Return whether it succeeded, and what it printed, with dates as seconds since 1970."""
    for _ in range(3):  # try again if scontrol was killed: the signal that ends a job reaches every process in it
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


def show_jobs(job_id: str, timeout: float = 30) -> list[JobState] | None:
    """List a job, or its tasks or components. Return [] if Slurm has forgotten it, and None if Slurm is silent."""
    answered, shown = _scontrol("--details", "show", "job", job_id, timeout=timeout)
    if not answered:
        return [] if "Invalid job id" in shown else None
    return job_state.parse(shown) or None


def settings(timeout: float = 20) -> dict[str, str]:
    """Return the settings of slurm.conf(5) by name, or none while the controller does not answer."""
    if not _settings:
        _settings.update(re.findall(r"(?m)^(\w+) *= (.*)", _scontrol("show", "config", timeout=timeout)[1]))
    return _settings


def kill_wait(timeout: float) -> int:
    """Return the seconds from Slurm's SIGTERM to its SIGKILL."""
    found = re.match(r"\d+", settings(timeout).get("KillWait", ""))
    return int(found[0]) if found else 30  # its default


def srun_ports() -> range:
    """Return the ports that a site with a firewall has opened for srun."""
    found = re.match(r"([1-9]\d*)-(\d+)", settings().get("SrunPortRange", ""))
    return range(int(found[1]), int(found[2]) + 1) if found else range(0)


def requeues_at_exit(job: JobState, timeout: float) -> bool:
    """Tell whether Slurm will requeue this job by itself if it ends now, within a pre-emption's grace time.

    Slurm does so from 24.05 on, if the PreemptMode is REQUEUE. The site's PreemptType says whether the partition's mode
    counts or the QOS's. A QOS whose mode is OFF has the site's mode.
    """
    if not (job.in_grace_time and job.may_be_requeued and job.is_a_batch_job):
        return False
    site = settings(timeout)
    if [int(number) for number in re.findall(r"\d+", site.get("SLURM_VERSION", ""))] < [24, 5]:
        return False
    is_by_qos = site.get("PreemptType") == "preempt/qos"
    about = ("assoc_mgr", "flags=qos", f"qos={job.qos}") if is_by_qos else ("partition", job.partition)
    modes = re.findall(r"\bPreemptMode=(\S*)", _scontrol("--all", "show", *about, timeout=timeout)[1])
    return any("REQUEUE" in (site.get("PreemptMode", "") if is_by_qos and mode == "OFF" else mode) for mode in modes)


def requeue(job_id: str) -> str:
    """Put a running job back in the queue, which kills it. Return what went wrong, or nothing."""
    done, said = _scontrol("requeue", job_id, timeout=30)
    return "" if done else said.strip() or "scontrol failed"


def forbid_requeueing(job_id: str) -> str:
    """Tell Slurm never to requeue a job. Return what went wrong, or nothing."""
    done, said = _scontrol("update", f"JobId={job_id}", "Requeue=0", timeout=3)
    return "" if done else said.strip() or "scontrol failed"


def cancel(job_id: str, only_if_waiting: bool) -> None:
    options = ["--state=PENDING"] if only_if_waiting else []
    try:
        done = subprocess.run(["scancel", "--quiet", *options, "--", job_id], capture_output=True, text=True)
    except OSError as error:
        raise LaunchError(f"cannot run scancel: {error.strerror}. Use a Slurm login node.") from None
    if done.returncode and done.stderr.strip():  # with --quiet, it fails in silence for a job that has just ended
        raise LaunchError(f"scancel {job_id} failed: {done.stderr.strip()}")
