"""Translates torchrun's command line into launch's options, for `launch torchrun`.

It takes every flag of torch 2.13, and each flag's PET_ variable, such as PET_NNODES. A flag or variable that means
nothing under launch is accepted, and the user gets a note that says so. The accelerate dialect uses this one too.
"""

from __future__ import annotations

import os
import re
import tempfile
from collections.abc import Mapping

from ...config import parsers as v
from ...config.dialect import Dialect
from ...config.job import FlagValues, Option, Unchecked, flag, parse_option
from ...errors import LaunchError


def _flag(metavar: str, help: str, *aliases: str) -> Option:
    return Option("torchrun", metavar, str, help, aliases)


def _ignored(name: str, metavar: str) -> dict[str, Option]:
    """Return the table's entry for a flag that has no effect under launch."""
    return {name: _flag(metavar, f"No effect: {_WHY_IGNORED[name]}")}


_WHY_IGNORED = {
    "monitor_interval": "launch does not poll.",
    "start_method": "each rank is a new interpreter; see --preload.",
    "event_log_handler": "see --report.",
    "duplicate_stdout_filters": "grep the files in --log-dir.",
    "duplicate_stderr_filters": "grep the files in --log-dir.",
}
FLAGS = {
    "nnodes": _flag("N|MIN:MAX", "Nodes in the job."),
    "nproc_per_node": _flag("N", "A number, gpu, cpu or auto. Default: 1."),
    "rdzv_backend": _flag("NAME", "static or c10d."),
    "rdzv_endpoint": _flag("HOST:PORT", "Where the nodes meet."),
    "rdzv_id": _flag("ID", "Nodes with another id are turned away."),
    "rdzv_conf": _flag("K=V,...", "timeout, join_timeout, last_call_timeout and is_host."),
    "standalone": _flag("", "One node, on a free port."),
    "max_restarts": _flag("N", "Restarts of the whole job."),
    **_ignored("monitor_interval", "SECONDS"),
    **_ignored("start_method", "NAME"),
    **_ignored("event_log_handler", "NAME"),
    "role": _flag("NAME", "Becomes ROLE_NAME."),
    "module": _flag("", "SCRIPT is a module.", "-m"),
    "no_python": _flag("", "SCRIPT is a program."),
    "run_path": _flag("", "Run SCRIPT as a Python file, whatever --module and --no-python say."),
    "log_dir": _flag("DIR", "A file for each rank and attempt."),
    "redirects": _flag("0-3", "Send these streams to the log files only.", "-r"),
    "tee": _flag("0-3", "Send these streams to the log files too.", "-t"),
    "local_ranks_filter": _flag("RANKS", "Show only these local ranks."),
    **_ignored("duplicate_stdout_filters", "TEXTS"),
    **_ignored("duplicate_stderr_filters", "TEXTS"),
    "node_rank": _flag("N", "This node's number."),
    "master_addr": _flag("HOST", "Node 0's address."),
    "master_port": _flag("PORT", "Node 0's port."),
    "local_addr": _flag("HOST", "On the first node, the ranks' MASTER_ADDR."),
    "logs_specs": _flag("NAME", "Only default. For a plug-in's files, use --log-dir."),
    "numa_binding": _flag("MODE", "node, socket, exclusive or core-complex."),
    "signals_to_handle": _flag("SIGNALS", "These stop the job, and reach the ranks as themselves."),
    "shutdown_timeout": _flag("SECONDS", "As --grace."),
    "virtual_local_rank": _flag("", "Each rank sees one GPU, and LOCAL_RANK=0."),
}
OLD_FLAGS = {"use_env": _flag("", "torch.distributed.launch's. With it, that launcher is the same as torchrun.")}
# Variables that torchrun reads and launch does not, each with the note that the user gets.
IGNORED_VARIABLES = {
    "TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "lines get launch's prefix, or none with --no-prefix",
    "TORCHELASTIC_HEALTH_CHECK_PORT": "nothing listens there; see launch ps --json",
    "TORCHELASTIC_ENABLE_FILE_TIMER": "no timer server runs; see --stall-timeout",
    "TORCHELASTIC_UNINTERRUPTIBLE_STATE_TIMEOUT": "see --hang-timeout",
    "TORCHELASTIC_ERROR_FILE": "see --report",
    "TORCH_ELASTIC_WORKER_IDENTICAL": "launch numbers the ranks itself",
}


def translate(typed: FlagValues, own: FlagValues, environ: Mapping[str, str]) -> tuple[Unchecked, Dialect]:
    """Return launch's options and the dialect for one command line.

    `typed` has torchrun's flags on that line. `own` has launch's own options on it, which win.
    """
    given = {name: str(value) for name, value in {**_from_variables(environ), **typed}.items() if value != ""}
    if given.get("logs_specs", "default") != "default":
        raise LaunchError("--logs-specs loads a torchrun plug-in, which launch cannot. Use --log-dir.")
    notes = [f"{flag(name)} has no effect: {_WHY_IGNORED[name]}" for name in given if name in _WHY_IGNORED]
    notes += (
        f"{name} has no effect: {why}" for name, why in IGNORED_VARIABLES.items() if environ.get(name, "0") != "0"
    )
    options: dict[str, object] = {
        "nproc_per_node": given.get("nproc_per_node", None if "hosts" in own else 1),
        "max_restarts": given.get("max_restarts"),
        "module": "module" in given and "run_path" not in given,
        "no_python": "no_python" in given and "run_path" not in given,
        "python": environ.get("PYTHON_EXEC"),
        "bind": given.get("numa_binding"),
        "grace": given.get("shutdown_timeout", environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT")),
    }
    names = given.get("signals_to_handle", "SIGTERM,SIGINT,SIGHUP,SIGQUIT").split(",")
    dialect = Dialect(
        spares=False,
        allocation=False,
        role=given.get("role", "default"),
        fill_local_rank=True,
        virtual_local_rank=bool(given.get("virtual_local_rank")),
        stop_signals=tuple(parse_option("signals_to_handle", v.signal_number, name) for name in names),
    )
    dialect = _translate_rendezvous(given, options, dialect, notes, by_ssh="hosts" in own)
    dialect = _translate_logs(given, own, options, dialect, notes)
    return {**options, **own}, dialect._replace(notes=tuple(notes))


def _from_variables(environ: Mapping[str, str]) -> FlagValues:
    """Read the flags that PET_ variables give, as torch/distributed/argparse_util.py does."""
    found: FlagValues = {}
    for name, option in FLAGS.items():
        if name in ("logs_specs", "numa_binding"):  # these two have no variable
            continue
        value = environ.get(variable := "PET_" + name.upper(), "")
        if option.metavar:
            found[name] = value
        elif not re.fullmatch(r"\d*|true|false", value.lower()):
            raise LaunchError(f"{variable} is {value!r}: expected 0 or 1.")
        elif value.lower().strip("0") not in ("", "false"):
            found[name] = True
    return found


def _translate_rendezvous(
    given: dict[str, str], options: dict[str, object], dialect: Dialect, notes: list[str], by_ssh: bool
) -> Dialect:
    """Work out where the nodes meet and which of them this is, and return the updated dialect.

    It also adds to `options` and `notes`. With `by_ssh`, the user gave launch's --hosts, so this command starts all
    nodes and is not one of several copies.
    """

    def unused(why: str, *names: str) -> None:
        """Remove these flags from `given`, and note of each that was there that it has no effect."""
        notes.extend(f"{flag(name)} has no effect {why}" for name in names if given.pop(name, None) is not None)

    if given.get("standalone"):
        unused(
            "with --standalone", "rdzv_backend", "rdzv_endpoint", "rdzv_id", "master_addr", "master_port", "node_rank"
        )
    backend = given.get("rdzv_backend", "static")
    if backend not in ("static", "c10d"):
        raise LaunchError(
            f"--rdzv-backend {backend} is not supported. Use c10d, with the first node as --rdzv-endpoint."
        )
    nodes = parse_option("nnodes", v.node_range, given.get("nnodes", 1))  # the least and the most
    if given.get("standalone") and nodes[0] > 1:
        raise LaunchError("--standalone is for one node. Drop it, or --nnodes.")
    address, port = given.get("master_addr"), given.get("master_port")
    if "rdzv_endpoint" in given:
        unused("with --rdzv-endpoint", "master_addr", "master_port")
        address, port = parse_option("rdzv_endpoint", v.endpoint, given["rdzv_endpoint"])
        port = port or (v.C10D_PORT if backend == "c10d" else None)
    rdzv_id = given.get("rdzv_id", "none" if address or port or nodes[1] > 1 or backend == "c10d" else "")
    dialect = dialect._replace(rdzv_id=rdzv_id)
    if backend == "c10d":
        unused("with c10d, where the first node is the endpoint and the rest go by name", "node_rank")
    if by_ssh or nodes[1] == 1 or given.get("standalone"):
        if given.get("node_rank", "0") != "0":
            raise LaunchError(f"--node-rank {given['node_rank']} needs a larger --nnodes, and no --hosts.")
        kept = {"master_addr": given.get("local_addr", address), "master_port": port}
        options.update(kept if backend == "static" else {"master_addr": given.get("local_addr")})
        options["nnodes"] = given.get("nnodes") if by_ssh else None
    else:
        if backend == "c10d" and not address:
            raise LaunchError("--rdzv-backend c10d on several nodes needs --rdzv-endpoint HOST:PORT.")
        options.update(master_addr=address or "127.0.0.1", master_port=port)
        options.update(
            {"nnodes": nodes} if backend == "c10d" else {"nnodes": nodes[1], "node_rank": given.get("node_rank", 0)}
        )
        dialect = dialect._replace(
            unnumbered=backend == "c10d", frees_port=backend == "static", local_addr=given.get("local_addr")
        )
    for pair in filter(None, given.get("rdzv_conf", "").split(",")):
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not equals:
            raise LaunchError(f"--rdzv-conf {pair!r}: expected KEY=VALUE.")
        if key == ("join_timeout" if backend == "c10d" else "timeout"):
            options["connect_timeout"] = value
        elif key == "last_call_timeout":
            dialect = dialect._replace(last_call=parse_option("rdzv_conf", v.duration, value))
        elif key == "is_host":
            dialect = dialect._replace(is_host=value.lower() in ("1", "true", "t", "yes", "y"))
        else:
            notes.append(f"--rdzv-conf {key} has no effect; --node-timeout says when a silent node is lost")
    return dialect


def _stream_masks(name: str, text: str) -> dict[int | None, int]:
    """Parse --redirects or --tee into a mask for each local rank: 1 is stdout, 2 stderr and 3 both.

    The key None stands for all ranks.
    """
    if not re.fullmatch(r"[0-3]|\d+:[0-3](,\d+:[0-3])*", text):
        raise LaunchError(f"{flag(name)} {text!r}: expected 0 to 3, or one for each local rank, as in 0:1,1:2.")
    pairs = (part.rpartition(":") for part in text.split(","))
    return {int(rank) if rank else None: int(mask) for rank, _, mask in pairs}


def _translate_logs(
    given: dict[str, str], own: FlagValues, options: dict[str, object], dialect: Dialect, notes: list[str]
) -> Dialect:
    """Work out the log folder and which streams stay off the terminal, and return the updated dialect.

    It also adds to `options` and `notes`.
    """
    redirects, tee = (_stream_masks(name, given.get(name, "0")) for name in ("redirects", "tee"))
    folder = given.get("log_dir")
    if folder is None and any((*redirects.values(), *tee.values())):
        folder = "a new temporary folder" if "dry_run" in own else tempfile.mkdtemp(prefix="launch_logs_")
        notes.append(f"the ranks' log files are in {folder}")
    options["log_dir"] = None if folder == os.devnull else folder
    # A stream stays off the terminal if --redirects names it and --tee does not.
    hidden = {
        rank: redirects.get(rank, redirects.get(None, 0)) & ~tee.get(rank, tee.get(None, 0))
        for rank in (None, *redirects, *tee)
    }
    shown = given.get("local_ranks_filter")
    return dialect._replace(
        hidden=hidden if options["log_dir"] else {},
        show_local_ranks=parse_option("local_ranks_filter", v.numbers, shown) if shown else None,
    )
