"""`launch deepspeed`: every flag of deepspeed 0.20, and `.deepspeed_env`."""

from __future__ import annotations

import contextlib
import os
import shlex
from collections.abc import Iterator, Mapping

from ...config import parsers as v
from ...config import variables
from ...config.job import Dialect, FlagValues, Option, Unchecked, parse_option
from ...errors import LaunchError
from ...node.wire.spec import Setting

DEFAULT_HOSTFILE = "/job/hostfile"
_UNSET = ("", "-1", "None")  # deepspeed's ways to say so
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
    allocated = backend == "slurm" and "SLURM_JOB_ID" in environ
    hosts = given.get("hostfile", DEFAULT_HOSTFILE if os.path.isfile(DEFAULT_HOSTFILE) else None)
    idle = {
        "no_ssh_check": "connecting is the check",
        "launcher": "" if allocated else "launch reaches the hosts itself",
        "node_rank": "" if given.get("no_ssh") else "it needs --no_ssh",
        "bind_core_list": "" if given.get("bind_cores_to_rank") else "it needs --bind_cores_to_rank",
        "log_level": "launch has no more to say" if level == "debug" else "",
    }
    if given.get("no_ssh") and "node_rank" not in given:
        raise LaunchError("--no_ssh needs --node_rank: this node's place in the hostfile, from 0.")
    setup = [f". {shlex.quote(os.path.abspath(given['venv_script']))}"] if "venv_script" in given else []
    if "setup" in own:
        setup.append(str(own["setup"]))
    options: Unchecked = {
        "hosts": hosts,
        **{name: typed[name] for name in _SAME_AS_OURS if name in given},
        "nnodes": given.get("num_nodes"),
        "nproc_per_node": given.get("num_gpus"),
        "node_rank": given.get("node_rank") if given.get("no_ssh") else None,
        "local_rank_arg": not given.get("no_local_rank"),
        "transport": "ssh" if given.get("force_multi") else None,
        "log_dir": given.get("enable_each_rank_log"),
        "bind": "cores" if given.get("bind_cores_to_rank") else None,
        "quiet": bool(given.get("quiet")) or level not in ("debug", "info"),
        **own,
        "setup": " && ".join(filter(None, setup)) or None,
    }
    cores = given.get("bind_core_list")
    dialect = Dialect(
        spares=False,
        allocation=allocated,
        limit_threads=False,  # its CPU optimizer wants every core
        pin_devices=True,
        cwd_on_path=options["hosts"] is not None and not given.get("no_ssh"),
        bind_cores=tuple(sorted(parse_option("bind_core_list", v.numbers, cores))) if cores else (),
        settings=tuple(_environment_files(environ)),
        hidden={None: 3} if "enable_each_rank_log" in given else {},
        ssh_port=parse_option("ssh_port", v.integer(1, 65535), given["ssh_port"]) if "ssh_port" in given else None,
        notes=tuple(f"--{name} has no effect: {why}" for name, why in idle.items() if why and name in given),
    )
    return options, dialect


def _environment_files(environ: Mapping[str, str]) -> Iterator[Setting]:
    """Read the one in the home folder, then the one in the working folder, which wins."""
    name = environ.get("DS_ENV_FILE") or ".deepspeed_env"
    paths = dict.fromkeys(os.path.abspath(os.path.join(folder, name)) for folder in (os.path.expanduser("~"), "."))
    if environ.get("DS_ENV_FILE") and not any(map(os.path.isfile, paths)):
        raise LaunchError(f"DS_ENV_FILE names {name}, which is in neither your home nor this folder. Correct it.")
    for path in filter(os.path.isfile, paths):
        yield from variables.from_file(path, expand=True)


@contextlib.contextmanager
def pid_file() -> Iterator[None]:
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
