"""`launch sbatch`, on a real Slurm."""

import signal

import pytest
from harness import EXAMPLES, ROOT, wait_until
from samples import AWKWARD, IDLE, TWO_BY_TWO, trained_weights


@pytest.mark.torch
@pytest.mark.slow
def test_the_plain_batch_file(slurm):
    lab = slurm()
    (lab / "examples").symlink_to(EXAMPLES)
    lab.spawn("sbatch", "--wait", ROOT / "scripts/train.sbatch", "--steps=40").ends()
    trained_weights((lab / "slurm-1.out").read_text(), 4)


def test_sigbus_comes_back_and_text_stays_data(slurm):
    lab = slurm()
    lab.script(
        "print(json.dumps([os.environ['KEY'], *sys.argv[1:]])); touch(str(RANK))\n"
        "for n in range(4): wait_for(str(n))\nRANK != 2 or os.kill(os.getpid(), 7)"
    )
    lab.write("launcher.py", "raise SystemExit('the user has a module of this name')")
    name = 'a "b" $(c) #d'
    words = (
        *TWO_BY_TWO,
        "--job-name",
        name,
        "--time",
        "1h",
        "--mem",
        "1GiB",
        "--env",
        "KEY=hush 'x'",
        "--sbatch-option",
        "--comment=a b",
    )
    job = lab.launch(*words, "train.py", *AWKWARD, "a\r\nb", status=135)
    assert job.said() == {rank: ["hush 'x'", *AWKWARD, "a\r\nb"] for rank in range(4)}
    assert "launch: rank 2 on node2 was killed by SIGBUS" in job.out
    shown = lab.sh("head", "scontrol show job 1")
    assert all(text in shown for text in (f"JobName={name}\n", "TimeLimit=01:00:00", "Comment=a b", "MinMemoryNode=1G"))
    script = lab.command(*words, "--dry-run", "train.py").out
    assert (script.startswith("#!/bin/bash\n#SBATCH"), "hush" in script) == (True, False)


def test_refusals_are_shown(slurm):
    lab = slurm()
    assert "invalid partition" in lab.command("sbatch", "--partition", "no", lab.script(""), status=2).err
    assert "one line" in lab.command("sbatch", "--job-name", "a\nb", "train.py", status=2).err
    assert "Raise --time" in lab.command("sbatch", "--requeue", "--time", 1, "train.py", status=2).err
    assert "Nothing was submitted" in lab.command("sbatch", "nosuch.py", status=2).err
    assert lab.command("sbatch", "train.py").out.endswith(f"log: {lab.path}/slurm-1.out\n")
    apart = lab.command("sbatch", "--wait", "--sbatch-option=--error=e%j", lab.script("sys.exit(3)", "t.py"), status=3)
    assert "exited with status 3" in apart.out
    assert "folder" in lab.command("sbatch", "--wait", "--sbatch-option=--output=t.py/x", "t.py", status=125).err


def test_ctrl_c_detaches_and_a_signal_to_all_arrives_once(slurm):
    lab = slurm()
    lab.script("for n in (10, 12): signal.signal(n, lambda n, _: print('got', n))\n" + IDLE)
    job = lab.start(*TWO_BY_TWO, "train.py").sees("] up", 4)
    job.signal(signal.SIGINT)
    assert "scancel 1" in job.ends(130).err
    for option, number in (("--full", 10), ("--batch", 12)):
        lab.sh("head", f"scancel {option} --signal={number} 1")
        wait_until(lambda n=number: (lab / "slurm-1.out").read_text().count(f"got {n}") >= 4, "the signal")
    (lab / "go").touch()
    wait_until(job.report_path.exists)
    assert (job.report["ok"], (lab / "slurm-1.out").read_text().count("got")) == (True, 8)


def test_sbatchs_own_flags_arrive_and_outrank_its_variables(slurm):
    lab = slurm("PartitionName=other Nodes=ALL")
    site = {"SBATCH_TIMELIMIT": "5", "SBATCH_JOB_NAME": "site", "SBATCH_PARTITION": "other", "SBATCH_WAIT": "1"}
    first = lab.command("sbatch", "--parsable", "--hold", lab.script("print(os.environ['WORLD_SIZE'])"), env=site).out
    assert (first, "JobName=site" in lab.sh("head", "scontrol show job 1")) == ("1\n", True)
    words = "-N 2 --gres gpu:2 --qos normal -d afterok:1 -o logs/%x-%j -J mine -t 2h -p train -c2 --mem-per-cpu 99M"
    job = lab.start("sbatch", *words.split(), "--parsable", "--wait", "train.py", env=site).sees("(Dependency)")
    shown = lab.sh("head", "scontrol show job 2; scontrol release 1").split()
    assert {"JobName=mine", "TimeLimit=02:00:00", "Partition=train", "CPUs/Task=2", "MinMemoryCPU=99M"} <= set(shown)
    assert job.ends().out == "2\n"
    assert (lab / "logs/mine-2").read_text().count("] 4\n") == job.err.count("] 4\n") == 4


@pytest.mark.parametrize(
    ("words", "env", "started"),
    [
        ("-N 1-2 --gres gpu:2", {}, "4 ranks on node[1-2]"),
        ("--gpus 3", {}, "3 ranks on node[1-2]"),
        ("--gpus-per-node 1", {"SBATCH_GRES": "gpu:2"}, "1 rank on node1"),
        ("--include node2 --gres gpu:2", {}, "2 ranks on node2"),
    ],
)
def test_the_job_has_the_size_that_was_typed(slurm, words, env, started):
    lab = slurm()
    assert f"starting {started} " in lab.command("sbatch", "-W", *words.split(), lab.script(""), env=env).out


def test_an_arrays_id_stands_for_all_of_its_tasks(slurm):
    lab = slurm()
    lab.script("assert os.environ['SLURM_ARRAY_TASK_ID'] != '0', 'the first'; " + IDLE)
    lab.command("sbatch", "--array", "0-4%1", "--output", "log%a", "train.py")
    wait_until(lambda: (lab / "log1").exists() and "] up" in (lab / "log1").read_text())
    assert "AssertionError: the first" in lab.command("explain", "1").out
    lab.command("stop", "1_3")
    assert lab.sh("head", "squeue --array --noheader --format %i | sort").split() == ["1_1", "1_2", "1_4"]
    lab.command("stop", "1")
    wait_until(lambda: not lab.sh("head", "squeue --noheader"))
    assert not (lab / "log2").exists()


@pytest.mark.parametrize(
    ("words", "line"),
    [
        ("-N 2-4", "#SBATCH --nodes=2-4"),
        ("--nodes=2", "--nnodes 2:2"),
        ("-q high", "#SBATCH --qos=high"),
        ("--exclusive", "#SBATCH --exclusive"),
        ("-C a100|h100", '#SBATCH --constraint="a100|h100"'),
        ("-a 0-9%2", "#SBATCH --array=0-9%2"),
        ("--sbatch-option=-x=n1", "#SBATCH -x n1"),
    ],
)
def test_the_script_holds_what_was_asked(here, words, line):
    script = here.command("sbatch", *words.split(), "--dry-run", "train.py").out
    assert line in [each.strip(" \\") for each in script.splitlines()]


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("--nice 5", "--sbatch-option=--nice[=VALUE]"),
        ("--ntasks-per-node 8", "--nproc-per-node"),
        ("--gress gpu:1", "Did you mean --gres?"),
        ("-N 2 --nnodes 3", "Drop one"),
    ],
)
def test_what_it_does_not_take_gets_the_way_to_say_it(here, words, advice):
    assert advice in here.command("sbatch", *words.split(), "--dry-run", "train.py", status=2).err
