"""What `launch sbatch` asks Slurm for: its own options, and the options of sbatch that they become.

`BATCH_OPTIONS` are the flags that `launch sbatch` has on top of launch's usual ones. `directives` turns those, and the
job's hosts, size and --requeue, into sbatch's options, which `batch.py` puts in the script.
"""

from __future__ import annotations

import math
import os
import re
from typing import Any, NamedTuple

from ...config import parsers as v
from ...config.hosts import hostfile
from ...config.hosts.hostfile import Host
from ...config.job import BATCH, FlagValues, Job, Option, flag, parse_option
from ...config.plan import chosen_hosts, plan_for
from ...errors import LaunchError
from ...text.words import signal_name
from .job_state import seconds_in


class Directive(NamedTuple):
    """One of sbatch's options."""

    flag: str
    value: str | None = None

    @property
    def words(self) -> list[str]:
        if self.value is None:
            return [self.flag]
        return [f"{self.flag}={self.value}"] if self.flag.startswith("--") else [self.flag, self.value]

    @property
    def line(self) -> str:
        """Its #SBATCH line. sbatch reads these itself: it knows quotes and backslashes, and expands nothing."""
        text = self.value
        if text is not None and not re.fullmatch(r"[\w@%+=:,./\[\]-]+", text):
            text = '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'
        return " ".join(["#SBATCH", *self._replace(value=text).words])


def _word(value: Any) -> str:
    if re.search(r"[\x00-\x1f]", v.text(value)):
        raise ValueError("text on one line")
    return v.text(value)


def _time(value: Any) -> str:
    """Parse a time for Slurm. It may have one of Slurm's forms, in which a bare number is minutes, or one of ours."""
    # Slurm's forms include 90, 1:30:00 and 1-12:00:00.
    if re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}|infinite|unlimited", str(value), re.I):
        return str(value)
    try:
        seconds = math.ceil(v.timeout(value))
    except ValueError:
        raise ValueError("a time such as 30m, 2h or 1-12:00:00") from None
    return f"{seconds // 3600}:{seconds // 60 % 60:02}:{seconds % 60:02}"


def _memory(value: Any) -> str:
    return str(value) if re.fullmatch(r"\d+[KMGT]?", str(value)) else f"{math.ceil(v.size(value) / (1 << 20))}M"


def _nodes(value: Any) -> tuple[int, int]:
    return v.node_range(str(value).replace("-", ":"))


def _as_sbatch(metavar: str, help: str, *aliases: str) -> Option:
    """Define an option that goes to sbatch as it was typed. Without a `metavar` it is a switch."""
    return Option(BATCH, metavar, _word if metavar else v.switch, help, aliases)


BATCH_OPTIONS = {
    "nodes": Option(BATCH, "N|MIN-MAX", _nodes, "As --nnodes.", ("-N",)),
    "gpus_per_node": _as_sbatch("[TYPE:]N", "GPUs on each node; each gets a rank."),
    "gpus": _as_sbatch("[TYPE:]N", "GPUs in the whole job.", "-G"),
    "gres": _as_sbatch("LIST", "Resources on each node, such as gpu:a100:8."),
    "cpus_per_task": Option(
        BATCH, "N", v.integer(1), "CPUs on each node: there is one task for all of its ranks.", ("-c",)
    ),
    "cpus_per_gpu": Option(BATCH, "N", v.integer(1), "CPUs for each GPU."),
    "mem": Option(BATCH, "SIZE", _memory, "Memory on each node."),
    "mem_per_cpu": Option(BATCH, "SIZE", _memory, "Memory for each CPU."),
    "mem_per_gpu": Option(BATCH, "SIZE", _memory, "Memory for each GPU."),
    "exclusive": _as_sbatch("", "Share no node with another job."),
    "time": Option(BATCH, "TIME", _time, "The time limit: 2h, or any of Slurm's forms.", ("-t",)),
    "time_min": Option(BATCH, "TIME", _time, "The least time that is worth starting for."),
    "partition": _as_sbatch("NAME", "The partition.", "-p"),
    "account": _as_sbatch("NAME", "The account to charge.", "-A"),
    "qos": _as_sbatch("NAME", "The quality of service.", "-q"),
    "reservation": _as_sbatch("NAME", "The reservation to run in."),
    "constraint": _as_sbatch("FEATURES", "What the nodes must have.", "-C"),
    "nodelist": _as_sbatch("NODES", "The nodes to run on.", "-w"),
    "array": _as_sbatch("INDEXES", "Submit an array, such as 0-9%2.", "-a"),
    "dependency": _as_sbatch("JOBS", "Start after other jobs, as in afterok:1234.", "-d"),
    "begin": _as_sbatch("TIME", "Start no sooner than this.", "-b"),
    "hold": _as_sbatch("", "Wait for scontrol release."),
    "job_name": _as_sbatch("NAME", "Default: --name, else the script's name.", "-J"),
    "comment": _as_sbatch("TEXT", "A comment on the job."),
    "output": _as_sbatch("FILE", "The job's log. Default: slurm-%j.out.", "-o"),
    "error": _as_sbatch("FILE", "Another file for stderr.", "-e"),
    "mail_type": _as_sbatch("EVENTS", "When to send mail, as in END,FAIL."),
    "mail_user": _as_sbatch("ADDRESS", "Where to send it."),
    "sbatch_option": Option(
        BATCH, "OPTION", v.several(_word), "Any other, as in --nice=100. May be repeated.", repeats=True,
        takes_flags=True,
    ),
    "parsable": _as_sbatch("", "Print only the job's id on stdout."),
    "wait": _as_sbatch("", "Follow the job, and exit with its status.", "-W"),
}  # fmt: skip
_TASK_FLAGS = ("--ntasks", "-n", "--ntasks-per-node", "--tasks-per-node", "--ntasks-per-gpu", "--gpus-per-task")


def advice_for(unknown_flag: str, suggestion: str) -> str:
    """Say what to write in place of a flag that `launch sbatch` does not have."""
    if unknown_flag.replace("_", "-") in _TASK_FLAGS or re.fullmatch(r"-n\d+", unknown_flag):
        return "launch starts the ranks, one for each GPU of --gpus-per-node. For another number, use --nproc-per-node."
    return f"{suggestion} If it is sbatch's, write --sbatch-option={unknown_flag}[=VALUE].".lstrip()


def node_range(job: Job, given: FlagValues) -> tuple[int, int] | None:
    """Return the least and the most nodes that --nodes or --nnodes asks for, if either is given."""
    if "nodes" not in given:
        return job.nnodes
    asked = parse_option("nodes", _nodes, given["nodes"])
    if job.nnodes not in (None, asked):
        raise LaunchError(
            "--nodes and --nnodes mean the same here, and they differ. Drop one of them.", options=("nodes", "nnodes")
        )
    return asked


def overruled_variables(found: list[Directive]) -> list[str]:
    """List the SBATCH_ variables to unset, since sbatch would add their GPUs to those that the directives ask for."""
    if not any(
        each.flag.startswith("--gpus") or (each.flag == "--gres" and "gpu" in (each.value or "")) for each in found
    ):
        return []
    gres = ["SBATCH_GRES"] if os.environ.get("SBATCH_GRES", "").startswith("gpu") else []
    return [*gres, "SBATCH_GPUS", "SBATCH_GPUS_PER_NODE", "SBATCH_GPUS_PER_TASK"]


def waits_for_another(found: list[Directive]) -> bool:
    return any(each.flag == "-d" or each.flag.startswith("--dep") for each in found)


def default_name(job: Job) -> Directive:
    return Directive("--job-name", re.sub(r"[^\w.-]", "_", job.name or os.path.basename(job.title).removesuffix(".py")))


def directives(job: Job, given: FlagValues) -> list[Directive]:
    """Return sbatch's options for a job. `given` has the values of `BATCH_OPTIONS`, as they were typed."""
    own = {name: parse_option(name, BATCH_OPTIONS[name].parse, given[name]) for name in BATCH_OPTIONS if name in given}
    if job.requeue and 0 < seconds_in(str(own.get("time", ""))) <= job.requeue_before:
        raise LaunchError(
            "the warning would come as soon as the job starts. Raise --time, or lower --requeue-before.",
            options=("time", "requeue", "requeue_before"),
        )
    extra: Any = own.pop("sbatch_option", ())
    placement = _placement(job, given)
    # With a range of nodes, Slurm 22.05 would take --ntasks-per-node to mean the fewest.
    one_task = {"ntasks_per_node": 1} if isinstance(placement.get("nodes"), int) else {}
    settings = {**one_task, **own, **placement}
    found = [
        Directive(flag(name), None if value is True else str(value))
        for name, value in settings.items()
        if name not in ("wait", "parsable")
    ]
    if job.requeue:
        # As in B:USR1@120. With "B:", only the batch script's own process gets the signal, and that is the launcher.
        warning = f"B:{signal_name(job.requeue_signal)[3:]}@{math.ceil(job.requeue_before)}"
        found += [Directive("--requeue"), Directive("--signal", warning), Directive("--open-mode", "append")]
    found += map(_extra_directive, extra)
    return found


def listed_hosts(job: Job) -> list[Host]:
    """List the hosts of --hosts, which become the job's node list."""
    assert job.hosts is not None
    hosts = plan_for(job, chosen_hosts(job, hostfile.load(job.hosts))).hosts
    if any(host.devices or host.without for host in hosts):
        raise LaunchError(
            "Slurm picks the GPUs, so with --hosts, --include and --exclude can name only whole hosts here."
            " For fewer ranks, use --nproc-per-node."
        )
    if len({host.slots for host in hosts}) > 1:
        raise LaunchError("Slurm gives every node the same share. Use even slots in --hosts, or --nproc-per-node.")
    return hosts


def _placement(job: Job, given: FlagValues) -> dict[str, object]:
    """Return sbatch's --nodes, --nodelist and --exclude, as far as launch's own options imply them."""
    if job.hosts is not None:
        if "nodelist" in given:
            raise LaunchError(
                "--hosts and --nodelist both name the nodes. Drop one of them.", options=("hosts", "nodelist")
            )
        hosts = listed_hosts(job)
        return {"nodes": len(hosts), "nodelist": ",".join(host.name for host in hosts)}
    found: dict[str, object] = {}
    if job.include and "nodelist" not in given:
        found["nodelist"] = ",".join(part.partition(":")[0] for part in job.include.split("@"))
    is_implied = found or given.keys() & {"nodelist", "gpus"} or "SBATCH_GPUS" in os.environ
    if job.nnodes or not is_implied:
        low, high = job.nnodes or (1, 1)
        found["nodes"] = low if low == high else f"{low}-{high}"
    if job.exclude and ":" not in job.exclude:
        found["exclude"] = job.exclude.replace("@", ",")
    return found


def _extra_directive(option: str) -> Directive:
    """Parse one value of --sbatch-option."""
    match = re.fullmatch(r"(--?)?([A-Za-z][\w-]*)(?:[= ](.*))?", option)
    if not match:
        raise LaunchError(f"--sbatch-option {option!r}: expected one of sbatch's options, as in --nice=100.")
    return Directive((match[1] or "--") + match[2], match[3])
