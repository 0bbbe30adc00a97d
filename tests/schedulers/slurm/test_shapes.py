"""Whatever shape a Slurm job has, launch uses all of it or says why not."""

import re

import pytest
from harness import BIN, LAUNCH
from samples import SHOW_ENV

from launcher.schedulers.slurm.job_state import JobState

SHOW_SIZE = "print(json.dumps([os.environ['WORLD_SIZE']]))"  # short, since srun mixes lines of over 1 KiB


@pytest.mark.parametrize(
    "shape",
    [
        "--gpus-per-node=2 --ntasks-per-node=4",
        "--gpus-per-task=1 --ntasks=4 --cpus-per-task=2",
        "--gres=gpu:2 --ntasks-per-node=1 -c4",
        "--gpus=4 --ntasks=8 --distribution=cyclic --ntasks-per-node=4",
    ],
)
def test_each_agent_gets_its_whole_node_whatever_the_tasks(slurm, shape):
    lab = slurm()
    envs = lab.spawn("salloc", "-N2", *shape.split(), LAUNCH, lab.script(SHOW_ENV)).ends().said()
    found = [
        [envs[rank][name] for name in ("SLURMD_NODENAME", "CUDA_VISIBLE_DEVICES", "SLURM_CPUS_ON_NODE")]
        for rank in sorted(envs)
    ]
    assert found == [[f"node{rank // 2 + 1}", "0,1", "4"] for rank in range(4)]


@pytest.mark.parametrize("shape", ["--gpus=3", "--ntasks=3 --gpus-per-task=1"])
def test_uneven_gpus_are_all_used(slurm, shape):
    lab = slurm()
    envs = lab.spawn("salloc", "-N2", *shape.split(), LAUNCH, lab.script(SHOW_ENV)).ends().said()
    assert sorted(env["CUDA_VISIBLE_DEVICES"] for env in envs.values()) == ["0", "0,1", "0,1"]
    assert "not on the allocation" in lab.spawn("salloc", "-N2", LAUNCH, "torchrun", "train.py").ends().err


def test_srun_launch_is_one_job(slurm):
    lab = slurm()
    lab.script(SHOW_SIZE)
    said = lab.spawn("srun", "-N2", "--gpus-per-node=2", LAUNCH, "train.py").ends().said()
    assert said == {rank: ["4"] for rank in range(4)}
    assert "--ntasks-per-node=1" in lab.spawn("srun", "-N2", "-n4", LAUNCH, "train.py").ends(2).err


def test_the_variables_of_enroots_hook_do_not_split_the_job(slurm):
    lab = slurm()
    hook = 'export LOCAL_RANK=$SLURM_LOCALID RANK=$SLURM_PROCID WORLD_SIZE=$SLURM_NTASKS MASTER_ADDR=node1; exec "$@"'
    job = lab.spawn("srun", "-N2", "--gpus-per-node=2", "sh", "-c", hook, "-", LAUNCH, lab.script(SHOW_SIZE))
    assert job.ends().said() == {rank: ["4"] for rank in range(4)}


def test_a_launch_within_a_rank_stays_on_its_node(slurm):
    lab = slurm()
    inner = lab.script(SHOW_SIZE, "inner.py")
    lab.script(f"subprocess.run([{LAUNCH!r}, '--no-prefix', {inner!r}, str(RANK)], check=True)")
    assert lab.spawn("salloc", "-N2", LAUNCH, "train.py").ends().said() == {0: ["1"], 1: ["1"]}


def test_a_heterogeneous_job_uses_every_component(slurm):
    lab = slurm()
    lab.write("job", f"#!/bin/sh\nexec launch {lab.script(SHOW_ENV)}")
    shape = "--gpus-per-node=2", "-wnode1", ":", "--gpus=1", "-wnode2"
    envs = lab.spawn("salloc", *shape, "sh", "job").ends().said()
    assert [envs[rank]["SLURMD_NODENAME"] for rank in sorted(envs)] == ["node1", "node1", "node2"]
    lab.spawn("sbatch", "--wait", "--output=log", "--gpus=1", "-wnode1", ":", "--gpus=1", "-wnode2", "job").ends()
    assert "starting 2 ranks on node[1-2]" in (lab / "log").read_text()


def test_a_job_that_is_smaller_than_its_allocation_says_so(slurm):
    lab = slurm()
    lab.script("")

    def warnings(shape, *options):
        job = lab.spawn("salloc", "-N2", shape, LAUNCH, *options, "train.py").ends()
        return re.findall(r"launch: warning: (.*?)\. ", job.err)

    hidden = "--setup", "export CUDA_VISIBLE_DEVICES=0"
    assert warnings("--gres=gpu:2", *hidden) == ["node[1-2]: Slurm gave it 2 GPUs, and its ranks can see only 1"]
    assert warnings("-n8") == ["node[1-2]: it has no GPU, so it starts one rank, though the Slurm job has 8 tasks"]
    assert warnings("-n8", "--nproc-per-node", 4) == warnings("--gres=gpu:2") == []
    lab.write("bin/scontrol", "#!/bin/sh\nexit 1", executable=True)
    mute = {"PATH": f"{lab / 'bin'}:{lab.env['PATH']}"}
    job = lab.spawn("salloc", "-n4", "--gpus-per-task=1", LAUNCH, "train.py", env=mute)
    assert "did not say how many GPUs" in job.ends(2).err


@pytest.mark.parametrize(
    ("resources", "count"),
    [
        ("gpu:8(IDX:0-7)", 8),
        ("gpu:a100:2(IDX:0,3),gpu:v100:1(IDX:5)", 3),
        ("nic:1(IDX:0),gpu:1g.10gb:2(IDX:1-2)", 2),
        ("gpu:4", 4),
        ("shard:4(4/8,0/8)", 0),
        ("", 0),
    ],
)
def test_gpus_are_counted_as_scontrol_lists_them(resources, count):
    assert JobState(f"     Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES={resources}\n").gpus == {"n1": count, "n2": count}


def test_in_a_container_one_node_needs_no_srun_and_several_are_told_how(slurm):
    lab = slurm()
    lab.script(SHOW_SIZE)

    def batch(nodes, *container, status=0):
        command = " ".join(["env", *container, LAUNCH, "train.py"])
        lab.spawn("sbatch", "--wait", f"-N{nodes}", "--gpus-per-node=2", "-olog", "--wrap", command).ends(status)
        return (lab / "log").read_text()

    assert batch(1, f"PATH={BIN}").count('["2"]') == 2
    assert "put srun outside it" in batch(2, f"PATH={BIN}", status=2)
    assert "outside this container" in batch(2, "APPTAINER_CONTAINER=/image.sif")


def test_agents_dial_a_port_that_the_firewall_has_opened_for_srun(slurm):
    lab = slurm("SrunPortRange=61000-61040")
    rule = "tcp flags == syn tcp dport != { 6817, 61000-61040 } ip saddr != 10.77.0.254 iif eth0 reject"
    lab.sh("head", f"nft 'table ip wall {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}'")
    assert lab.spawn("salloc", "-N2", LAUNCH, lab.script(SHOW_SIZE)).ends().said() == {0: ["2"], 1: ["2"]}


def test_under_srun_no_node_is_left_out_and_no_gpu_in_silence(slurm):
    lab = slurm()
    lab.script("")
    assert "Slurm has chosen" in lab.spawn("srun", "-N2", LAUNCH, "--exclude", "node1", "train.py").ends(2).err
    shape = "salloc", "-N2", "-n4", "--ntasks-per-node=2", "--gpus-per-task=1"
    job = lab.spawn(*shape, "srun", "-n2", "--ntasks-per-node=1", LAUNCH, "train.py").ends()
    assert "starting 4 ranks" in job.err or "Slurm gave it 2 GPUs, and its ranks can see only 1" in job.err


def test_a_dry_run_needs_no_slurm(here):
    env = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "n[1-3]", "PATH": str(BIN)}
    assert here.command("--dry-run", here.script(""), env=env).out.startswith("3 ranks on 3 hosts")


def test_deepspeeds_slurm_launcher_takes_a_hostfile_and_no_ssh(slurm):
    lab = slurm()
    lab.write("hf", "node2.example slots=1\nnode1 slots=2")
    lab.script("print(json.dumps([os.uname()[1], sys.argv[1:]]))")
    words = ("salloc", "-N2", LAUNCH, "deepspeed", "--launcher", "slurm", "--hostfile", "hf", "train.py")
    assert lab.spawn(*words).ends().said() == {0: ["node2", []], 1: ["node1", []], 2: ["node1", []]}
    lab.write("hf", "node3 slots=1")
    assert "this Slurm job has node[1-2]" in lab.spawn(*words).ends(2).err
    for line in ("--hosts node[1-2]", "deepspeed --hostfile hf"):
        job = lab.spawn("srun", "-N2", "--ntasks-per-node=1", LAUNCH, *line.split(), "train.py").ends(2)
        assert (job.out, "each would run the whole job" in job.err) == ("", True)
