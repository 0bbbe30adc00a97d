"""Translates deepspeed's command line into launch's options, for `launch deepspeed`.

It takes every flag of deepspeed 0.20, and reads the variables in `.deepspeed_env`. deepspeed behaves differently once
it has to reach other hosts, by pdsh or another back end. Such a job is called "spread" here, and those differences are
kept. A flag that means nothing under launch is accepted, and the user gets a note that says so.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Iterator, Mapping

from ... import schedulers
from ...config import parsers as v
from ...config import variables
from ...config.dialect import Dialect
from ...config.hosts import hostfile, selection
from ...config.job import FlagValues, Option, Unchecked, parse_option
from ...errors import LaunchError
from ...node.wire.spec import Setting

DEFAULT_HOSTFILE = "/job/hostfile"
_UNSET = ("", "-1", "None")  # the values by which deepspeed means that a flag is not set
_SAME_AS_OURS = ("include", "exclude", "master_addr", "master_port", "module", "no_python")


def _flag(metavar: str, help: str, *aliases: str, only_once: bool = False, takes_flags: bool = False) -> Option:
    return Option("deepspeed", metavar, str, help, aliases, only_once=only_once, takes_flags=takes_flags)


FLAGS = {
    "hostfile": _flag("FILE", f"Default: {DEFAULT_HOSTFILE} if it exists, else this machine.", "-H", only_once=True),
    "include": _flag("HOSTS", "Use only these hosts or slots.", "-i", only_once=True),
    "exclude": _flag("HOSTS", "Leave these out.", "-e", only_once=True),
    "num_nodes": _flag("N", "Use the first N hosts."),
    "num_gpus": _flag("N", "Ranks on each host.", "--num_accelerators"),
    "master_port": _flag("PORT", "Default: a free one."),
    "master_addr": _flag("HOST", "Default: an address that all hosts reach."),
    "node_rank": _flag("N", "This node's number, with --no_ssh."),
    "launcher": _flag("NAME", "slurm uses the allocation; every other means SSH."),
    "launcher_args": _flag("ARGS", "Refused: use --ssh-option.", takes_flags=True),
    "module": _flag("", "SCRIPT is a module."),
    "no_python": _flag("", "SCRIPT is a program."),
    "no_local_rank": _flag("", "Do not pass --local_rank=N."),
    "no_ssh": _flag("", "This command runs on every node."),
    "no_ssh_check": _flag("", "No effect: connecting is the check."),
    "force_multi": _flag("", "Use SSH even for this machine."),
    "save_pid": _flag("", "Write /tmp/PID.deepspeed while the job runs."),
    "enable_each_rank_log": _flag("DIR", "Send each rank's output to a file there only."),
    "autotuning": _flag("MODE", "Refused: run the search with deepspeed itself."),
    "bind_cores_to_rank": _flag("", "Give each rank an equal share of the cores."),
    "bind_core_list": _flag("CORES", "The cores to share out, as in 1,3-5."),
    "ssh_port": _flag("PORT", "For hosts with no port= of their own."),
    "venv_script": _flag("FILE", "Sourced on each host first."),
    "log_level": _flag("LEVEL", "warning and above mean --quiet."),
    "quiet": _flag("", "As launch's --quiet.", "-q"),
}


def translate(typed: FlagValues, own: FlagValues, environ: Mapping[str, str]) -> tuple[Unchecked, Dialect]:
    """Return launch's options, and the `Dialect` for what no option expresses.

    `typed` has deepspeed's flags on the command line, and `own` has launch's own options on it, which win.
    """
    given = {name: str(value) for name, value in typed.items() if value not in _UNSET}
    if "autotuning" in given:
        raise LaunchError("--autotuning is not supported. Run the search with deepspeed, then launch the best config.")
    if "launcher_args" in given:
        raise LaunchError("--launcher_args is for pdsh or mpirun, which launch does not use. Use --ssh-option.")
    backends = v.choice("pdsh", "openmpi", "mpich", "impi", "mvapich", "slurm")
    backend = parse_option("launcher", backends, given.get("launcher", "pdsh"))
    level = parse_option(
        "log_level", v.choice("debug", "info", "warning", "error", "critical"), given.get("log_level", "info")
    )
    uses_allocation = backend == schedulers.batch_system(environ).name.lower()  # --launcher names the batch system
    hosts = given.get("hostfile", DEFAULT_HOSTFILE if os.path.isfile(DEFAULT_HOSTFILE) else None)
    if hosts == os.devnull or typed.get("hostfile") in _UNSET:
        hosts = None
    is_spread = (uses_allocation and not hosts) or _is_spread(hosts, given)
    by_pdsh = is_spread and backend == "pdsh"
    # For each flag, the reason why it has no effect. An empty reason means that it has one here.
    why_no_effect = {
        "no_ssh_check": "connecting is the check",
        "launcher": "" if uses_allocation else "launch reaches the hosts itself, and ranks get RANK and LOCAL_RANK",
        "node_rank": "" if given.get("no_ssh") else "it needs --no_ssh",
        "bind_core_list": "" if given.get("bind_cores_to_rank") else "it needs --bind_cores_to_rank",
        "log_level": "launch has no more to say" if level == "debug" else "",
    }
    if given.get("no_ssh") and "node_rank" not in given:
        raise LaunchError("--no_ssh needs --node_rank: this node's place in the hostfile, from 0.")
    setup = [f". {shlex.quote(os.path.abspath(given['venv_script']))}"] if "venv_script" in given else []
    if "setup" in own:
        setup.append(str(own["setup"]))
    own_ssh_options = listed if isinstance(listed := own.get("ssh_option"), list) else []
    notes = [f"--{name} has no effect: {why}" for name, why in why_no_effect.items() if why and name in given]
    if environ.get("DS_ACCELERATOR", "cuda") != "cuda" and not (hosts or "num_gpus" in given or "include" in given):
        notes.append("DS_ACCELERATOR does not set the number of ranks: launch counts only GPUs. Give --num_gpus")
    if by_pdsh and environ.get("DSHPATH"):
        notes.append("DSHPATH has no effect: the hosts get your PATH")
    settings = _from_files(environ, is_spread or _names_several_hosts(own), notes)
    options: Unchecked = {
        "hosts": hosts,
        **{name: typed[name] for name in _SAME_AS_OURS if name in given},
        "nnodes": given.get("num_nodes"),
        "nproc_per_node": given.get("num_gpus"),
        "node_rank": given.get("node_rank") if given.get("no_ssh") else None,
        "local_rank_arg": not given.get("no_local_rank") and (by_pdsh or not is_spread),
        "transport": "ssh" if given.get("force_multi") else None,
        "log_dir": given.get("enable_each_rank_log"),
        "bind": "cores" if given.get("bind_cores_to_rank") else None,
        "quiet": bool(given.get("quiet")) or level not in ("debug", "info"),
        **own,
        "ssh_option": [*own_ssh_options, *(_pdsh_options(environ) if by_pdsh else ())] or None,
        "setup": " && ".join(filter(None, setup)) or None,
    }
    cores = given.get("bind_core_list")
    dialect = Dialect(
        spares=False,
        allocation=uses_allocation,
        hostfile_in_allocation=True,
        frees_port=True,
        by_pdsh=by_pdsh,
        not_forwarded=("NCCL_IB_HCA", "UCX_NET_DEVICES") if "AISC_JOB_NAME" in environ else (),
        limit_threads=False,  # DeepSpeed's CPU optimizer wants every core
        pin_devices=True,
        cwd_on_path=options["hosts"] is not None and not given.get("no_ssh"),
        bind_cores=tuple(sorted(parse_option("bind_core_list", v.numbers, cores))) if cores else (),
        settings=settings,
        hidden={None: 3} if "enable_each_rank_log" in given else {},  # both streams of all ranks go to the files only
        ssh_port=parse_option("ssh_port", v.integer(1, 65535), given["ssh_port"]) if "ssh_port" in given else None,
        notes=tuple(notes),
    )
    return options, dialect


def _is_spread(hosts: str | None, given: Mapping[str, str]) -> bool:
    """Tell whether deepspeed would call pdsh, Slurm or MPI. Only then does it read its files and their variables."""
    if not hosts or given.get("no_ssh"):
        return False
    if given.get("force_multi") or not os.path.isfile(hosts):  # a pipe can be read only once
        return True
    chosen = selection.select(hostfile.load(hosts), given.get("include"), given.get("exclude"))
    return bool(chosen[1:]) and given.get("num_nodes") != "1"


def _pdsh_options(environ: Mapping[str, str]) -> Iterator[str]:
    """Yield the ssh flags that the user has set for pdsh in its environment variables."""
    for name in ("PDSH_SSH_ARGS_APPEND", "PDSH_SSH_ARGS"):
        # Drop pdsh's placeholders (-l %u, %u@%h, %h), since launch names the host and its user itself. Drop -2 too: ssh
        # has long ignored it, and fabric does not know it.
        if words := re.sub(r"(?<!\S)((-l\s*)?%u|(%u@)?%h|-2)(?!\S)", "", environ.get(name, "")).strip():
            if not words.startswith("-"):
                raise LaunchError(f"{name}: expected ssh's own flags, as in '-p 2222'.")
            yield words


def _names_several_hosts(own: FlagValues) -> bool:
    """Tell whether launch's own --hosts spreads the job."""
    hosts = own.get("hosts")
    if not isinstance(hosts, str) or "node_rank" in own:
        return False
    is_a_pipe = os.path.exists(hosts) and not os.path.isfile(hosts)  # it can be read only once
    return is_a_pipe or len(hostfile.load(hosts)) > 1


def _from_files(environ: Mapping[str, str], is_spread: bool, notes: list[str]) -> tuple[Setting, ...]:
    """Return the variables of `.deepspeed_env` that the job gets, and add to `notes` what may surprise the user.

    deepspeed reads the one in the home folder and then that in the working folder, and only for a spread job: see
    `main` in deepspeed/launcher/runner.py. Another job may find one that accelerate has filled long ago.
    """
    name = environ.get("DS_ENV_FILE") or ".deepspeed_env"
    places = dict.fromkeys(os.path.abspath(os.path.join(folder, name)) for folder in (os.path.expanduser("~"), "."))
    paths = list(filter(os.path.isfile, places))
    if not is_spread:
        if paths:
            notes.append(f"{name} has no effect: as under deepspeed, it is read only to reach other hosts")
        return ()
    if environ.get("DS_ENV_FILE") and not paths:
        raise LaunchError(f"DS_ENV_FILE names {name}, which is in neither your home nor this folder. Correct it.")
    # As in deepspeed's `add_export`, a name that repeats has the place of its first line and the value of its last.
    settings = {each.name: each for path in paths for each in variables.from_file(path, expand=True)}
    if masks := {each for each in settings if each.endswith("_VISIBLE_DEVICES")}:
        notes.append(f"{min(masks)} in {name} has no effect, as under deepspeed. Use --include")
    return tuple(each for each in settings.values() if each.name not in masks)


@contextlib.contextmanager
def pid_file() -> Iterator[None]:
    """Keep the file /tmp/PID.deepspeed for as long as the job runs, as --save_pid asks."""
    path = f"/tmp/{os.getpid()}.deepspeed"
    try:
        with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW, 0o644), "w") as file:
            file.write(str(os.getpid()))
    except OSError as error:
        raise LaunchError(f"--save_pid: cannot write {path}: {error.strerror}.") from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            os.unlink(path)
