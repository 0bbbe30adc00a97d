"""Building each rank's command line and environment, in the agent.

The `Survey` is what the agent found when it checked the node, such as its Python, environment and GPUs. A rank gets the
variables of both torchrun and deepspeed, so that a script written for either runs unchanged. torchrun's are those of
`_start_workers` in torch/distributed/elastic/agent/server/local_elastic_agent.py.
"""

from __future__ import annotations

import re

from ..checks.survey import Survey
from ..processes.command import Command, python_command
from ..rank import frozen
from ..system import network
from ..wire.to_agent import Start


def node_environment(survey: Survey) -> dict[str, str]:
    """Return the variables that all ranks of the node share, which include those that libraries read on import."""
    env = {**survey.env, **survey.spec.rank_env}
    env.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")
    if survey.spec.mode == "program":
        env.setdefault("PYTHONUNBUFFERED", "1")
        if frozen.STARTUP_FOLDER not in env.get("PYTHONPATH", ""):  # no file is held back, and no shim takes it out
            env.pop(frozen.VARIABLE, None)
    elif survey.spec.watch and "TORCH_NCCL_TRACE_BUFFER_SIZE" not in env:
        # Turn on the flight recorder, torch's log of collectives, which up to torch 2.10 is off without this variable.
        # The size is torch 2.13's default, from c10d/FlightRecorder.hpp.
        env.setdefault("TORCH_FR_BUFFER_SIZE", "2000")
    if survey.spec.bind == "cores":
        env["OMP_NUM_THREADS"] = str(len(survey.cpus[0]))
    elif survey.ranks > 1 and survey.spec.limit_threads:
        env.setdefault("OMP_NUM_THREADS", "1")
    return env


def command(survey: Survey, layout: Start, local: int, error_file: str) -> Command:
    """Return the command of the node's rank number `local`. A Python script is run through rank/shim.py."""
    spec, rank = survey.spec, layout.first_rank + local
    if spec.each_host:  # `launch exec`, whose process is no rank
        return Command([spec.target], {"PYTHONUNBUFFERED": "1", **survey.env}, spec.args, ())
    env = node_environment(survey)
    variables = (
        (("RANK", "ROLE_RANK"), rank),
        (("WORLD_SIZE", "ROLE_WORLD_SIZE"), layout.world),
        (("LOCAL_RANK",), local),
        (("LOCAL_WORLD_SIZE", "LOCAL_SIZE"), survey.ranks),
        (("GROUP_RANK", "NODE_RANK", "CROSS_RANK"), layout.node_rank),
        (("GROUP_WORLD_SIZE", "CROSS_SIZE"), layout.nodes),
        (("ROLE_NAME",), spec.role),
        (("MASTER_ADDR",), layout.master_addr),
        (("MASTER_PORT",), layout.master_port),
        (("LAUNCH_RUN_ID",), layout.run_id),
        (("TORCHELASTIC_RUN_ID",), spec.rdzv_id or layout.run_id),
        (("TORCHELASTIC_RESTART_COUNT",), layout.attempt),
        (("TORCHELASTIC_MAX_RESTARTS",), layout.max_restarts),
        (("TORCHELASTIC_USE_AGENT_STORE",), False),  # rank 0 hosts the store, so each attempt has a new one
        (("TORCHELASTIC_ERROR_FILE",), error_file),
    )
    rank_variables = {name: str(value) for names, value in variables for name in names}
    env.update({"LAUNCH_RUN_ID": layout.run_id} if spec.is_alone else rank_variables)
    if interface := network.gloo_interface(layout.own_addr, survey.own_addresses):
        env.setdefault("GLOO_SOCKET_IFNAME", interface)
    if spec.virtual_local_rank:
        env.update(survey.mask(survey.devices[local : local + 1] or [str(local)]), LOCAL_RANK="0")
    args = spec.args
    if spec.fill_local_rank:
        # Replace "$local_rank" and "${local_rank}", but not "$$local_rank".
        args = [re.sub(r"(?<!\$)\$(?:local_rank\b|\{local_rank\})", str(local), arg) for arg in args]
    if spec.local_rank_arg:
        args = [f"--local_rank={local}", *args]
    program = spec.mode == "program"
    argv = [spec.target] if program else python_command(survey.python, "shim", spec.mode, spec.target)
    return Command(argv, env, args, survey.cpus[local] if survey.cpus else (), secret_words=spec.secret_words)
