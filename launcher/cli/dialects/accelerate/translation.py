"""accelerate starts ranks through torchrun, through deepspeed or as one plain process, and so does its dialect."""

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
from .settings import Settings, settle

_AS_TORCHRUNS = ("tee", "log_dir", "role", "rdzv_backend", "rdzv_conf", "max_restarts", "monitor_interval")
_OF_A_SCHEDULER = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
_FOLDER_LAST = Setting("PYTHONPATH", "${PYTHONPATH:+$PYTHONPATH:}$PWD", expand=True, affects_data=False)


def translate(typed: FlagValues, own: FlagValues, environ: Mapping[str, str]) -> tuple[Unchecked, Dialect]:
    ignored = (name for name in typed if name in FOR_TPUS_OR_SAGEMAKER)
    notes = [f"{flag(name)} has no effect: it is for TPUs or SageMaker" for name in ignored]
    settings = settle(typed, environ, notes)
    if "hosts" in own:
        own = _spread(settings, typed, own)
    _count(settings, "hosts" in own, environ, notes)
    own = {**{name: True for name in ("module", "no_python", "quiet") if settings[name]}, **own}
    is_many = any(settings[name] for name in ("multi_gpu", "use_deepspeed", "use_fsdp", "use_megatron_lm"))
    if settings["cpu"] or not is_many:
        options, dialect = _without_torchrun(settings, typed, own, environ, notes)
    else:
        backend = settings["deepspeed_multinode_launcher"]
        by_deepspeed = settings["use_deepspeed"] and settings["num_machines"] > 1 and backend != "standard"
        options, dialect = (_by_deepspeed if by_deepspeed else _by_torchrun)(settings, own, environ)
        dialect = dialect._replace(rank_env=variables.for_many(settings, environ))
        if settings["use_deepspeed"]:
            dialect = dialect._replace(settings=(*dialect.settings, _FOLDER_LAST))
    if settings["gpu_ids"] not in (None, "all"):
        mask = Setting("CUDA_VISIBLE_DEVICES", str(settings["gpu_ids"]), affects_data=False)
        dialect = dialect._replace(settings=(*dialect.settings, mask))
    return options, dialect._replace(notes=(*notes, *dialect.notes))


def _spread(settings: Settings, typed: FlagValues, own: FlagValues) -> FlagValues:
    """num_processes is a total, and launch's --hosts outranks a config file that was written for one machine."""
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


def _count(settings: Settings, is_elsewhere: bool, environ: Mapping[str, str], notes: list[str]) -> None:
    """Without a config file, this machine's GPUs decide. With launch's --hosts, each host's own do."""
    if settings["multi_gpu"] and settings["num_processes"] == 1 and not settings["config_file"]:
        raise LaunchError("--multi_gpu needs at least 2 processes. Drop it, or raise --num_processes.")
    settings["num_machines"] = machines = 1 if settings["num_machines"] is None else settings["num_machines"]
    if is_elsewhere and not settings["config_file"]:
        settings["multi_gpu"] = True
    elif not settings["config_file"]:
        gpus = 0 if settings["cpu"] else len(Gpus(dict(environ)).visible)
        settings["num_processes"] = max(gpus, 1) if settings["num_processes"] is None else settings["num_processes"]
        settings["multi_gpu"] |= min(settings["num_processes"], gpus) > 1
    total = settings["num_processes"]
    if machines < 1 or (total is not None and total < machines):
        raise LaunchError(f"num_processes is {total} and num_machines {machines}. Give each machine a process.")
    settings["each"] = total and total // machines
    if total and total % machines:
        notes.append(f"as under accelerate, {machines} machines run {settings['each'] * machines} of {total} processes")


def _text(settings: Settings, **names: str) -> FlagValues:
    """Spell settings as another launcher's flags."""
    return {theirs: str(settings[ours]) for theirs, ours in names.items() if settings[ours] is not None}


def _by_torchrun(settings: Settings, own: FlagValues, environ: Mapping[str, str]) -> tuple[Unchecked, Dialect]:
    typed = _text(settings, nproc_per_node="each", **{name: name for name in _AS_TORCHRUNS})
    address, port = settings["main_process_ip"], settings["main_process_port"]
    if settings["each"] or settings["num_machines"] > 1:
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


def _by_deepspeed(settings: Settings, own: FlagValues, environ: Mapping[str, str]) -> tuple[Unchecked, Dialect]:
    if not settings["deepspeed_hostfile"] and "hosts" not in own:
        raise LaunchError("several machines need deepspeed_hostfile, or deepspeed_multinode_launcher: standard.")
    typed = _text(
        settings, hostfile="deepspeed_hostfile", master_addr="main_process_ip", master_port="main_process_port"
    )
    backend = settings["deepspeed_multinode_launcher"] or "pdsh"
    if backend == "nossh":
        typed.update(_text(settings, node_rank="machine_rank"), no_ssh=True)
    else:
        typed.update({"launcher": backend} if backend != "pdsh" else {}, no_local_rank=True)
    typed.update(
        _text(settings, exclude="deepspeed_exclusion_filter")
        or _text(settings, include="deepspeed_inclusion_filter")
        or _text(settings, num_gpus="each")
    )
    options, dialect = deepspeed.translate(typed, own, environ)
    # accelerate adds all of its variables to .deepspeed_env, behind those of its earlier runs.
    kept = tuple(each for each in dialect.settings if each.name not in environ)
    options = {"max_restarts": settings["max_restarts"], "log_dir": settings["log_dir"]} | {
        name: value for name, value in options.items() if value is not None
    }
    return options, dialect._replace(settings=kept, forwards_all=True, cwd_on_path=False)


def _without_torchrun(
    settings: Settings, typed: FlagValues, own: FlagValues, environ: Mapping[str, str], notes: list[str]
) -> tuple[Unchecked, Dialect]:
    env = variables.for_one_process(settings, environ)
    options: dict[str, object] = {"max_restarts": settings["max_restarts"], "log_dir": settings["log_dir"]}
    dialect = Dialect(spares=False, allocation=False, rank_env=env)
    if settings["mpirun_hostfile"]:
        notes.append("launch reaches the hosts of mpirun_hostfile itself, and the ranks meet through gloo")
        options.update(
            hosts=settings["mpirun_hostfile"], nproc_per_node=settings["each"], nnodes=settings["num_machines"]
        )
        return {**options, **own}, dialect
    if own.keys() & {"hosts", "nproc_per_node"}:
        nodes = settings["num_machines"] if settings["each"] and "hosts" in own else None
        return {**options, "nproc_per_node": settings["each"], "nnodes": nodes, **own}, dialect
    env.update({name: environ[name] for name in _OF_A_SCHEDULER if name in environ})
    if (settings["num_processes"] or 1) > 1:
        notes.append("as under accelerate, one process runs: more need --multi_gpu, or launch's own --nproc-per-node")
        env["MASTER_ADDR"] = str(settings["main_process_ip"] or "127.0.0.1")
        env["MASTER_PORT"] = str(settings["main_process_port"] or 29500)
    idle = typed.keys() & set(_AS_TORCHRUNS) - options.keys()
    notes += (f"{flag(name)} has no effect on one process, as under accelerate" for name in sorted(idle))
    return {**options, "nproc_per_node": 1, **own}, dialect._replace(is_alone=True)
