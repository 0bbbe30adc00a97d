"""Translates an `accelerate launch` command line into launch's options, for `launch accelerate`.

accelerate has three ways to start a script (`launch_command` in accelerate/commands/launch.py), and this module picks
the same one:

- Through deepspeed's launcher, for DeepSpeed on several machines.
- Through torchrun, for any other distributed job.
- As one plain process, or under mpirun, with --cpu or where no kind of distributed training is asked for.

For the first two it writes the flags that accelerate would give that launcher, and has launch's dialect for that
launcher translate them.

Throughout, `typed` has accelerate's flags on the command line, and `own` has launch's own options on it, which win.
`settings` is `typed` merged with the config file. `notes` collects warnings for the user.
"""

from __future__ import annotations

import os
from collections.abc import Mapping

from ....config.dialect import Dialect
from ....config.hosts import hostfile, selection
from ....config.job import FlagValues, Unchecked, build, flag
from ....errors import LaunchError
from ....node.checks.gpus import Gpus
from ....node.wire.spec import Setting
from ....text.files import read_lines
from .. import deepspeed, torchrun
from . import variables
from .flags import FOR_TPUS_OR_SAGEMAKER
from .settings import Settings, merge_settings

_SHARED_WITH_TORCHRUN = ("tee", "log_dir", "role", "rdzv_backend", "rdzv_conf", "max_restarts", "monitor_interval")
_RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# For DeepSpeed, accelerate appends the working folder (`prepare_deepspeed_cmd_env` in accelerate/utils/launch.py).
_CWD_ON_PYTHONPATH = Setting("PYTHONPATH", "${PYTHONPATH:+$PYTHONPATH:}$PWD", expand=True)


def translate(typed: FlagValues, own: FlagValues, environ: Mapping[str, str]) -> tuple[Unchecked, Dialect]:
    """Return launch's options and the dialect for one command line."""
    ignored = (name for name in typed if name in FOR_TPUS_OR_SAGEMAKER)
    notes = [f"{flag(name)} has no effect: it is for TPUs or SageMaker" for name in ignored]
    settings = merge_settings(typed, environ, notes)
    if "hosts" in own:
        own = _count_machines_in_hosts(settings, typed, own)
    _count_processes(settings, "hosts" in own, environ, notes)
    own = {**{name: True for name in ("module", "no_python", "quiet") if settings[name]}, **own}
    is_distributed = any(settings[name] for name in ("multi_gpu", "use_deepspeed", "use_fsdp", "use_megatron_lm"))
    if settings["cpu"] or not is_distributed:
        options, dialect = _as_plain_processes(settings, typed, own, environ, notes)
    else:
        backend = settings["deepspeed_multinode_launcher"]
        needs_deepspeed = settings["use_deepspeed"] and settings["num_machines"] > 1 and backend != "standard"
        options, dialect = (_through_deepspeed if needs_deepspeed else _through_torchrun)(settings, own, environ)
        dialect = dialect._replace(rank_env=variables.for_many(settings, environ))
        if settings["use_deepspeed"]:
            dialect = dialect._replace(settings=(*dialect.settings, _CWD_ON_PYTHONPATH))
    if settings["gpu_ids"] not in (None, "all"):
        mask = Setting("CUDA_VISIBLE_DEVICES", str(settings["gpu_ids"]))
        dialect = dialect._replace(settings=(*dialect.settings, mask))
    return options, dialect._replace(notes=(*notes, *dialect.notes))


def _count_machines_in_hosts(settings: Settings, typed: FlagValues, own: FlagValues) -> FlagValues:
    """Set `num_machines` to the number of hosts in launch's --hosts, unless the user chose a number.

    `num_processes` is a total, so a config file that was written for one machine has its processes shared out over
    those hosts. Return `own`, with a hostfile that is a pipe replaced by its lines.
    """
    if "num_machines" in typed or (settings["num_machines"] or 1) > 1 or not settings["num_processes"]:
        return own
    source = str(own["hosts"])
    if os.path.exists(source) and not os.path.isfile(source):  # a pipe can be read only once
        own = {**own, "hosts": read_lines(source, "hostfile")}
    placing = {name: own.get(name) for name in ("hosts", "include", "exclude", "nnodes")}
    job = build(None, (), placing)
    listed = selection.select(hostfile.load(job.hosts or ()), job.include, job.exclude)
    settings["num_machines"] = min(job.nnodes[1] if job.nnodes else len(listed), settings["num_processes"])
    return own


def _count_processes(settings: Settings, has_hosts: bool, environ: Mapping[str, str], notes: list[str]) -> None:
    """Fill in `num_machines`, `num_processes` and `multi_gpu`, and set `per_machine` to the ranks on each machine.

    Without a config file, this machine's GPUs decide. With launch's --hosts, each host's own GPUs do, and `per_machine`
    is None unless --num_processes is given.
    """
    if settings["multi_gpu"] and settings["num_processes"] == 1 and not settings["config_file"]:
        raise LaunchError("--multi_gpu needs at least 2 processes. Drop it, or raise --num_processes.")
    settings["num_machines"] = machines = 1 if settings["num_machines"] is None else settings["num_machines"]
    if has_hosts and not settings["config_file"]:
        settings["multi_gpu"] = True
    elif not settings["config_file"]:
        gpus = 0 if settings["cpu"] else len(Gpus(dict(environ)).visible)
        settings["num_processes"] = max(gpus, 1) if settings["num_processes"] is None else settings["num_processes"]
        settings["multi_gpu"] |= min(settings["num_processes"], gpus) > 1
    total = settings["num_processes"]
    if machines < 1 or (total is not None and total < machines):
        raise LaunchError(f"num_processes is {total} and num_machines {machines}. Give each machine a process.")
    settings["per_machine"] = total and total // machines
    if total and total % machines:
        notes.append(f"as under accelerate, {machines} machines run {total - total % machines} of {total} processes")


def _as_flags(settings: Settings, **names: str) -> FlagValues:
    """Spell settings as another launcher's flags. Each keyword is such a flag, and its value the name of a setting."""
    return {theirs: str(settings[ours]) for theirs, ours in names.items() if settings[ours] is not None}


def _through_torchrun(settings: Settings, own: FlagValues, environ: Mapping[str, str]) -> tuple[Unchecked, Dialect]:
    """Translate a job that accelerate would hand to torchrun."""
    typed = _as_flags(settings, nproc_per_node="per_machine", **{name: name for name in _SHARED_WITH_TORCHRUN})
    address, port = settings["main_process_ip"], settings["main_process_port"]
    if settings["per_machine"] or settings["num_machines"] > 1:
        typed["nnodes"] = str(settings["num_machines"])
    if settings["num_machines"] == 1 or "hosts" in own:
        typed.update({"master_port": str(port)} if port else {})
    elif not address or port == 0:
        raise LaunchError("several machines need main_process_ip and a fixed main_process_port. Or use --hosts.")
    else:
        typed["rdzv_endpoint"] = f"{f'[{address}]' if ':' in str(address).strip('[]') else address}:{port or 29500}"
        if settings["rdzv_backend"] == "static":
            if settings["machine_rank"] is None:
                raise LaunchError("several machines need --machine_rank: this one's number, from 0.")
            typed["node_rank"] = str(settings["machine_rank"])
    options, dialect = torchrun.translate(typed, own, environ)
    return options, dialect._replace(rdzv_id=dialect.rdzv_id or "none", port_may_move=True)


def _through_deepspeed(settings: Settings, own: FlagValues, environ: Mapping[str, str]) -> tuple[Unchecked, Dialect]:
    """Translate a job that accelerate would hand to deepspeed's launcher, which logs in to the other machines."""
    if not settings["deepspeed_hostfile"] and "hosts" not in own:
        raise LaunchError("several machines need deepspeed_hostfile, or deepspeed_multinode_launcher: standard.")
    typed = _as_flags(
        settings, hostfile="deepspeed_hostfile", master_addr="main_process_ip", master_port="main_process_port"
    )
    backend = settings["deepspeed_multinode_launcher"] or "pdsh"
    if backend == "nossh":
        typed.update(_as_flags(settings, node_rank="machine_rank"), no_ssh=True)
    else:
        typed.update({"launcher": backend} if backend != "pdsh" else {}, no_local_rank=True)
    typed.update(
        _as_flags(settings, exclude="deepspeed_exclusion_filter")
        or _as_flags(settings, include="deepspeed_inclusion_filter")
        or _as_flags(settings, num_gpus="per_machine")
    )
    options, dialect = deepspeed.translate(typed, own, environ)
    # accelerate appends its whole environment to .deepspeed_env (`deepspeed_launcher`). So every variable reaches the
    # ranks, and its value here wins over a line that an earlier run left in that file.
    kept = tuple(each for each in dialect.settings if each.name not in environ)
    options = {"max_restarts": settings["max_restarts"], "log_dir": settings["log_dir"]} | {
        name: value for name, value in options.items() if value is not None
    }
    return options, dialect._replace(settings=kept, forwards_secrets=True, cwd_on_path=False)


def _as_plain_processes(
    settings: Settings, typed: FlagValues, own: FlagValues, environ: Mapping[str, str], notes: list[str]
) -> tuple[Unchecked, Dialect]:
    """Translate a job that accelerate would start itself.

    That is a single process, unless `mpirun_hostfile`, or launch's --hosts or --nproc-per-node, asks for more.
    """
    env = variables.for_one_process(settings, environ)
    options: dict[str, object] = {"max_restarts": settings["max_restarts"], "log_dir": settings["log_dir"]}
    dialect = Dialect(spares=False, allocation=False, rank_env=env)
    if settings["mpirun_hostfile"]:
        notes.append("launch reaches the hosts of mpirun_hostfile itself, and the ranks meet through gloo")
        options.update(
            hosts=settings["mpirun_hostfile"], nproc_per_node=settings["per_machine"], nnodes=settings["num_machines"]
        )
        return {**options, **own}, dialect
    if own.keys() & {"hosts", "nproc_per_node"}:
        nodes = settings["num_machines"] if settings["per_machine"] and "hosts" in own else None
        return {**options, "nproc_per_node": settings["per_machine"], "nnodes": nodes, **own}, dialect
    # A scheduler may have started this process as one rank of its own job. accelerate leaves such a rank's variables in
    # place, so they are passed on here too.
    env.update({name: environ[name] for name in _RANK_VARIABLES if name in environ})
    if (settings["num_processes"] or 1) > 1:
        notes.append("as under accelerate, one process runs: more need --multi_gpu, or launch's own --nproc-per-node")
        env["MASTER_ADDR"] = str(settings["main_process_ip"] or "127.0.0.1")
        env["MASTER_PORT"] = str(settings["main_process_port"] or 29500)
    ignored = typed.keys() & set(_SHARED_WITH_TORCHRUN) - options.keys()
    notes += (f"{flag(name)} has no effect on one process, as under accelerate" for name in sorted(ignored))
    return {**options, "nproc_per_node": 1, **own}, dialect._replace(is_alone=True)
