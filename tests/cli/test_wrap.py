"""`launch wrap`. A launcher that is replaced is never imported, so most of these need no torch."""

import json
import os
import shutil
import signal
import sys

import pytest
from harness import LAUNCH, REPORT, children_of, wait_until

RECORD = """
    hooked = [name for name in sys.modules if name.startswith("_launch_wrap")]
    json.dump([sys.executable, sys.argv, dict(os.environ), hooked], open(f"{sys.argv[-1]}-{RANK}.json", "x"))
    sys.exit(3 if sys.argv[-1] == "fails" else 0)
"""
SAVES = """
    def save(number, _):
        touch("stopped"); wait_for("may-save"); touch("saved"); sys.exit()
    signal.signal(2, save); signal.signal(15, save); signal.signal(10, lambda *_: print("got USR1"))
    print("up"); wait_for("never")
"""


def recorded(place, name):
    return [json.loads(path.read_text()) for path in sorted(place.path.glob(f"**/{name}-?.json"))]


@pytest.mark.thorough
def test_every_launcher_of_a_script_is_replaced(project):
    project.script(RECORD, "sub/train.py")
    project.write("own_bash_env", "export FROM_BASH_ENV=1")
    project.write("outer.env", "FROM_FILE=1")
    project.write("sub/calls.py", """
        import os, subprocess, sys
        command = [sys.executable, "-m", "torch.distributed.run", "train.py"]
        subprocess.run([*command, "own-path"], env={**os.environ, "PYTHONPATH": "/own"}, check=True)
        subprocess.run([*command, "bare"], env={"LAUNCH_NODE_DIR": os.environ["LAUNCH_NODE_DIR"],
                       "XDG_STATE_HOME": os.environ["XDG_STATE_HOME"]}, check=True)
    """)  # fmt: skip
    project.write("run.sh", """
        set -euo pipefail
        source env/bin/activate
        cd sub
        main() { export PYTHONPATH=/reset; "$VIRTUAL_ENV/bin/torchrun" --nproc_per_node 2 train.py reset; }
        main
        PYTHONPATH=$(echo /prefix) B="a b" "$VIRTUAL_ENV"/bin/python -m torch.distributed.launch train.py prefix | cat
        env PYTHONPATH=/env python -m torch.distributed.run train.py env
        unset PYTHONPATH
        accelerate launch --multi_gpu --num_processes 2 train.py background &
        deepspeed --num_gpus 1 train.py fails || echo "status $?"
        wait $!
        python calls.py
        sh -c 'torchrun train.py left' &
        exit 7
    """)  # fmt: skip
    options = ("--env", "A=1", "--env-file", "outer.env", "--report", "report.json")
    job = project.command("wrap", *options, "--", "bash", "run.sh", env={"BASH_ENV": "own_bash_env"}, status=7)
    project.assert_clean()
    assert "status 3" in job.out
    assert "exited with status 3" in job.err
    assert "warning" not in job.err
    assert (project / "report.json").exists()
    paths = {"reset": ["/reset"] * 2, "prefix": ["/prefix"], "background": [None] * 2, "own-path": ["/own"]}
    for name, expected in {**paths, "env": ["/env"], "fails": [None], "bare": [None], "left": [None]}.items():
        ranks = recorded(project, name)
        assert [env.get("PYTHONPATH") for _, _, env, _ in ranks] == expected, name
        for python, _, env, hooked in ranks:
            assert (python, hooked) == (str(project / "env/bin/python"), [])
            assert (env["A"], env["FROM_FILE"]) == ("1", "1")
            assert [
                each for each in env.items() if "wrap" in "=".join(each).replace(str(os.getcwd()), "").lower()
            ] == []
    assert recorded(project, "prefix")[0][1] == ["train.py", "--local-rank=0", "prefix"]
    assert [recorded(project, "reset")[0][2][name] for name in ("BASH_ENV", "FROM_BASH_ENV")] == ["own_bash_env", "1"]
    assert not list((project / ".node").glob("*/wrap/*"))


def test_programs_that_start_no_launcher_behave_as_ever(project):
    project.write("site/sitecustomize.py", "print('own sitecustomize')")
    show = project.write(
        "sub/show.py", "import sys; print(sys.path, sys.modules.get('sitecustomize'), sys.stdin.read())"
    )
    project.write("run.sh", f"""
        python {show}
        python -c 'import signal; print(signal.pthread_sigmask(0, []))'; yes | head -1
        PYTHONPATH=$PYTHONPATH:/more python {show}
        export PYTHONPATH=${{PYTHONPATH:-/default}}; echo "$PYTHONPATH"
        export PYTHONPATH=site:$PYTHONPATH; python {show}
        PYTHONPATH=/once sh -c 'echo $$ > pid; exit 6' & wait $!; echo $? $(( $(cat pid) - $! )) "$PYTHONPATH"
        PYTHONPATH=/once sh -c 'exit 8'; echo $?; type -t sh; echo "$PYTHONPATH"
        true last; echo "$_"; false | true; echo "${{PIPESTATUS[@]}}"; which python
        inner() {{ :; }}; outer() {{ trap 'echo returned' RETURN; inner; echo after; }}; outer
        set -x; exit 5
    """)  # fmt: skip
    plain, wrapped = (
        project.spawn("bash", "-c", f"echo typed | {front} bash run.sh").ends(5) for front in ("", "launch wrap --")
    )
    assert "own sitecustomize" in plain.out
    assert wrapped.out == plain.out
    assert wrapped.err.startswith(plain.err + "launch: warning: the command started no torchrun")


def test_sh_may_reset_the_path_and_what_is_out_of_reach_is_named(project):
    project.script(RECORD)
    project.write("fake/torch/distributed/run.py", "import time; time.sleep(1)")
    project.env["PATH"] = f"{project / 'env/bin'}:{project.env['PATH']}"
    line = "export PYTHONPATH=fake; torchrun train.py by-name; env/bin/python -m torch.distributed.run train.py lost"
    job = project.command("wrap", "--", "sh", "-c", line)
    assert [env["PYTHONPATH"] for _, _, env, _ in recorded(project, "by-name")] == ["fake"]
    assert job.err.count("torchrun was started out of wrap's reach") == 1


@pytest.mark.torch
def test_launchers_that_are_called_as_functions(hosts):
    lab = hosts(1)
    lab.script(RECORD)
    lab.script("""
        sys.argv[1:] = "train.py", "runpy"
        __import__("runpy").run_module("torch.distributed.run", run_name="__main__")
        from accelerate.commands.launch import launch_command, launch_command_parser
        from deepspeed.launcher import runner
        from torch.distributed import launch, run
        from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
        assert run.main(["--nproc-per-node=2", "--logs-specs=default", "--role=r", "train.py", "-x", "torch"]) is None
        launch.main(["train.py", "old"])
        runner.main(["--num_gpus", "2", "train.py", "deepspeed"])
        flags = "--multi_gpu --num_processes 2 --mixed_precision bf16 train.py accelerate"
        launch_command(launch_command_parser().parse_args(flags.split()))
        try:
            run.run(run.parse_args(["train.py", "fails"]))
        except ChildFailedError as error:
            print("caught", error.get_first_failure()[0], error.get_first_failure()[1].exitcode)
        os.remove("fails-0.json")
        launch_command(launch_command_parser().parse_args(["train.py", "fails"]))
    """, "tool.py")  # fmt: skip
    job = lab.command("wrap", "--env", "A=1", "--", sys.executable, "tool.py", status=3)
    assert "caught 0 3" in job.out
    assert "Traceback" not in job.err
    ranks = {name: recorded(lab, name) for name in ("torch", "old", "runpy", "deepspeed", "accelerate")}
    assert {name: [argv[1:-1] for _, argv, _, _ in each] for name, each in ranks.items()} == {
        "torch": [["-x"], ["-x"]], "old": [["--local-rank=0"]], "deepspeed": [["--local_rank=0"], ["--local_rank=1"]],
        "accelerate": [[], []], "runpy": [[]],
    }  # fmt: skip
    assert {env["A"] for each in ranks.values() for _, _, env, _ in each} == {"1"}
    assert ranks["torch"][0][2]["ROLE_NAME"] == "r"
    assert ranks["accelerate"][0][2]["ACCELERATE_MIXED_PRECISION"] == "bf16"
    lab.assert_clean()


@pytest.mark.parametrize("how", ["TERM", "INT to the group", "KILL", "KILL to the group", "KILL to the keeper"])
def test_a_signal_lets_the_ranks_save_and_leaves_nothing(project, how):
    project.script(SAVES)
    project.write("run.sh", """
        setsid sleep 999 &
        env/bin/torchrun train.py --token hunter2hunter2 | cat
        env/bin/torchrun again.py
    """)  # fmt: skip
    job = project.spawn(LAUNCH, "wrap", "--report", REPORT, "--env", "KEY=hush", "--", "bash", "run.sh").sees("] up")
    ours = [line for line in project.processes().values() if "run.sh" in line or "torchrun" in line]
    assert [line for line in ours if "hush" in line or "hunter2" in line] == []
    job.signal(signal.SIGUSR1)
    job.sees("got USR1")
    number = signal.Signals["SIG" + how.split()[0]]
    os.kill(children_of(job.pid)[0] if "keeper" in how else -job.pid if "group" in how else job.pid, number)
    wait_until(lambda: (project / "stopped").exists(), lambda: str(job))
    (project / "may-save").touch()
    job.ends(-number if how in ("KILL", "KILL to the group") else 128 + number)
    project.assert_clean(timeout=30 if job.popen.returncode < 0 else 0)
    assert (project / "saved").exists()
    assert "again.py" not in job.err
    if how != "KILL to the group":
        assert job.verdict["kind"] == "interrupted"


def test_ctrl_c_leaves_a_tools_job_the_time_to_save(project):
    project.script(SAVES)
    project.script("""
        import atexit; atexit.register(touch, "may-save")
        subprocess.run(["env/bin/torchrun", "train.py"])
    """, "t.py")  # fmt: skip
    job = project.spawn(LAUNCH, "wrap", "--report", REPORT, "--", "env/bin/python", "t.py").sees("] up")
    os.killpg(job.pid, signal.SIGINT)
    assert job.ends(130).verdict["kind"] == "interrupted"
    assert (project / "saved").exists()
    project.assert_clean()


@pytest.mark.thorough
def test_what_the_command_leaves_idle_is_ended_and_named(here):
    job = here.command("wrap", "--", "(trap '' TERM; exec sleep 999) & exit 4", status=4)
    assert "ending what the command has left running: sleep" in job.err
    assert job.err.count("ending") == 1
    here.assert_clean()


def test_a_node_whose_peers_are_started_by_ssh_keeps_its_launcher(project):
    project.write("fake/torch/distributed/run.py", "print('the original')")
    shutil.copy(shutil.which("sleep"), project / "ssh")
    line = """
        ./ssh 999 & until grep -q ssh /proc/$!/comm; do :; done
        PYTHONPATH=fake env/bin/python -m torch.distributed.run --nnodes 2 train.py; kill $!
    """
    job = project.command("wrap", "--", "bash", "-c", line)
    assert job.out == "the original\n"
    assert job.err.count("warning") == job.err.count("other nodes are started out of wrap's reach") == 1


def test_srun_in_a_batch_script_starts_one_job(slurm):
    lab = slurm()
    lab.script("print(json.dumps([os.environ['WORLD_SIZE'], os.environ['A']]))")
    line = "srun torchrun --nnodes 2 --nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint node1 train.py"
    job = lab.spawn("salloc", "-N2", LAUNCH, "wrap", "--env", "A=1", "--", "bash", "-c", line).ends()
    assert job.said() == {rank: ["4", "1"] for rank in range(4)}
    assert "started no torchrun" not in job.err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "no command to run"),
        ("-- nosuch", "no program nosuch"),
        ("-- run.sh", "Put bash in front"),
        ("--grace soon -- true", "a duration"),
        ("--detach -- true", "Drop it"),
    ],
)
def test_bad_input_is_refused_before_anything_runs(here, line, message):
    here.write("run.sh", "")
    assert message in here.command("wrap", *line.split(), status=2).err
