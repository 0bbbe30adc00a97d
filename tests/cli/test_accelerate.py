"""`launch accelerate`, beside the real one, which runs only inside a test cluster."""

import json
import re
import socket

import pytest
from harness import BIN, LAUNCH
from peers import DUMP, assert_alike, collect
from samples import SHOW_ENV

from launcher.cli.dialects.accelerate import flags

FAMILIES = r"(ACCELERATE|FSDP|MEGATRON_LM|PARALLELISM_CONFIG|KMP|OMP)_.*|PYTHONPATH|(LOCAL_)?RANK|WORLD_SIZE"
CONFIGS = {
    "multi.yaml": """
        compute_environment: LOCAL_MACHINE
        distributed_type: MULTI_GPU
        downcast_bf16: 'no'
        dynamo_config: {dynamo_backend: INDUCTOR, use_fullgraph: true, dynamo_use_dynamic: false}
        enable_cpu_affinity: true
        gpu_ids: all
        main_process_port: 29511
        mixed_precision: fp16
        num_processes: 2
        tpu_env: []
    """,
    "fsdp.yaml": """
        distributed_type: FSDP
        debug: true
        fsdp_config:
          fsdp_version: 2
          fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
          fsdp_transformer_layer_cls_to_wrap: A,B
          fsdp_reshard_after_forward: false
          offload_params: true
          fsdp_ignored_modules: head
        parallelism_config: {parallelism_config_cp_size: 2}
        num_processes: 2
    """,
    "zero.yaml": """
        distributed_type: DEEPSPEED
        deepspeed_config:
          deepspeed_hostfile: hf
          gradient_accumulation_steps: auto
          gradient_clipping: 1
          offload_param_device: CPU
          zero3_init_flag: true
          zero_stage: 3
        mixed_precision: bf16
        num_processes: 2
    """,
    "old.json": '{"distributed_type": "NO", "fp16": true, "dynamo_backend": "EAGER", "use_cpu": true}',
}
# The real launchers are stopped where they would start ranks, so that torch is imported once for all lines.
ASK_THE_REAL_ONE = """
    from accelerate.commands import launch
    from accelerate.utils import launch as utilities
    utilities.is_fp8_available = lambda: True
    launch._run_subprocess = lambda _, env, quiet: found.append(dict(env))
    launch._run_torchrun = lambda args: found.append({**os.environ, "WORLD_SIZE": args.nproc_per_node})
    parser, found = launch.launch_command_parser(), []
    for line in json.load(open("lines.json")):
        launch.launch_command(parser.parse_args([*line.split(), "train.py"]))
    known = {a.option_strings[0]: (a.nargs != 0, a.dest) for a in parser._actions[1:] if a.option_strings}
    print(json.dumps([found, list(known.values())]))
"""
LINES = [
    "",
    "--cpu --num_processes 3",
    "--config_file old.json --num_cpu_threads_per_process 3",
    "--config_file multi.yaml --num-processes 3 --dynamo_mode max-autotune --mixed_precision no",
    "--config_file fsdp.yaml --fsdp_offload_params False --parallelism_config_sp_size 2",
    "--config_file zero.yaml --zero_stage 2 --gradient_clipping 2 --enable_cpu_affinity",
    "--config_file zero.yaml --multi_gpu",
    "--use_fsdp --num_processes 2",
    "--use_deepspeed --num_processes 2 --deepspeed_config_file ds.json --zero3_save_16bit_model True",
    "--use_megatron_lm --num_processes 2 --megatron_lm_hidden_dropout 0 --megatron_lm_no_load_optim false",
    "--multi_gpu --num_processes 2 --mixed_precision fp8 --fp8_backend te --fp8_override_linear_precision 0,y,0",
]


@pytest.fixture
def lab(hosts):
    lab = hosts(2)
    lab.env["HF_HOME"] = str(lab / "hf-home")
    for name, text in {**CONFIGS, "hf": "node1 slots=1\nnode2 slots=1"}.items():
        lab.write(name, text.rstrip())
    return lab


def told(env):
    return {name: value for name, value in env.items() if re.fullmatch(FAMILIES, name)}


@pytest.mark.torch
def test_every_flag_and_the_variables_of_many_lines(lab):
    lab.write("lines.json", json.dumps(LINES))
    found, known = json.loads(lab.python(ASK_THE_REAL_ONE).out.splitlines()[-1])
    renamed = {"tpu_use_cluster": "tpu_cluster"}
    theirs = {renamed.get(name, name): takes for takes, name in known if name != "env"} | {"no_tpu_cluster": False}
    assert theirs == {name: bool(option.metavar) for name, option in flags.FLAGS.items()}
    lab.script(SHOW_ENV.replace("print(", "RANK > 0 or print("))
    for line, env in zip(LINES, found, strict=True):
        [ours] = lab.launch("accelerate", *line.split(), "train.py").said().values()
        by_torchrun = {"RANK": "0", "LOCAL_RANK": "0", "OMP_NUM_THREADS": "1"} if "WORLD_SIZE" in env else {}
        assert told(ours) == {**by_torchrun, **told(env)}, line


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize(
    ("line", "differing"),
    [
        ("--config_file multi.yaml --max_restarts 1 -m train --x", ""),
        ("--config_file fsdp.yaml --num_machines 2 --machine_rank NODE --main_process_ip node1 train.py",
         "MASTER_PORT"),
        ("--config_file zero.yaml --num_machines 2 --main_process_ip node1 --main_process_port 29511 train.py",
         "XDG_STATE_HOME"),  # it is one machine's, and accelerate sends it all the same
    ],
    ids=["multi", "fsdp", "pdsh"],
)  # fmt: skip
def test_beside_accelerate(lab, line, differing):
    lab.script(DUMP)
    starters = ("node1", "node2") if "NODE" in line else ("head",)
    on = {host: line.replace("NODE", str(n)).split() for n, host in enumerate(starters)}
    ours, theirs = (
        collect(lab, *((host, (*program, "launch", *words)) for host, words in on.items()), env={"MY_SEED": "3"})
        for program in ([LAUNCH, "accelerate"], [BIN / "accelerate"])
    )
    assert len(ours) == 2
    assert_alike(theirs, ours, ["TORCHELASTIC_USE_AGENT_STORE", *differing.split()])
    assert all(told(ours[name][1]) == told(env) for name, (_, env) in theirs.items())


@pytest.mark.slow
def test_the_default_file_gpus_and_a_taken_port(here):
    cards = 'case $1 in -L) seq -f "GPU %g: RTX" 0 2;; *driver*) printf "RTX 4090, 535.1\\n%.0s" 1 2 3;; esac'
    here.write("bin/nvidia-smi", f"#!/bin/sh\n{cards}", executable=True)
    here.env |= {"PATH": f"{here / 'bin'}:{here.env['PATH']}", "HF_HOME": str(here / "home")}
    here.script(SHOW_ENV)
    said = here.launch("accelerate", "train.py").said()
    assert (len(said), said[0]["NCCL_P2P_DISABLE"]) == (3, "1")
    with socket.create_server(("", 0)) as taken:
        text = (
            f"distributed_type: MULTI_GPU\nnum_processes: 2\ngpu_ids: 0,2\nmain_process_port: {taken.getsockname()[1]}"
        )
        here.write("home/accelerate/default_config.yaml", text + "\nmixed_precision: no")
        job = here.launch("accelerate", "--env", "OMP_NUM_THREADS=5", "train.py")
    assert [(env["CUDA_VISIBLE_DEVICES"], env["OMP_NUM_THREADS"]) for env in job.said().values()] == [("0,2", "5")] * 2
    assert "is taken" in job.err


@pytest.mark.parametrize(
    ("text", "words", "message"),
    [
        ("distributed_type: FSDP", "", "c.yaml: it has no num_processes"),
        ("distributed_type: FSDP\nnum_proceses: 2", "", "Did you mean num_processes?"),
        ("distributed_type: FSDP\nnum_processes: two", "", "expected a whole number"),
        ("distributed_type: [", "", "c.yaml: it cannot be read"),
        ("distributed_type:", "", "expected one of NO"),
        ("distributed_type: XLA", "", "TPUs"),
        ("distributed_type: FSDP\nnum_processes: 4", "--num_machines 2", "need main_process_ip"),
        ("distributed_type: 'NO'", "--cpu --use_fsdp", "exclude each other"),
    ],
)
def test_refusals(here, text, words, message):
    here.write("c.yaml", text)
    said = here.command("accelerate", "launch", "--config_file", "c.yaml", *words.split(), "t.py", status=2).err
    assert message in said
    assert said.count("\n") == 1


def test_a_missing_config_file_is_named_once(here):
    assert here.command("accelerate", "--config_file", "c.yaml", "t.py", status=2).err.count("c.yaml") == 1


def test_flags_for_tpus_are_said_to_have_no_effect(here):
    said = here.command("accelerate", "--downcast_bf16", "--vm", "x", "--debug", "--dry-run", "t.py").err
    assert "--downcast-bf16 has no effect: it is for TPUs" in said
    assert said.count("has no effect") == 2


@pytest.mark.parametrize("kind", ["MULTI_GPU", "MULTI_CPU"])
def test_num_processes_is_shared_out_over_launchs_hosts(here, kind):
    here.write(
        "c.yaml", f"distributed_type: {kind}\nnum_machines: 1\nnum_processes: 4\nfsdp_config: {{ofload_params: 1}}"
    )
    job = here.command("accelerate", "--config_file", "c.yaml", "--hosts", "a.invalid,b.invalid", "--dry-run", "t.py")
    assert "4 ranks on 2 hosts" in job.out
    assert "Did you mean fsdp_offload_params?" in job.err


def test_processes_that_do_not_share_out_evenly_are_told_of(here):
    words = "--multi_gpu --num_processes 3 --num_machines 2 --machine_rank 0 --main_process_ip a --main_process_port 9"
    assert "2 machines run 2 of 3 processes" in here.command("accelerate", *words.split(), "--dry-run", "t.py").err


def test_one_process_keeps_a_schedulers_variables(here):
    [env] = (
        here.launch("accelerate", "--cpu", here.script(SHOW_ENV), env={"RANK": "1", "WORLD_SIZE": "2"}).said().values()
    )
    assert (env["RANK"], env["WORLD_SIZE"], "LOCAL_RANK" in env) == ("1", "2", False)
